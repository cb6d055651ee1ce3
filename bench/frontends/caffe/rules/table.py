"""The table of layer rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from bench.frontends.caffe.builder import Tensor
from bench.frontends.caffe.scope import Scope

Emit = Callable[[Scope], Tensor | list[Tensor]]
E = TypeVar("E", bound=Emit)
MANY = 10**6


@dataclass(frozen=True)
class Rule:
    emit: Emit
    section: str  # the name of the block that holds the layer's options
    options: frozenset[str]  # the supported options; any other is refused
    bottoms: tuple[int, int]  # the minimum and maximum number of bottoms
    in_place: Callable[[Scope], bool]  # whether Caffe computes the layer correctly when top = bottom


RULES: dict[str, Rule] = {}


def rule(
    kind: str,
    section: str = "",
    options: str = "",
    bottoms: tuple[int, int] = (1, 1),
    in_place: bool | Callable[[Scope], bool] = False,
) -> Callable[[E], E]:
    def register(emit: E) -> E:
        test = in_place if callable(in_place) else lambda scope: in_place
        RULES[kind] = Rule(emit, section, frozenset(options.split()), bottoms, test)
        return emit

    return register
