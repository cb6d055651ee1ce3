"""The interface of a task."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from bench.core import formats
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Notice
from bench.core.options import COARSE
from bench.data.sets import Batch, ItemSet
from bench.data.steps import Answer, StepPlan
from bench.results.schema import SAME_ANSWERS, DataScores, Metric
from bench.tasks.metrics import percent
from bench.workloads.workload import Workload

T = TypeVar("T")
# The percentage of the reference's score that an engine may lose before it counts as wrong. A
# correct INT8 engine of a small network changes the top class for one image in ten, or more.
_MAX_DROP, _MAX_COARSE_DROP = 10.0, 30.0
_MAX_OTHER_DROP = 50.0  # in a metric that is not the main one
_LEAST_POINTS = 5.0  # a smaller loss may be a large share of a score near 0, by chance
_SAME_OUTPUTS = 0.02


@dataclass(frozen=True)
class Sheet:
    """The engine's and the reference's answers for the same items, with one row for each item."""

    places: Array  # the items' positions in the set
    engine: Array
    reference: Array | None  # None if no reference could run the network

    def each(self, measure: Callable[[Array], T]) -> tuple[T, T | None]:
        """Applies `measure` to the engine's answers, and to the reference's if there are any."""
        return measure(self.engine), None if self.reference is None else measure(self.reference)

    def mapped(self, convert: Callable[[Array], Array]) -> "Sheet":
        return Sheet(self.places, *self.each(convert))


@dataclass(frozen=True)
class Fault:
    """Why an engine fails on real data, with an item that shows it."""

    place: int
    reason: str
    is_sure: bool = True  # if not, the score is ruined but the items are too few to rule out chance


class Task:
    """The base class of tasks. A subclass sets `dataset`, and implements `answers` and `metrics`."""

    name = ""  # set from the table of tasks
    dataset: ItemSet
    needs_trained_weights = True
    cache_key: str | None = None  # if set, the reference's answers are cached between runs under this key

    def __init__(self, workload: Workload, data: Path) -> None:
        raise NotImplementedError

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        """Returns whether to use this task when --task is not given."""
        return False

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        """Returns the named sizes that suit the data, for when the user has given none."""
        return {}

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        """Reads items that will not be scored, such as calibration data.

        `flag` is the option that named `path`.
        """
        return cls(workload, path).dataset

    @property
    def flags(self) -> tuple[str, ...]:
        return "--task", self.name

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        """Reduces one batch's outputs to what the metrics need, with one row for each item."""
        raise NotImplementedError

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        """Does as `answers`, for a task that must know the items. It may leave out the padding rows."""
        return self.answers(outputs)

    def steps(self) -> StepPlan:
        """Returns the steps from the engine's outputs to the answers, for --pipeline."""
        raise BenchError(f"The task {self.name} has no steps that a device can run. Leave out --pipeline.")

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        """Returns the steps before and after the engine, from the network's own configuration alone."""
        raise BenchError(f"{workload.name}: only data shows which steps its task needs. Give --data.")

    def class_names(self) -> dict[int, str]:
        """Returns the names that the data gives to the network's classes, by their numbers."""
        return self.dataset.class_names()

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        """Does as `answers_to`, for what `steps` gave for the items at these places."""
        raise NotImplementedError

    def limited(self, count: int) -> Self:
        sample = copy.copy(self)
        sample.dataset = self.dataset.limited(count)
        return sample

    def only(self, places: Iterable[int]) -> Self:
        sample = copy.copy(self)
        sample.dataset = self.dataset.only(places)
        return sample

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        """Computes the metrics by name. The first is the main metric, which tables and charts show."""
        raise NotImplementedError

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        """Returns the scores with any extra details that this task records."""
        return scores

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        yield from ()

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """Returns why the engine fails on real data, or None. Passing on seeded inputs is no guarantee."""
        is_broken = ~np.isfinite(sheet.engine).reshape(len(sheet.places), -1).all(axis=1)
        return self.fault_of_nans(sheet.places[is_broken])

    def worst_fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """Returns the task's own fault, or a metric that is far below the reference's. A sure one wins."""
        faults = [self.fault(scores, sheet, precision), *self._ruined_metrics(scores, sheet, precision)]
        return max((fault for fault in faults if fault), key=lambda fault: fault.is_sure, default=None)

    def _ruined_metrics(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Fault]:
        for index, (name, metric) in enumerate(scores.by_name.items()):
            sure_limit, limit = _limits_of(metric, precision, is_main=not index or name in SAME_ANSWERS)
            is_sure = (metric.least_drop or 0) > sure_limit
            is_large = metric.unit != "%" or abs(metric.change or 0) > _LEAST_POINTS
            if sheet.reference is None or not (is_sure or ((metric.drop or 0) > limit and is_large)):
                continue
            with np.errstate(invalid="ignore"):
                gaps = np.nan_to_num(sheet.engine.astype(float) - sheet.reference, posinf=0, neginf=0)
            is_rounding = np.linalg.norm(gaps) <= _SAME_OUTPUTS * np.linalg.norm(sheet.reference)
            if metric.is_higher_better or not is_rounding:
                ours, theirs = (formats.score(v, metric.unit) for v in (metric.value, metric.reference))
                reason = f"its {formats.metric_title(name)} is {ours}, against {theirs}"
                worst = abs(gaps).reshape(len(gaps), -1).sum(axis=1).argmax()
                yield Fault(int(sheet.places[worst]), reason, is_sure)

    def fault_of_agreement(
        self, scores: DataScores, sheet: Sheet, is_same: Array, precision: str, answer: str = "top class"
    ) -> Fault | None:
        """Returns a fault if too few items get the reference's top class."""
        agreement, interval = percent(is_same)
        is_sure = interval[1] < 100 - (_MAX_COARSE_DROP if precision in COARSE else _MAX_DROP)
        if not is_sure and agreement >= 100 - _MAX_COARSE_DROP:
            return None
        reason = f"its {answer} is {scores.reference_source}'s for only {agreement:.1f}% of the items"
        return Fault(int(sheet.places[~is_same][0]), reason, is_sure)

    def fault_of_nans(self, places: Array) -> Fault | None:
        if not len(places):
            return None
        first = self.dataset.mention(int(places[0]))
        reason = f"the scores have NaN or infinity for {len(places):,} items, first {first}"
        return Fault(int(places[0]), reason)


def _limits_of(metric: Metric, precision: str, is_main: bool) -> tuple[float, float]:
    """Returns the drops that ruin a metric: one for the whole of its interval, and one for its value."""
    if not metric.is_higher_better:  # an error can be near 0, where a little rounding multiplies it
        return 100, 100
    if not is_main:
        return _MAX_OTHER_DROP, _MAX_OTHER_DROP
    return _MAX_COARSE_DROP if precision in COARSE else _MAX_DROP, _MAX_COARSE_DROP
