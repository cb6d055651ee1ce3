"""Says what tuning aims for, and which results may compete."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.core.declaring import option
from bench.core.errors import BenchError
from bench.core.options import MAX_DROP_HELP, require_choice, require_percentage
from bench.core.typed import in_lower_case, quantity_in
from bench.results import figures
from bench.results.evidence import Records, evidence_for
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
    max_drop: float | None = option(None, "--max-drop", "PERCENT", MAX_DROP_HELP, parse=quantity_in("%"))
    min_score: float | None = option(
        None, "--min-score", "S", "The worst score to accept, such as 75 for top-1.", parse=quantity_in("%")
    )

    def __post_init__(self) -> None:
        require_choice("goal", self.goal, tuple(GOALS))
        if self.budget is not None and not 0 < self.budget <= MAX_BUDGET_SECONDS:
            raise BenchError(f"--budget is {self.budget:g}. Give seconds above 0, and at most a week's.")
        require_percentage(self.max_drop)
        if self.min_score is not None and not math.isfinite(self.min_score):
            raise BenchError(f"--min-score is {self.min_score}. Give a number.")

    @property
    def seconds(self) -> float:
        return self.budget or 600


@dataclass(frozen=True)
class Judge:
    """Says which results of a search may compete, from all that is known of their engines."""

    aim: Aim
    earlier: Sequence[Result] = ()  # what other runs stored
    tried: Sequence[Result] = ()  # the search adds to this as it goes

    def objection(self, result: Result) -> str | None:
        """Returns why a result may not compete, or None if it may."""
        aim = self.aim
        evidence = evidence_for(result, Records([*self.earlier, *self.tried]))
        if objections := evidence.objections(aim.max_drop, aim.min_score is not None):
            return result.reason or objections[0].reason
        if aim.min_score is None:
            return None
        for name, metric in result.metrics.items():
            is_enough = (
                metric.value >= aim.min_score if metric.is_higher_better else metric.value <= aim.min_score
            )
            score = figures.score(metric.value, metric.unit)
            return None if is_enough else f"its {figures.metric_title(name)} of {score} misses --min-score"
        return "it has no score"
