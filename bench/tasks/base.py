"""The interface of a task."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bench.core.graph import Array
from bench.core.options import COARSE
from bench.data.sets import Batch, ItemSet
from bench.results.schema import DataScores, Metric
from bench.workloads.workload import Workload

# The share of the reference's score that an engine may lose before it counts as wrong.
_MAX_LOSS, _MAX_COARSE_LOSS = 0.1, 0.3


@dataclass(frozen=True)
class Sheet:
    """The engine's and the reference's answers for the same items, with one row for each item."""

    places: Array  # the items' positions in the set
    engine: Array
    reference: Array | None  # None if no reference could run the network


@dataclass(frozen=True)
class Fault:
    """Why an engine fails on real data, with an item that shows it."""

    place: int
    reason: str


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
    def read_items(cls, workload: Workload, path: Path, flag: str, classes: int | None = None) -> ItemSet:
        """Reads items that will not be scored, such as calibration data.

        `flag` is the option that named `path`. `classes` is given only if the items' labels are needed.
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

    def limited(self, count: int) -> Self:
        sample = copy.copy(self)
        sample.dataset = self.dataset.limited(count)
        return sample

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        """Computes the metrics by name. The first is the main metric, which tables and charts show."""
        raise NotImplementedError

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        """Returns the scores with any extra details that this task records."""
        return scores

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        yield from ()

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """Returns why the engine fails on real data, or None. Passing on seeded inputs is no guarantee."""
        is_broken = ~np.isfinite(sheet.engine).reshape(len(sheet.places), -1).all(axis=1)
        return self.fault_of_nans(sheet.places[is_broken])

    def fault_of_score(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """Returns a fault if the main metric is surely much lower than the reference's."""
        name, metric = next(iter(scores.by_name.items()), ("", None))
        if not (metric and metric.reference and metric.change_interval) or sheet.reference is None:
            return None
        if metric.change_interval[1] >= -metric.reference * (
            _MAX_COARSE_LOSS if precision in COARSE else _MAX_LOSS
        ):
            return None
        gaps = abs(sheet.engine - sheet.reference).reshape(len(sheet.places), -1).sum(axis=1)
        return Fault(
            int(sheet.places[gaps.argmax()]),
            f"its {name} is {metric.value:.3g}, and {scores.reference_source}'s is {metric.reference:.3g}",
        )

    def fault_of_nans(self, places: Array) -> Fault | None:
        if not len(places):
            return None
        first = self.dataset.items[places[0]].name
        return Fault(
            int(places[0]), f"the scores have NaN or infinity for {len(places):,} items, first {first}"
        )
