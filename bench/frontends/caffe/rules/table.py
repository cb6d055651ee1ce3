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
    section: str  # the block that holds its options
    options: frozenset[str]  # those that it implements; any other is refused
    bottoms: tuple[int, int]  # fewest and most
    in_place: Callable[[Scope], bool]  # whether Caffe still computes it right with top = bottom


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
