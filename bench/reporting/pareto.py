"""Plots accuracy against latency. Measured and published accuracy never share a plot."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.results.cells import Cell, grouped
from bench.results.conditions import unlike
from bench.results.schema import Result

# The edges of the plot area, inside an image of 360 by 230.
LEFT, RIGHT, TOP, BOTTOM = 44, 350, 8, 192
_MARGIN = 0.09
_MARK, _DIGIT, _LINE = 5.5, 7.5, 13
_Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Entry:
    cell: Cell
    basis: str
    data: str
    value: float
    source: Result | str  # the result that measured the value, or the source that published it
    metric: str = "top1"
    unit: str = "%"
    is_higher_better: bool = True

    @property
    def top1(self) -> float:
        """An alias of `value`, which users' templates rely on."""
        return self.value

    @property
    def merit(self) -> float:
        return self.value if self.is_higher_better else -self.value

    @property
    def height(self) -> float:
        return min(max(self.value, 0), 100) if self.unit == "%" else self.value


@dataclass(frozen=True)
class Point:
    entry: Entry
    number: int
    x: float
    y: float
    is_on_front: bool
    label: tuple[float, float] | None  # where its number goes, if there is room


@dataclass(frozen=True)
class Plot:
    device: str
    batch: int
    basis: str  # "measured" or "published"
    data: str
    points: list[Point]  # the fastest first
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    unlike: list[str]


def plots(cells: Sequence[Cell]) -> list[Plot]:
    entries = [entry for cell in cells if cell.is_ranked for entry in _entries(cell)]
    groups = grouped(entries, lambda e: (e.cell.device, e.cell.result.batch, e.basis, e.data, e.metric))
    # A single network's published accuracy is the same at every speed, so it shows no trade-off.
    found = [
        _plot(device, batch, basis, data, group)
        for (device, batch, basis, data, _), group in groups.items()
        if basis == "measured" or len({entry.cell.net for entry in group}) > 1
    ]
    return sorted(found, key=lambda plot: (plot.batch, plot.basis))


def _entries(cell: Cell) -> Iterator[Entry]:
    if (scored := cell.scored) and (data := scored.accuracy.data):
        for name, main in list(data.by_name.items())[:1]:
            items = f"{data.items:,} items of {data.name}"
            yield Entry(cell, "measured", items, main.value, scored, name, main.unit, main.is_higher_better)
    # Quantisation loses accuracy, so the published value would overstate an 8-bit cell's accuracy.
    if (published := cell.published) and not cell.result.quantization:
        yield Entry(cell, "published", published.set_name, published.top1, published.source)


def _plot(device: str, batch: int, basis: str, data: str, entries: list[Entry]) -> Plot:
    entries = sorted(entries, key=lambda entry: (entry.cell.latency, -entry.merit))
    across = _Axis([math.log10(entry.cell.latency) for entry in entries], 0.2, LEFT, RIGHT)
    heights, is_percent = [entry.height for entry in entries], entries[0].unit == "%"
    up = _Axis(heights, 2 if is_percent else 0.02 * max(map(abs, heights)) or 1, BOTTOM, TOP)
    spots = [(across.place(math.log10(e.cell.latency)), up.place(e.height)) for e in entries]
    front, leader = [], entries[0]
    for entry in entries:
        leader = entry if entry.merit > leader.merit else leader
        front.append((entry.value, entry.cell.latency) == (leader.value, leader.cell.latency))
    labels = _place_labels(spots, front)
    points = [Point(e, i + 1, *spots[i], front[i], labels.get(i)) for i, e in enumerate(entries)]
    return Plot(
        *(device, batch, basis, data, points),
        x_ticks=[(across.place(math.log10(ms)), f"{ms:g}") for ms in _round_latencies(across)],
        y_ticks=[
            (up.place(value), f"{value:g}")
            for value in (_round_percents if is_percent else _round_values)(up)
        ],
        unlike=unlike(entry.cell.result for entry in entries),
    )


class _Axis:
    def __init__(self, values: list[float], least_span: float, start: float, end: float) -> None:
        middle = (max(values) + min(values)) / 2
        self.span = (1 + 2 * _MARGIN) * max(max(values) - min(values), least_span)
        self.low, self._start, self._end = middle - self.span / 2, start, end

    def place(self, value: float) -> float:
        return round(self._start + (value - self.low) / self.span * (self._end - self._start), 1)


def _round_latencies(axis: _Axis) -> list[float]:
    digits = 1 if axis.span > 0.8 else 2
    return sorted({float(f"{10 ** (axis.low + axis.span * step / 8):.{digits}g}") for step in (1, 3, 5, 7)})


def _round_percents(axis: _Axis) -> list[float]:
    step = next(step for step in (0.5, 1, 2, 5, 10, 20) if axis.span / step <= 6)
    first, last = math.ceil(axis.low / step), math.floor((axis.low + axis.span) / step)
    return [step * index for index in range(first, last + 1) if 0 <= step * index <= 100]


def _round_values(axis: _Axis) -> list[float]:
    return sorted({float(f"{axis.low + axis.span * step / 8:.3g}") for step in (1, 3, 5, 7)})


def _place_labels(spots: list[tuple[float, float]], front: list[bool]) -> dict[int, tuple[float, float]]:
    """Puts each point's number on the first free side of its marker, starting with the Pareto front."""
    taken: list[_Box] = [(x - _MARK, y - _MARK, x + _MARK, y + _MARK) for x, y in set(spots)]
    labels = {}
    for index in sorted(range(len(spots)), key=lambda i: not front[i])[:60]:
        (x, y), half = spots[index], _DIGIT * len(str(index + 1)) / 2
        aside, above = _MARK + half + 1, _MARK + _LINE / 2 + 1
        for dx, dy in ((0, -above), (aside, 0), (-aside, 0), (0, above), (aside, -above), (-aside, above)):
            box = (x + dx - half, y + dy - _LINE / 2, x + dx + half, y + dy + _LINE / 2)
            is_inside = box[0] >= LEFT and box[2] <= RIGHT and box[1] >= 1 and box[3] <= BOTTOM
            if is_inside and not any(_overlap(box, other) for other in taken):
                taken.append(box)
                labels[index] = round(x + dx, 1), round(y + dy + 4, 1)
                break
    return labels


def _overlap(a: _Box, b: _Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
