"""Says what tuning aims for, and which results may compete."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import pydantic
from pydantic import Field, FiniteFloat

from bench.core import formats
from bench.core.keywords import Options, one_of, option, with_unit
from bench.core.options import MAX_DROP_HELP, PERCENTAGE, Percentage
from bench.results.evidence import Records, evidence_for
from bench.results.figures import LATENCY, Figure, goals
from bench.results.schema import Result

MAX_BUDGET_SECONDS = 7 * 24 * 3600


@pydantic.dataclasses.dataclass(frozen=True)
class Aim(Options):
    goal: Annotated[str, one_of("goal", goals())] | None = option(
        None,
        "--goal",
        "FIGURE",
        f"What to improve: {', '.join(goals())}. "
        "The default is latency, or pipeline with --pipeline, or tokens for a model that generates.",
    )
    budget: Annotated[float, Field(gt=0, le=MAX_BUDGET_SECONDS), with_unit("s")] | None = option(
        None,
        "--budget",
        "SECONDS",
        "How long to search for. The default is 600.",
        give="seconds above 0, and at most a week's",
    )
    max_drop: Percentage | None = option(None, "--max-drop", "PERCENT", MAX_DROP_HELP, give=PERCENTAGE)
    min_score: Annotated[FiniteFloat, with_unit("%")] | None = option(
        None, "--min-score", "S", "The worst score to accept, such as 75 for top-1.", give="a number"
    )

    @property
    def figure(self) -> Figure:
        return goals()[self.goal] if self.goal else LATENCY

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
        score = formats.score(metric.value, metric.unit, name=name)
        return None if excess >= 0 else f"its {formats.metric_title(name)} of {score} misses --min-score"
