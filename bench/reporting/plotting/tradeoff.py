"""Draws score against latency or energy, with the Pareto front and a name on each point."""

import math
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.analysis.measures import Measure, find_measure
from bench.analysis.picking.field import Field
from bench.core.errors import BenchError, counted
from bench.reporting.labelling import Box, place_labels
from bench.reporting.naming import short_names
from bench.reporting.pareto import front_of
from bench.reporting.plotting import sheet
from bench.reporting.plotting.subject import Subject, require_drawable
from bench.results import figures
from bench.results.cells import Cell
from bench.results.scoring import CAVEATS, MEASURED, CellScore, ScoreSet

_AXES = {
    "latency": "Median latency of one batch (ms, log scale)",
    "energy": "Energy for one item (mJ, log scale)",
}
_NAME_WIDTH = 2.4
_NAMES_SHARE = 0.2  # of the plot's area
_MARK = 3.6  # points


@dataclass(frozen=True)
class _Point:
    cell: Cell
    cost: float
    score: CellScore
    name: str
    is_on_front: bool


def draw(subject: Subject) -> Figure:
    against = (subject.against or "latency").lower()
    if against not in _AXES:
        raise BenchError(f'--against is "{subject.against}". A tradeoff takes latency or energy.')
    measure = find_measure(against)
    scores = Field(subject.passing).contest(subject.task, subject.data, needs_score=True).scores
    if not scores:
        raise BenchError("These results have no scores to draw. Add --data to `bench run`.")
    points, shared = _points(scores, measure)
    others = len(subject.passing) - len(points)
    notes = [
        "Filled marks are the Pareto front, where nothing is better on both axes.",
        "Bars are 95% intervals." * (scores.basis == MEASURED),
        f"The score is the {scores.title}. {CAVEATS[scores.basis]}",
        f"This leaves out {counted(others, 'configuration')} without comparable figures." * bool(others),
        subject.footnote,
    ]
    title = sheet.titled(f"{scores.noun.capitalize()} against {against}", shared)
    area = sum(math.prod(_size_of(point.name)) for point in points) / 72**2
    height = max(3.6, area / _NAMES_SHARE / sheet.WIDTH)
    while True:
        figure = sheet.new_sheet(title, notes, height, _keys(points))
        axes = figure.add_subplot()
        _draw_points(axes, points, scores, measure)
        if _name_points(figure, axes, points):
            return figure
        height *= 1.3


def _points(scores: ScoreSet, measure: Measure) -> tuple[list[_Point], str]:
    costs = {cell: cost for cell in scores.scores if (cost := measure.shown(cell.result))}
    require_drawable(
        costs, "No scored result has a figure for energy. `bench doctor` lists a device's sensors."
    )
    cells = sorted(costs, key=costs.__getitem__)
    sign = 1 if scores.is_higher_better else -1
    front = front_of([(costs[cell], sign * scores.scores[cell].value) for cell in cells])
    names, shared = short_names(cells)
    return [
        _Point(cell, costs[cell], scores.scores[cell], sheet.fitted(name, _NAME_WIDTH), is_on_front)
        for cell, name, is_on_front in zip(cells, names, front, strict=True)
    ], shared


def _keys(points: list[_Point]) -> list[Artist]:
    front = Line2D([], [], color=sheet.FAINT, linewidth=0.9, linestyle="--", label="Pareto front")
    return [*sheet.precision_keys(point.cell.result.precision for point in points), front]


def _draw_points(axes: Axes, points: list[_Point], scores: ScoreSet, measure: Measure) -> None:
    front = [point for point in points if point.is_on_front]
    line = [point.cost for point in front], [point.score.value for point in front]
    axes.step(*line, where="post", color=sheet.FAINT, linewidth=0.9, linestyle="--")
    for point in points:
        result = point.cell.result
        drawn = axes.errorbar(
            point.cost,
            point.score.value,
            xerr=sheet.errors_of(point.cost, result.timing.interval_ms if measure.is_of_speed else None),
            yerr=sheet.errors_of(point.score.value, point.score.interval),
            markerfacecolor=None if point.is_on_front else "white",
            **sheet.ERROR_BARS,
            **sheet.look_of(result.precision),
        )
        for bar in (*drawn.lines[1], *drawn.lines[2]):
            bar.set_alpha(0.45)
    axes.set_xscale("log")
    low, high = points[0].cost, points[-1].cost
    room = max((high / low) ** 0.18, 1.15)
    axes.set_xlim(low / room, high * room)
    axes.margins(y=0.06)
    axes.set_xlabel(_AXES[measure.name])
    heading = figures.metric_title(scores.metric) + f" ({scores.unit})" * bool(scores.unit)
    axes.set_ylabel(sheet.fitted(f"{scores.basis.capitalize()} {heading}", 2.8, sheet.NORMAL))
    sheet.plain_ticks(axes.xaxis, 8)
    sheet.plain_ticks(axes.yaxis, 7)
    axes.grid()


def _size_of(name: str) -> tuple[float, float]:
    return 72 * sheet.width_of(name, sheet.SMALL) + 3, 72 * sheet.height_of(name, sheet.SMALL) + 1


def _name_points(figure: Figure, axes: Axes, points: list[_Point]) -> bool:
    """Writes each point's name, or returns False if they do not all fit. Lengths here are in points."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    scale = 72 / figure.dpi
    places = [(point.cost, point.score.value) for point in points]
    spots = [(x * scale, y * scale) for x, y in axes.transData.transform(places)]
    frame = Box(*(edge * scale for edge in axes.get_window_extent().padded(-2).extents))
    order = sorted(range(len(points)), key=lambda index: not points[index].is_on_front)
    front = [spot for spot, point in zip(spots, points, strict=True) if point.is_on_front]
    boxes = place_labels(spots, ((i, _size_of(points[i].name)) for i in order), frame, _MARK, 90, front)
    if len(boxes) < len(points):
        return False
    to_data = axes.transData.inverted()
    for index, box in boxes.items():
        point, tip = points[index], box.nearest_to(spots[index])
        (x, y), (tip_x, tip_y) = to_data.transform([[v / scale for v in spot] for spot in (box.centre, tip)])
        axes.text(
            *(x, y, point.name),
            size=sheet.SMALL,
            color=sheet.INK if point.is_on_front else sheet.FAINT,
            ha="center",
            va="center",
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5},
        )
        ends = [point.cost, tip_x], [point.score.value, tip_y]
        axes.plot(*ends, color=sheet.FAINT, linewidth=0.4, zorder=1.8, scalex=False, scaley=False)
    return True
