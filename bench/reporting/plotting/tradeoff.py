"""Draws score against a figure, with the Pareto front and a name on each point."""

import math
from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from bench.analysis.picking.candidates import CandidatePool
from bench.analysis.picking.decision import usual_speed
from bench.analysis.picking.limits import SCORE
from bench.core import formats
from bench.core.errors import BenchError, counted
from bench.reporting.curves import Point, tradeoff_points
from bench.reporting.labelling import Rectangle, place_labels
from bench.reporting.plotting import layout
from bench.reporting.plotting.runner import PlotRequest, require_drawable
from bench.results.comparable import by_size
from bench.results.figures import PIPELINE, Figure, find_figure
from bench.results.scoring import CAVEATS, MEASURED, ScoreSet

_NAME_WIDTH = 2.4
_NAMES_SHARE = 0.2  # of the plot's area
_MARK = 3.6  # points


def draw_tradeoff(request: PlotRequest) -> Canvas:
    asked = find_figure(request.against, "--against") if request.against else None
    pool = CandidatePool(request.passing, dims=request.dims)
    group = pool.choose(request.task, request.data, [SCORE, asked.name] if asked else [SCORE])
    if not group.scores:
        raise BenchError("These results have no scores to draw. Add --data to `bench run`.")
    scored = [one for one in group.candidates if SCORE in one.figures]
    if not asked and scored and all(one.cell.result.pipeline for one in scored):
        asked = PIPELINE
    scores, figure = group.scores, asked or group.scales[usual_speed(scored)]
    if group.generates and figure.name not in group.goals_of_every_size:
        scores = _at_the_largest_size(scores)
    points, shared = tradeoff_points(scores, figure)
    require_drawable(
        points, f"No scored result has a figure for {figure.noun}. `bench doctor` lists a device's sensors."
    )
    points = [replace(point, name=layout.fitted(point.name, _NAME_WIDTH)) for point in points]
    others = len(request.passing) - len(points)
    notes = [
        "Filled marks are the Pareto front, where nothing is better on both axes.",
        "Bars are 95% intervals." if scores.basis == MEASURED else "",
        f"The score is the {scores.title}. {CAVEATS[scores.basis]}",
        f"This leaves out {counted(others, 'configuration')} without comparable figures." if others else "",
        "--dim chooses other numbers of tokens." if len(scores.scores) < len(scored) else "",
        request.footnote,
    ]
    title = layout.titled(f"{formats.capitalized(scores.noun)} against {figure.noun}", shared)
    keys = layout.precision_keys(point.cell.result.precision for point in points)
    keys.append(Line2D([], [], color=layout.FAINT, linewidth=0.9, linestyle="--", label="Pareto front"))
    area = sum(math.prod(_size_of(point.name)) for point in points) / 72**2
    height = max(3.6, area / _NAMES_SHARE / layout.WIDTH)
    while True:
        canvas = layout.new_canvas(title, notes, height, keys)
        axes = canvas.add_subplot()
        _draw_points(axes, points, scores, figure)
        if _name_points(canvas, axes, points):
            return canvas
        height *= 1.3


def _at_the_largest_size(scores: ScoreSet) -> ScoreSet:
    cells = next(iter(by_size(list(scores.scores)).values()))
    return replace(scores, scores={cell: scores.scores[cell] for cell in cells})


def _draw_points(axes: Axes, points: list[Point], scores: ScoreSet, figure: Figure) -> None:
    front = [point for point in points if point.is_on_front]
    line = [point.cost for point in front], [point.value for point in front]
    axes.step(*line, where="post", color=layout.FAINT, linewidth=0.9, linestyle="--")
    for point in points:
        result = point.cell.result
        drawn = axes.errorbar(
            point.cost,
            point.value,
            xerr=layout.errors_of(point.cost, figure.interval(result)),
            yerr=layout.errors_of(point.value, point.interval),
            markerfacecolor=None if point.is_on_front else "white",
            **layout.ERROR_BARS,
            **layout.look_of(result.precision),
        )
        for bar in (*drawn.lines[1], *drawn.lines[2]):
            bar.set_alpha(0.45)
    axes.set_xscale("log")
    low, high = sorted([points[0].cost, points[-1].cost])
    room = max((high / low) ** 0.18, 1.15)
    axes.set_xlim(low / room, high * room)
    axes.margins(y=0.06)
    axes.set_xlabel(f"{figure.meaning.capitalize()} ({figure.unit}, log scale)")
    heading = formats.metric_title(scores.metric) + (f" ({scores.unit})" if scores.unit else "")
    axes.set_ylabel(layout.fitted(f"{scores.basis.capitalize()} {heading}", 2.8, layout.NORMAL))
    layout.plain_ticks(axes.xaxis, 8)
    layout.plain_ticks(axes.yaxis, 7)
    axes.grid()


def _size_of(name: str) -> tuple[float, float]:
    return 72 * layout.width_of(name, layout.SMALL) + 3, 72 * layout.height_of(name, layout.SMALL) + 1


def _name_points(canvas: Canvas, axes: Axes, points: list[Point]) -> bool:
    """Writes each point's name, or returns False if they do not all fit. Lengths here are in points."""
    canvas.draw_without_rendering()
    canvas.set_layout_engine("none")
    scale = 72 / canvas.dpi
    places = [(point.cost, point.value) for point in points]
    spots = [(x * scale, y * scale) for x, y in axes.transData.transform(places)]
    frame = Rectangle(*(edge * scale for edge in axes.get_window_extent().padded(-2).extents))
    sizes, is_on_front = [_size_of(point.name) for point in points], [point.is_on_front for point in points]
    boxes = place_labels(spots, sizes, is_on_front, frame, _MARK, rings=90)
    if len(boxes) < len(points):
        return False
    to_data = axes.transData.inverted()
    for index, box in boxes.items():
        point, tip = points[index], box.nearest_to(spots[index])
        (x, y), (tip_x, tip_y) = to_data.transform([[v / scale for v in spot] for spot in (box.centre, tip)])
        axes.text(
            x,
            y,
            point.name,
            size=layout.SMALL,
            color=layout.INK if point.is_on_front else layout.FAINT,
            ha="center",
            va="center",
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5},
        )
        ends = [point.cost, tip_x], [point.value, tip_y]
        axes.plot(*ends, color=layout.FAINT, linewidth=0.4, zorder=1.8, scalex=False, scaley=False)
    return True
