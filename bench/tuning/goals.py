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
from bench.results.figure_table import Reader, goals
from bench.results.schema import Result

MAX_BUDGET_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Goal:
    figure: Reader
    gain: Callable[[Result, Result], float]
    unit: str
    gains_from_batches: bool


GOALS = {
    name: Goal(row.tuned_value, row.gain, row.unit, row.gains_from_batches) for name, row in goals().items()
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
        if not result.metrics:
            return "it has no score"
        name, metric = next(iter(result.metrics.items()))
        excess = metric.value - aim.min_score if metric.is_higher_better else aim.min_score - metric.value
        score = figures.score(metric.value, metric.unit)
        return None if excess >= 0 else f"its {figures.metric_title(name)} of {score} misses --min-score"
