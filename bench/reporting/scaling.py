"""Joins cells that differ only in batch size, threads or a named size into lines."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.core.sizes import with_sizes
from bench.results.cells import Cell, grouped

BATCH, THREADS = "batch", "threads"


@dataclass(frozen=True)
class Line:
    subject: str  # the network and the device
    precision: str  # with any build options
    points: list[tuple[int, Cell]]  # the smallest size first


def axes_in(cells: Sequence[Cell]) -> list[str]:
    """Returns each thing that some configuration here was run at two sizes of."""
    names = dict.fromkeys([BATCH, THREADS, *(name for cell in cells for name, _ in cell.net.dims)])
    return [name for name in names if lines_of(cells, name)]


def lines_of(cells: Sequence[Cell], axis: str) -> list[Line]:
    sized = [(size, cell) for cell in cells if (size := _size(cell, axis))]
    lines = []
    for (subject, precision), points in grouped(sized, lambda point: _others(point[1], axis)).items():
        newest = dict(sorted(points, key=lambda point: (point[0], point[1].result.created)))
        if len(newest) > 1:
            lines.append(Line(subject, precision, list(newest.items())))
    return lines


def spaced(sizes: Iterable[int], most: int) -> list[int]:
    """Returns those of the sizes that are far enough apart to label on a log scale."""
    first, *rest = sorted(sizes)
    kept, least = [first], math.log(max(rest, default=first) / first) / most
    for size in rest:
        if math.log(size / kept[-1]) >= least:
            kept.append(size)
    return kept


def _size(cell: Cell, axis: str) -> int | None:
    result = cell.result
    size = ({BATCH: result.batch, THREADS: result.thread_count} | dict(cell.net.dims)).get(axis)
    return size if size and size > 0 else None


def _others(cell: Cell, axis: str) -> tuple[str, str]:
    result, dims = cell.result, dict(cell.net.dims)
    name = cell.marked_workload
    if axis in dims:
        rest = {key: size for key, size in dims.items() if key != axis}
        name = with_sizes(cell.net.name, rest) + name.removeprefix(with_sizes(cell.net.name, dims))
    batch = f" · batch {result.batch}" if axis != BATCH else ""
    precision = ", ".join([result.precision, *cell.build]) if axis == THREADS else cell.precision
    return f"{name}{batch} on {cell.device}", precision
