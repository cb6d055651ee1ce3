"""Decides whether a change in accuracy is more than chance."""

import math
from dataclasses import dataclass

from bench.results.cells import Cell, scores_on_one_set
from bench.results.schema import Z_95, DataScores, Metric

_NEGLIGIBLE = 0.001  # as a fraction of a metric's value


@dataclass(frozen=True)
class Top1:
    """A change in top-1 accuracy. Scores are in percent, and the other fields in percentage points."""

    base: float
    new: float
    change: float
    uncertainty: float


@dataclass(frozen=True)
class MetricChange(Top1):
    unit: str = "%"
    is_higher_better: bool = True

    @property
    def is_worse(self) -> bool:
        return (-self.change if self.is_higher_better else self.change) > self.uncertainty


def judge_metrics(base: Cell, new: Cell) -> dict[str, MetricChange]:
    """Returns the change in each metric that both cells have for the same data set."""
    if not (sets := scores_on_one_set(base, new)) or not sets[0].items:
        return {}
    olds, news = (data.by_name for data in sets)
    changes = {}
    for name in (name for name in news if name in olds):
        old, now = olds[name], news[name]
        margin = math.hypot(_reach(old.interval), _reach(now.interval))
        if (sets[0].tensors_sha256, old.reference) == (sets[1].tensors_sha256, now.reference):
            margin = min(margin, _paired_margin(*sets, old, now, name == next(iter(news))))
        changes[name] = MetricChange(
            old.value, now.value, now.value - old.value, margin, now.unit, now.is_higher_better
        )
    return changes


def judge_top1(base: Cell, new: Cell) -> Top1 | None:
    found = judge_metrics(base, new).get("top1")
    return found and Top1(found.base, found.new, found.change, found.uncertainty)


def _reach(interval: list[float]) -> float:
    return (interval[1] - interval[0]) / 2


def _paired_margin(before: DataScores, after: DataScores, old: Metric, now: Metric, is_main: bool) -> float:
    """Returns the uncertainty of a change between two engines that were scored against one reference.

    The engines can differ only on items where at least one of them differs from the reference.
    """
    if before.agreement is not None and after.agreement is not None and is_main:
        differing = max(0, 200 - before.agreement - after.agreement) / 100
        return 100 * Z_95 * math.sqrt(differing / before.items)
    if not (old.change_interval and now.change_interval):
        return math.inf
    # Two engines that both match the reference have a margin near 0, which rounding alone could exceed.
    return max(_reach(old.change_interval) + _reach(now.change_interval), _NEGLIGIBLE * abs(old.value))
