"""Tells what each stored network does, so that only networks with the same task are ranked together."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bench.core.errors import spell_shape
from bench.results.cells import Cell
from bench.results.schema import Result, WorkloadFacts

CLASSIFICATION = "classification"
_AGREEMENT = "agreement"  # a way to score any network, which says nothing about its task


def tasks_of(cells: Sequence[Cell]) -> dict[Cell, str]:
    """Returns each cell's task. A task that one result states holds for that network's other cells too."""
    stated = {cell.net: task for cell in cells for result in cell.history if (task := _stated(result))}
    return {
        cell: _told_apart(
            _stated(cell.scored or cell.result) or stated.get(cell.net) or _inferred(cell.result.workload),
            cell.result.workload,
        )
        for cell in cells
    }


def commonest(tasks: Iterable[str]) -> list[str]:
    """Returns the distinct tasks, the commonest first. Classification wins a draw."""
    counts = Counter(tasks)
    return sorted(counts, key=lambda task: (-counts[task], task != CLASSIFICATION, task))


def _stated(result: Result) -> str | None:
    accuracy = result.accuracy
    if accuracy.task and accuracy.task != _AGREEMENT:
        return accuracy.task
    return CLASSIFICATION if accuracy.data and accuracy.data.engine else result.workload.task


def _told_apart(task: str, net: WorkloadFacts) -> str:
    takes_clips = any(len(shape) == 5 for shape in net.inputs.values())
    return f"video-{task}" if takes_clips and task == CLASSIFICATION else task


def _inferred(net: WorkloadFacts) -> str:
    names = " ".join(net.outputs).lower()
    if re.search("box|detection", names):
        return "detection"
    if re.search("hidden_state|embed|pooler", names):
        return "embedding"
    items = [shape[1:] for shape in net.outputs.values()]
    if all(sum(size > 1 for size in item) <= 1 for item in items):
        return "text-classification" if "input_ids" in net.inputs else CLASSIFICATION
    if len(items) == 1 and len(items[0]) == 3:
        return "segmentation"
    return f"outputs of {', '.join(map(spell_shape, items))}"
