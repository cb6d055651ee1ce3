"""Defines the limits that a configuration must keep to."""

import math
from dataclasses import dataclass

from bench.core.declaring import declared, option
from bench.core.errors import BenchError
from bench.core.options import MAX_DROP_HELP, require_percentage
from bench.core.typed import quantity_in


@dataclass(frozen=True)
class Limits:
    max_latency: float | None = option(
        None, "--max-latency", "MS", "The longest median time for one batch.", parse=quantity_in("ms")
    )
    min_throughput: float | None = option(
        None, "--min-throughput", "N", "The fewest items a second.", parse=quantity_in("/s", "fps")
    )
    min_score: float | None = option(
        None, "--min-score", "S", "The worst score to accept, such as 75 for top-1.", parse=quantity_in("%")
    )
    max_energy: float | None = option(
        None, "--max-energy", "MJ", "The most energy for one item, in millijoules.", parse=quantity_in("mj")
    )
    max_memory: float | None = option(
        None, "--max-memory", "MB", "The most memory that the engine may need.", parse=quantity_in("mb")
    )
    max_drop: float | None = option(None, "--max-drop", "PERCENT", MAX_DROP_HELP, parse=quantity_in("%"))

    def __post_init__(self) -> None:
        require_percentage(self.max_drop)
        for keyword, _, flag in declared(self):
            if (value := getattr(self, keyword)) is None:
                continue
            # A plugin's score may be negative.
            is_score = keyword == "min_score"
            if not (isinstance(value, int | float) and math.isfinite(value) and (is_score or value >= 0)):
                raise BenchError(
                    f"{flag.name} is {value}. Give a number{'' if is_score else ' of 0 or more'}."
                )

    @property
    def by_figure(self) -> dict[str, float]:
        """Returns the limits on a cell's own figures, which leaves out the limit on its loss."""
        given = {
            name: value for name, value in vars(self).items() if value is not None and name != "max_drop"
        }
        return {name.partition("_")[2]: value for name, value in given.items()}
