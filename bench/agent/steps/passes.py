"""Steps for items that have several rows, such as a long text's windows. The engine then runs in passes."""

from itertools import islice
from typing import Any, Dict, List, Sequence

from .items import Array, add_constants, move_batch_axes


def into_passes(items: List[List[Any]], notes: List[Dict[str, Any]]) -> List[List[Any]]:
    """Divides the items' rows into batches of the engine's size. The last row fills the last of them."""
    for note, own in zip(notes, items):
        note["rows"] = len(own)
    rows, size = [row for own in items for row in own], len(notes)
    rows += rows[-1:] * (-len(rows) % size)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def move_axes_of_passes(passes: List[Dict[str, Array]], axes: Dict[str, int]) -> List[Dict[str, Array]]:
    return [move_batch_axes(inputs, axes) for inputs in passes]


def add_constants_to_passes(
    passes: List[Dict[str, Array]], notes: List[Any], **settings: Any
) -> List[Dict[str, Array]]:
    return [add_constants(inputs, notes, **settings) for inputs in passes]


def join_passes(
    passes: List[Dict[str, Array]], notes: List[Dict[str, Any]], names: Sequence[str]
) -> List[List[List[Array]]]:
    """Returns each item's rows. A row has its part of each of the outputs that are named."""
    rows = ([outputs[name][row] for name in names] for outputs in passes for row in range(len(notes)))
    return [list(islice(rows, note["rows"])) for note in notes]
