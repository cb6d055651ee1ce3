"""Defines the limits that `bench pick` takes: one for each figure, one on the score and one on the loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter

from bench.core.keywords import Option, with_unit
from bench.core.options import MAX_DROP_HELP, PERCENTAGE, Percentage
from bench.results.figures import FIGURES, Figure

SCORE, DROP = "score", "drop"
Limits = Mapping[str, float]  # those that were given, by their names in `LIMIT_OPTIONS`


@dataclass(frozen=True, kw_only=True)
class LimitOption(Option):
    title: str  # in the report
    values: Any  # the type that pydantic checks the limit against


def _option_for(figure: Figure) -> LimitOption:
    side, limit = ("min", "A lower limit") if figure.is_higher_better else ("max", "An upper limit")
    unit, _, divisor = figure.unit.partition("/")
    return LimitOption(
        f"--{side}-{figure.name}",
        "N" if divisor == "s" else unit.upper(),
        f"{limit} on the {figure.meaning}, in {figure.unit}.",
        give="a number of 0 or more",
        keyword=f"{side}_{figure.name.replace('-', '_')}",
        title=f"{side.capitalize()} {figure.noun}, {figure.unit}",
        values=Annotated[
            FiniteFloat, Field(ge=0), with_unit("/s", "fps") if divisor == "s" else with_unit(unit)
        ],
    )


LIMIT_OPTIONS = {figure.name: _option_for(figure) for figure in FIGURES} | {
    SCORE: LimitOption(
        "--min-score",
        "S",
        "The worst score to accept, such as 75 for top-1.",
        give="a number",
        keyword="min_score",
        title="Min score",
        values=Annotated[FiniteFloat, with_unit("%")],  # a plugin's score may be negative
    ),
    DROP: LimitOption(
        "--max-drop",
        "PERCENT",
        MAX_DROP_HELP,
        give=PERCENTAGE,
        keyword="max_drop",
        title="Max drop, %",
        values=Percentage,
    ),
}
LIMIT_KEYWORDS = {option.keyword: option for option in LIMIT_OPTIONS.values()}


def read_limits(keywords: Mapping[str, Any]) -> Limits:
    return {
        name: option.checked(keywords[option.keyword], TypeAdapter(option.values).validate_python)
        for name, option in LIMIT_OPTIONS.items()
        if keywords.get(option.keyword) is not None
    }
