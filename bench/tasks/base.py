"""The interface of a task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.core.graph import Array
from bench.data.sets import ItemSet
from bench.results.schema import DataScores, Metric
from bench.workloads.workload import Workload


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

    def fault_of_nans(self, places: Array) -> Fault | None:
        if not len(places):
            return None
        first = self.dataset.items[places[0]].name
        return Fault(
            int(places[0]), f"the scores have NaN or infinity for {len(places):,} items, first {first}"
        )
