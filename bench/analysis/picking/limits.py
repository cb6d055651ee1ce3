"""Defines the limits that `bench pick` takes: one for each figure, one on the score and one on the loss."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from bench.core.errors import BenchError
from bench.core.options import MAX_DROP_HELP, require_percentage
from bench.results.figure_table import FIGURES, Figure

SCORE, DROP = "score", "drop"
Limits = Mapping[str, float]  # those that were given, by their names in `LIMIT_OPTIONS`
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class LimitOption:
    keyword: str
    metavar: str
    units: tuple[str, ...]  # what may be typed after the number
    title: str  # in the report
    help: str

    @property
    def flag(self) -> str:
        return "--" + self.keyword.replace("_", "-")


def _option_for(figure: Figure) -> LimitOption:
    side, limit = ("min", "A lower limit") if figure.is_higher_better else ("max", "An upper limit")
    unit, _, divisor = figure.unit.partition("/")
    return LimitOption(
        keyword=f"{side}_{figure.name.replace('-', '_')}",
        metavar="N" if divisor == "s" else unit.upper(),
        units=("/s", "fps") if divisor == "s" else (unit.lower(),),
        title=f"{side.capitalize()} {figure.noun}, {figure.unit}",
        help=f"{limit} on the {figure.meaning}, in {figure.unit}.",
    )


LIMIT_OPTIONS = {figure.name: _option_for(figure) for figure in FIGURES} | {
    SCORE: LimitOption(
        keyword="min_score",
        metavar="S",
        units=("%",),
        title="Min score",
        help="The worst score to accept, such as 75 for top-1.",
    ),
    DROP: LimitOption("max_drop", metavar="PERCENT", units=("%",), title="Max drop, %", help=MAX_DROP_HELP),
}


def read_limits(keywords: Mapping[str, Any]) -> Limits:
    if unknown := keywords.keys() - {option.keyword for option in LIMIT_OPTIONS.values()}:
        raise TypeError(f"pick() got an unexpected keyword argument {min(unknown)!r}")
    given = {name: keywords.get(option.keyword) for name, option in LIMIT_OPTIONS.items()}
    limits = {name: value for name, value in given.items() if value is not None}
    require_percentage(limits.get(DROP))
    for name, value in limits.items():
        may_be_negative = name == SCORE  # as a plugin's score may be
        if not (isinstance(value, int | float) and math.isfinite(value) and (may_be_negative or value >= 0)):
            wanted = "a number" if may_be_negative else "a number of 0 or more"
            raise BenchError(f"{LIMIT_OPTIONS[name].flag} is {value}. Give {wanted}.")
    return limits


def taking_limits(annotate: Callable[[LimitOption], object]) -> Callable[[F], F]:
    """Shows a keyword for each limit in a function's signature, in place of its `**keywords`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = {option.keyword: annotate(option) for option in LIMIT_OPTIONS.values()}
        for keyword, annotation in added.items():
            kind = inspect.Parameter.KEYWORD_ONLY
            own.append(inspect.Parameter(keyword, kind, default=None, annotation=annotation))
        vars(function)["__signature__"] = signature.replace(parameters=own)
        function.__annotations__ |= added
        return function

    return decorate
