"""Works out what the line and scatter charts show. The report and `bench plot` both draw from this."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.core.sizes import spell_sizes, with_sizes
from bench.reporting.legends import short_names
from bench.results.cells import StoredCell, grouped
from bench.results.figures import REALTIME, Figure
from bench.results.scoring import CellScore, ScoreSet

BATCH, THREADS = "batch", "threads"


@dataclass(frozen=True)
class Line:
    """Joins cells that differ only in batch size, threads or a named size."""

    subject: str  # the network and the device
    build: str  # the precision, with any build options
    cells: dict[int, StoredCell]  # by size, the smallest first

    @property
    def precision(self) -> str:
        return self.cells[min(self.cells)].result.precision

    def values(self, figure: Figure) -> list[float]:
        return [figure.value(cell.result) or 0 for cell in self.cells.values()]


@dataclass(frozen=True, kw_only=True)
class Point(CellScore):
    """A cell's score in a chart of score against cost."""

    cell: StoredCell
    figure: Figure
    cost: float  # its value of that figure
    metric: str
    unit: str
    name: str
    is_on_front: bool  # whether no other point beats it on both counts


def lines_of(cells: Sequence[StoredCell], axis: str) -> list[Line]:
    sized = [cell for cell in cells if _size(cell, axis) > 0]
    lines = []
    for (subject, build), own in grouped(sized, lambda cell: _others(cell, axis)).items():
        ordered = sorted(own, key=lambda cell: (_size(cell, axis), cell.result.created))
        newest = {_size(cell, axis): cell for cell in ordered}
        if len(newest) > 1:
            lines.append(Line(subject, build, newest))
    return lines


def goes_with_its_score(cell: StoredCell, figure: Figure) -> bool:
    """A pipeline and the real-time factor are timed on the scored items, whatever their sizes."""
    return figure.is_of_pipeline or figure is REALTIME or not cell.why_faster_than_scored


def tradeoff_points(scores: ScoreSet, figure: Figure) -> tuple[list[Point], str]:
    """Returns a point for each cell that has the figure, the cheapest first, and what their names omit."""
    costs = {cell: figure.value(cell.result) or 0 for cell in scores.scores if figure.value(cell.result)}
    costs = {cell: cost for cell, cost in costs.items() if goes_with_its_score(cell, figure)}
    sign = -1 if scores.is_higher_better else 1
    # Lower is better in both parts of a rank.
    ranks = {cell: (figure.shortfall(costs[cell], 0), sign * scores.scores[cell].value) for cell in costs}
    cells = sorted(costs, key=ranks.__getitem__)
    front: list[tuple[float, float]] = []
    for cell in cells:
        if not front or ranks[cell][1] < front[-1][1]:
            front.append(ranks[cell])
    names, shared = short_names(cells)
    points = [
        Point(
            **vars(scores.scores[cell]),
            cell=cell,
            figure=figure,
            cost=costs[cell],
            metric=scores.metric,
            unit=scores.unit,
            name=name,
            is_on_front=ranks[cell] in front,
        )
        for cell, name in zip(cells, names, strict=True)
    ]
    return points, shared


def round_ticks(low: float, high: float, most: int, is_log: bool = False) -> dict[float, str]:
    """Returns at most about this many round values between two ends, each in plain decimals."""
    if is_log and high / low > 4:
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        choices = [[s * 10.0**d for d in decades for s in steps] for steps in ((1, 2, 5), (1, 3), (1,))]
    elif 1e-300 < high - low < 1e300:
        power = 10.0 ** math.floor(math.log10((high - low) / most))
        steps = (factor * power for factor in (1, 2, 5, 10))
        choices = [[n * s for n in range(math.floor(low / s), math.ceil(high / s) + 1)] for s in steps]
    else:  # only a damaged result can lead here
        return {}
    inside = [[value for value in ticks if low <= value <= high] for ticks in choices]
    usable = [ticks for ticks in inside if len(ticks) > 1] or inside
    ticks = next((own for own in usable if len(own) <= most), usable[-1])
    return {value: f"{value:,.8g}" for value in ticks[:: round(len(ticks) / most) or 1]}


def size_ticks(lines: Iterable[Line], most: int) -> dict[float, str]:
    """Returns those of the lines' sizes that are far enough apart to label on a log scale."""
    first, *rest = sorted({size for line in lines for size in line.cells})
    kept, least = [first], math.log(max(rest, default=first) / first) / most
    for size in rest:
        if math.log(size / kept[-1]) >= least:
            kept.append(size)
    return {size: f"{size:,}" for size in kept}


def round_up(value: float) -> float:
    """Returns a round number for the end of a scale that must reach `value`."""
    if not 1e-300 < value < 1e300:
        return value or 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * step for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 12) if power * step >= value)


def _size(cell: StoredCell, axis: str) -> int:
    result = cell.result
    return ({BATCH: result.batch, THREADS: result.thread_count} | dict(cell.net.dims)).get(axis) or 0


def _others(cell: StoredCell, axis: str) -> tuple[str, str]:
    result, dims = cell.result, dict(cell.net.dims)
    name = cell.marked_workload
    if axis in dims:
        rest = {key: size for key, size in dims.items() if key != axis}
        title = with_sizes(cell.net.name, rest)
        if cell.tokens and rest:  # one number of tokens alone could be either
            title = f"{cell.net.name} ({', '.join(spell_sizes(rest))})"
        name = title + name.removeprefix(with_sizes(cell.net.name, dims))
    batch = f" · batch {result.batch}" if axis != BATCH else ""
    precision = ", ".join([result.precision, *cell.build]) if axis == THREADS else cell.precision
    return f"{name}{batch} on {cell.device}", precision
