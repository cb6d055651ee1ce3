"""Says what tuning aims for, and which results may compete."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bench.core.declaring import option
from bench.core.errors import BenchError
from bench.core.options import require_choice
from bench.core.typed import in_lower_case, quantity_in
from bench.results.schema import Result

MAX_BUDGET_SECONDS = 7 * 24 * 3600


def _best_throughput(result: Result) -> float | None:
    return max([result.timing.throughput or 0, *(found.throughput for found in result.streams or ())]) or None


@dataclass(frozen=True)
class Goal:
    figure: Callable[[Result], float | None]
    unit: str
    is_higher_better: bool = False
    gains_from_batches: bool = True

    def gain(self, result: Result, over: Result) -> float:
        """Returns how many times better a result is than another, or 0 if it has no figure."""
        ours, theirs = self.figure(result), self.figure(over)
        if not (ours and theirs):
            return math.inf if ours else 0
        return ours / theirs if self.is_higher_better else theirs / ours


GOALS = {
    "latency": Goal(lambda result: result.timing.median_ms, "ms", gains_from_batches=False),
    "throughput": Goal(_best_throughput, "items/s", is_higher_better=True),
    "energy": Goal(lambda result: result.energy_per_item_mj, "mJ/item"),
}


@dataclass(frozen=True)
class Aim:
    goal: str = option(
        "latency", "--goal", "|".join(GOALS), "What to improve. The default is latency.", parse=in_lower_case
    )
    budget: float | None = option(
        None, "--budget", "SECONDS", "How long to search for. The default is 600.", parse=quantity_in("s")
    )
    max_drop: float | None = option(
        None,
        "--max-drop",
        "POINTS",
        "How many points of its score on --data an engine may lose against the reference.",
        parse=quantity_in("%"),
    )

    def __post_init__(self) -> None:
        require_choice("goal", self.goal, tuple(GOALS))
        if self.budget is not None and not 0 < self.budget <= MAX_BUDGET_SECONDS:
            raise BenchError(f"--budget is {self.budget:g}. Give seconds above 0, and at most a week's.")
        if self.max_drop is not None and not 0 <= self.max_drop < 100:
            raise BenchError(f"--max-drop is {self.max_drop:g}. Give points from 0 to below 100, such as 1.")

    @property
    def seconds(self) -> float:
        return self.budget or 600

    def objection(self, result: Result) -> str | None:
        """Returns why a result may not compete, or None if it may."""
        if result.outcome != "pass":
            return result.reason or f"its check is {result.outcome}"
        if self.max_drop is None:
            return None
        if (lost := points_lost(result)) is None:
            return "it has no score to compare with the reference's"
        return f"it loses {lost:.2g} points" if round(lost, 6) > self.max_drop else None


def points_lost(result: Result) -> float | None:
    """Returns how much worse the main metric is than the reference's. A point is a hundredth of the whole."""
    for metric in result.metrics.values():
        points = 1 if metric.unit == "%" else 100
        if metric.reference is not None:
            return (metric.reference - metric.value) * points * (1 if metric.is_higher_better else -1)
        if result.accuracy.data and result.accuracy.data.engine:  # a classifier that no reference scored
            return None
        # A metric such as the cosine is itself a comparison with the reference.
        return 100 - metric.value * points if metric.is_higher_better else metric.value * points
    return None
