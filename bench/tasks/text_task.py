"""What the tasks on labelled texts share: finding the scores, and scoring items that have several rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.data.columns import ALL_LABELS
from bench.data.named import NamedArrays, arrays_in
from bench.data.padding import takes_texts
from bench.data.sets import ItemSet
from bench.data.texts import Texts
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

    def by_item(self, sheet: Sheet) -> tuple[list[int], list[Any], list[Any] | None]:
        """Returns the items' places, the engine's answer to each, and the reference's."""
        places, starts = np.unique(sheet.places, return_index=True)

        def answers(side: Array) -> list[Any]:
            return list(map(self.decoded, places.tolist(), np.split(side, starts[1:])))

        return (
            places.tolist(),
            answers(sheet.engine),
            None if sheet.reference is None else answers(sheet.reference),
        )

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        return replace(scores, items=len(np.unique(sheet.places)))

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        is_broken = ~(sheet.engine < np.inf).reshape(len(sheet.places), -1).all(axis=1)
        if fault := self.fault_of_nans(np.unique(sheet.places[is_broken])):
            return fault
        if sheet.reference is None or not self.answer:
            return None
        places, ours, theirs = self.by_item(sheet)
        assert theirs
        is_same = np.array(list(map(self.are_alike, ours, theirs)))
        return self.fault_of_agreement(
            scores, replace(sheet, places=np.array(places)), is_same, precision, self.answer
        )

    def are_alike(self, ours: Any, theirs: Any) -> bool:
        return bool(ours == theirs)


def scores_output(workload: Workload, axes: int, wanted: str) -> str:
    """Returns the output with this many axes that holds the scores. `wanted` describes them."""
    shapes = workload.summary().outputs
    fitting = [name for name, shape in shapes.items() if len(shape) == axes or (axes, len(shape)) == (2, 1)]
    if len(fitting) != 1 and "logits" not in fitting:
        found = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in shapes.items())
        raise BenchError(
            f"{workload.name}: it gives {found}, and not {wanted}. Choose the scores with --output, or "
            "give another --task."
        )
    return "logits" if "logits" in fitting else fitting[0]


def threshold_of(workload: Workload, output: str) -> float:
    """Returns the score that means an even chance: 0 for a logit, and a half after a sigmoid."""
    makers = {
        name: node for node in workload.frontend.graph(None).skeleton.graph.node for name in node.output
    }
    node = makers.get(output)
    while node and node.op_type in ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        node = makers.get(node.input[0])
    return 0.5 if node and node.op_type == "Sigmoid" else 0.0


def ratio_of(parts: Sequence[float] | Array, wholes: Sequence[float] | Array) -> Callable[[Array], float]:
    """Returns the sum of the items' parts over that of their wholes, as a function of each item's weight."""
    above, below = np.asarray(parts), np.asarray(wholes)
    return lambda weights: float(weights @ above / (weights @ below or 1))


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
