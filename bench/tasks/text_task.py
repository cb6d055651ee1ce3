"""What the tasks on labelled texts share, which is above all the scoring of items that have several rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.arrays import NamedArrays, arrays_in
from bench.data.columns import ALL_LABELS
from bench.data.sets import ItemSet
from bench.data.texts import Texts, takes_texts
from bench.results.schema import DataScores
from bench.tasks.base import Fault, Sheet, Task
from bench.workloads.workload import Workload


class TextTask(Task):
    """A task whose answers are the network's scores for each row, from which `decoded` answers each item."""

    dataset: Texts
    answer = ""  # what an item's answer is called, if the engine must mostly give the reference's

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        return cls(workload, data).dataset.sizes()

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        return cls(workload, path).dataset if cls.suits(workload, path) else Texts(path, workload)

    def decoded(self, place: int, rows: Array) -> Any:
        raise NotImplementedError

    def by_item(self, sheet: Sheet) -> Sheet:
        """Returns the sheet with each item's decoded answer in place of its rows."""
        places, starts = np.unique(sheet.places, return_index=True)

        def answers(rows: Array) -> Array:
            return np.fromiter(map(self.decoded, places.tolist(), np.split(rows, starts[1:])), object)

        return Sheet(places, *sheet.each(answers))

    def truths_of(self, items: Sheet) -> list[Any]:
        return [self.dataset.examples[place].label for place in items.places]

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        return replace(scores, items=len(np.unique(sheet.places)))

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        is_broken = ~(sheet.engine < np.inf).reshape(len(sheet.places), -1).all(axis=1)
        if fault := self.fault_of_nans(np.unique(sheet.places[is_broken])):
            return fault
        items = self.by_item(sheet) if self.answer else None
        if not items or items.reference is None:
            return None
        is_same = np.array(list(map(self.are_alike, items.engine, items.reference)))
        return self.fault_of_agreement(scores, items, is_same, precision, self.answer)

    def are_alike(self, ours: Any, theirs: Any) -> bool:
        return bool(ours == theirs)


def refuse_labels(items: ItemSet, task: str) -> None:
    """A user who gives labels expects a score against them, so a task that reads none says so."""
    found = items.unread_labels if isinstance(items, Texts) else None
    if isinstance(items, NamedArrays) and takes_texts(items.workload.summary()):
        unused = {name.lower() for name in arrays_in(items.path)}.difference(items.workload.summary().inputs)
        found = next((name for name in (*ALL_LABELS, "start_positions") if name in unused), None)
    if found:
        raise BenchError(
            f'{items.path}: it has labels in "{found}", which the task {task} does not read. Remove or '
            "rename them, or give the --task that reads them, with a table of texts."
        )
