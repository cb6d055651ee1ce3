"""Tells each cell's input size, so that a short input never beats a long one by speed alone."""

import math
from collections.abc import Sequence

from bench.core.sizes import spell_sizes
from bench.results.cells import Cell, grouped


def sizes_of(cells: Sequence[Cell]) -> dict[Cell, str]:
    """Names the size of each cell that was run at a chosen size, the largest first.

    The others are left out. They have the one size that their network is made for, and compete at every size.
    """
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


def by_size(cells: Sequence[Cell]) -> dict[str | None, list[Cell]]:
    """Returns the cells that compete at each size, the largest first. With one size the key is None."""
    sizes = sizes_of(cells)
    if len(names := dict.fromkeys(sizes.values())) < 2:
        return {None: list(cells)}
    return {name: [cell for cell in cells if sizes.get(cell, name) == name] for name in names}


def _shape(cell: Cell) -> str:
    return cell.net.item.partition(", ")[0]


def _values_in_an_item(cell: Cell) -> float:
    return sum(map(math.prod, cell.result.workload.inputs.values())) / cell.result.batch
