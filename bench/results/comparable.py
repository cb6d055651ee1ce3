"""Tells each cell's task and input size, so that only cells which do the same work are ranked together."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bench.core.errors import spell_shape
from bench.core.sizes import PROMPT_TOKENS, spell_sizes
from bench.results.cells import StoredCell, grouped
from bench.results.schema import APPLICATION, Result, WorkloadFacts

CLASSIFICATION = "classification"
TEXT_GENERATION = "text-generation"
_ONE_PASS = "one pass"
_AGREEMENT = "agreement"  # a way to score any network, which says nothing about its task


def sizes_of(cells: Sequence[StoredCell]) -> dict[StoredCell, str]:
    """Names the size of each cell that was run at a chosen size, the largest first.

    The others are left out. They have the one size that their network is made for, and compete at every size.
    A generation is other work than any one pass, so beside it every cell has a size.
    """
    generating = [cell for cell in cells if cell.result.workload.generates]
    passes = [cell for cell in cells if not cell.result.workload.generates]
    if not generating:
        return _sizes_of_passes(passes)
    generating.sort(key=lambda cell: cell.tokens, reverse=True)
    sizes = _sizes_of_passes(passes)
    own = {cell: cell.token_size for cell in generating}
    return own | sizes | {cell: _ONE_PASS for cell in passes if cell not in sizes}


def _sizes_of_passes(cells: Sequence[StoredCell]) -> dict[StoredCell, str]:
    named = {_shape(cell): ", ".join(spell_sizes(dict(cell.net.dims))) for cell in cells if cell.net.dims}
    shapes = {name: set(map(_shape, own)) for name, own in grouped(cells, lambda cell: cell.net.name).items()}
    varied = {shape for own in shapes.values() if len(own) > 1 for shape in own}
    sizes = {}
    for cell in sorted(cells, key=_values_in_an_item, reverse=True):
        if size := ", ".join(spell_sizes(dict(cell.net.dims))) or named.get(_shape(cell)):
            sizes[cell] = size
        elif _shape(cell) in varied:
            sizes[cell] = f"input {_shape(cell)}"
    return sizes


def by_size(cells: Sequence[StoredCell]) -> dict[str | None, list[StoredCell]]:
    """Returns the cells that compete at each size, the largest first. With one size the key is None."""
    sizes = sizes_of(cells)
    names = dict.fromkeys(sizes.values())
    if len(names) < 2:
        return {None: list(cells)}
    return {name: [cell for cell in cells if sizes.get(cell, name) == name] for name in names}


def _shape(cell: StoredCell) -> str:
    return cell.net.item.partition(", ")[0]


def _values_in_an_item(cell: StoredCell) -> float:
    return sum(map(math.prod, cell.result.workload.inputs.values())) / cell.result.batch


def tasks_of(cells: Sequence[StoredCell]) -> dict[StoredCell, str]:
    """Returns each cell's task. A task that one result states holds for that network's other cells too."""
    stated = {cell.net: _stated(result) for cell in cells for result in cell.history if _stated(result)}
    found = {}
    for cell in cells:
        net = cell.result.workload
        task = _stated(cell.scored or cell.result) or stated.get(cell.net) or _inferred(net)
        takes_clips = any(len(shape) == 5 for shape in net.inputs.values())
        found[cell] = f"video-{task}" if takes_clips and task == CLASSIFICATION else task
    return found


def commonest(tasks: Iterable[str]) -> list[str]:
    """Returns the distinct tasks, the commonest first. Classification wins a draw."""
    counts = Counter(tasks)
    return sorted(counts, key=lambda task: (-counts[task], task != CLASSIFICATION, task))


def _stated(result: Result) -> str | None:
    accuracy = result.accuracy
    if PROMPT_TOKENS in (result.workload.dims or {}):  # its speed is the same whatever it was scored on
        return TEXT_GENERATION
    if accuracy.task and accuracy.task != _AGREEMENT:
        return accuracy.task
    return CLASSIFICATION if accuracy.data and accuracy.data.engine else result.workload.task


def _inferred(net: WorkloadFacts) -> str:
    if net.format == APPLICATION:
        return APPLICATION
    if net.generates:
        return "generation"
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
