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
    """Both sides' answers to the same items, with one row for each item."""

    places: Array  # the items' positions in the set
    engine: Array
    reference: Array | None  # None if nothing could run the net


@dataclass(frozen=True)
class Fault:
    """Why an engine fails on real data, with an item that shows it."""

    place: int
    reason: str


class Task:
    """A subclass sets `dataset` in its constructor, and provides `answers` and `metrics`."""

    name = ""  # set from the table of tasks
    dataset: ItemSet
    needs_trained_weights = True
    cache_key: str | None = None  # if set, the reference's answers are kept between runs under it

    def __init__(self, workload: Workload, data: Path) -> None:
        raise NotImplementedError

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        """Whether to use this task when --task is not given."""
        return False

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str, classes: int | None = None) -> ItemSet:
        """Reads data that is not scored, for `flag`. `classes` is given if its labels are needed."""
        return cls(workload, path).dataset

    @property
    def flags(self) -> tuple[str, ...]:
        return "--task", self.name

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        """Reduces one batch's outputs to what the metrics need, with one row for each item."""
        raise NotImplementedError

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        """The first is the main one, which tables and charts show."""
        raise NotImplementedError

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        """Adds whatever else this task records."""
        return scores

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        yield from ()

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """Real data can break an engine that passed on seeded inputs."""
        is_broken = ~np.isfinite(sheet.engine).reshape(len(sheet.places), -1).all(axis=1)
        return self.fault_of_nans(sheet.places[is_broken])

    def fault_of_nans(self, places: Array) -> Fault | None:
        if not len(places):
            return None
        first = self.dataset.items[places[0]].name
        return Fault(
            int(places[0]), f"the scores have NaN or infinity for {len(places):,} items, first {first}"
        )
