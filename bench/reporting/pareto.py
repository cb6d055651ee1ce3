"""Plots accuracy against latency. Only scores on the same data, for the same task, share a plot."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from bench.reporting.axes import Axis
from bench.reporting.labelling import Box, Spot, place_labels
from bench.reporting.naming import short_names
from bench.results.cells import Cell, grouped
from bench.results.odd_ones import odd_conditions, odd_ones
from bench.results.schema import Result
from bench.results.scoring import MEASURED, score_sets
from bench.results.tasks import tasks_of

# The edges of the plot area, inside an image of 360 by 230.
LEFT, RIGHT, TOP, BOTTOM = 44, 350, 8, 192
_MARK, _LETTER, _WIDE_LETTER, _LINE = 5, 5.4, 9.2, 12
_MOST_NAMED = 16
_LONGEST_NAME = 44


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
    interval: tuple[float, float] | None = None

    @property
    def merit(self) -> float:
        return self.value if self.is_higher_better else -self.value

    @property
    def heights(self) -> list[float]:
        """The value, and then the ends of any interval."""
        values = [self.value, *(self.interval or ())]
        return [min(max(value, 0), 100) for value in values] if self.unit == "%" else values


@dataclass(frozen=True)
class Point:
    entry: Entry
    number: int
    x: float
    y: float
    is_on_front: bool
    label: tuple[float, float] | None  # the middle of its name's baseline, if there is room
    name: str = ""
    name_width: float = 0
    lines: str = ""  # an SVG path of its error bars
    leader: str = ""  # an SVG path to its name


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
    odd: dict[Cell, list[str]]


def plots(cells: Sequence[Cell]) -> list[Plot]:
    task_of = tasks_of(cells)
    ranked = (cell for cell in cells if cell.is_sound and not cell.is_replaced)
    groups = grouped(ranked, lambda cell: (cell.device, cell.result.batch, task_of[cell]))
    found = [_plot(*key[:2], entries) for key, own in groups.items() for entries in _entries(own)]
    return sorted(found, key=lambda plot: (plot.batch, plot.basis))


def front_of(pairs: Sequence[tuple[float, float]]) -> list[bool]:
    """Tells for each pair of a cost and a merit whether no other pair beats it."""
    front, best = set(), -math.inf
    for cost, merit in sorted(pairs, key=lambda pair: (pair[0], -pair[1])):
        if merit > best:
            front.add((cost, merit))
            best = merit
    return [pair in front for pair in pairs]


def _entries(cells: Sequence[Cell]) -> Iterator[list[Entry]]:
    shown: list[set[Cell]] = []
    for found in score_sets(cells):
        if found.basis == MEASURED:
            # Float engines are scored both on all the items and on those that 8-bit engines were scored on.
            if any(found.scores.keys() < others for others in shown):
                continue
            shown.append(set(found.scores))
        elif len({cell.net for cell in found.scores}) < 2:
            continue  # one network's published accuracy is the same at every speed
        about = found.metric, found.unit, found.is_higher_better
        yield [
            Entry(cell, found.basis, found.data, score.value, score.source, *about, score.interval)
            for cell, score in found.scores.items()
        ]


def _plot(device: str, batch: int, entries: list[Entry]) -> Plot:
    entries = sorted(entries, key=lambda entry: (entry.cell.latency, -entry.merit))
    across = Axis([math.log10(entry.cell.latency) for entry in entries], 0.2, LEFT, RIGHT)
    heights, is_percent = [h for entry in entries for h in entry.heights], entries[0].unit == "%"
    up = Axis(heights, 2 if is_percent else 0.02 * max(map(abs, heights)) or 1, BOTTOM, TOP)
    spots = [(across.place(math.log10(e.cell.latency)), up.place(e.heights[0])) for e in entries]
    front = front_of([(entry.cell.latency, entry.merit) for entry in entries])
    names = list(map(_shortened, short_names([entry.cell for entry in entries])[0]))
    order = sorted(range(len(spots)), key=lambda index: not front[index])[:_MOST_NAMED]
    sizes = ((index, (_width_of(names[index]) + 4, _LINE)) for index in order)
    columns = [_column(entry, spot, up) for entry, spot in zip(entries, spots, strict=True)]
    frame = Box(LEFT + 1, 1, RIGHT + 8, BOTTOM)
    boxes = place_labels(spots, sizes, frame, _MARK, 12, list(compress(spots, front)), columns)
    points = []
    for index, (entry, spot) in enumerate(zip(entries, spots, strict=True)):
        box = boxes.get(index)
        points.append(
            Point(
                *(entry, index + 1, *spot, front[index]),
                label=box and (round(box.centre[0], 1), round(box.centre[1] + 3, 1)),
                name=names[index],
                name_width=round(_width_of(names[index])),
                lines=_error_bars(entry, spot, across, up),
                leader="M{} {}L{:.1f} {:.1f}".format(*spot, *box.nearest_to(spot)) if box else "",
            )
        )
    return Plot(
        *(device, batch, entries[0].basis, entries[0].data, points),
        x_ticks=[(across.place(math.log10(ms)), f"{ms:g}") for ms in across.round_powers()],
        y_ticks=[(up.place(v), f"{v:g}") for v in (up.round_percents() if is_percent else up.round_values())],
        unlike=odd_ones([entry.cell for entry in entries]),
        odd=odd_conditions([entry.cell for entry in entries]),
    )


def _column(entry: Entry, spot: Spot, up: Axis) -> Box:
    """Returns the room above and below a mark, where a name would cross its bar or be taken for its own."""
    x, y = spot
    heights = [y - _MARK - _LINE, y + _MARK + _LINE, *map(up.place, entry.heights)]
    return Box(x - _MARK, min(heights), x + _MARK, max(heights))


def _error_bars(entry: Entry, spot: Spot, across: Axis, up: Axis) -> str:
    x, y = spot
    path = "M{} {}V{}".format(x, *map(up.place, entry.heights[1:])) if entry.interval else ""
    if (ends := entry.cell.result.timing.wide_interval_ms) and ends[0] > 0:
        left, right = (min(max(across.place(math.log10(end)), LEFT), RIGHT) for end in ends)
        path += f"M{left} {y}H{right}"
    return path


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def _width_of(name: str) -> float:
    """Estimates a name's width. The page then stretches it to exactly this, whatever the reader's font."""
    return sum(
        _WIDE_LETTER if c in "mwMW…" or c > "\u2e7f" else 3.2 if c in " ·.:,il" else _LETTER for c in name
    )
