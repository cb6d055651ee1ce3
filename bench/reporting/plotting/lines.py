"""Draws how a figure changes: with the batch size, the threads or a named size, and over time."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from bench.analysis.history import Series, series_of
from bench.core import formats
from bench.core.errors import BenchError
from bench.core.sizes import NEW_TOKENS, PROMPT_TOKENS
from bench.reporting.curves import BATCH, THREADS, Line, lines_of, size_ticks
from bench.reporting.legends import WRONG, colour_of
from bench.reporting.plotting import layout
from bench.reporting.plotting.rows import PlotRow, row_canvas
from bench.reporting.plotting.runner import PlotRequest, require_drawable
from bench.results.cells import grouped
from bench.results.figures import LATENCY, THROUGHPUT, Figure, speed_of
from bench.results.selection import named_among

_MOST_IN_ONE_PANEL = 8
# Okabe and Ito's colours, which readers who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999")
_AXIS_TITLES = {BATCH: "Batch size", THREADS: "Threads"}
_TOKEN_TITLES = {PROMPT_TOKENS: "Prompt tokens", NEW_TOKENS: "New tokens"}
_PANEL_HEIGHT = 1.15
_MOST_PANELS = 15
_STEPS_NAMED = 3
_LEAST_SPAN = 0.1  # of the values, so that small noise looks small


def draw_scaling(request: PlotRequest) -> Canvas:
    cells = request.passing
    names = dict.fromkeys([BATCH, THREADS, *(name for cell in cells for name, _ in cell.net.dims)])
    known = [name for name in names if lines_of(cells, name)]
    if not known:
        raise BenchError(
            "No network here ran at two batch sizes, numbers of threads or named sizes. "
            "Give `bench run` several, as in --batch 1,8."
        )
    axis = named_among("--against", [request.against or known[0]], known)[0]
    drawn = [cell.result for line in lines_of(cells, axis) for cell in line.cells.values()]
    speed = speed_of(*drawn)
    figure = request.figure or (THROUGHPUT if axis in _AXIS_TITLES and speed is LATENCY else speed)
    lines = lines_of([cell for cell in cells if figure.value(cell.result)], axis)
    require_drawable(lines, request.lacking(figure))
    across, up = (_AXIS_TITLES | _TOKEN_TITLES).get(axis, axis), f"{figure.noun.capitalize()} ({figure.unit})"
    title, notes = f"{up} by {across.lower()}", ["Both axes have log scales.", request.footnote]
    if figure is THROUGHPUT:
        notes.append(figure.hint("--on", drawn))
    if len(lines) > _MOST_IN_ONE_PANEL:
        return _scaling_in_panels(title, ["Each panel has its own scales.", *notes], lines, figure)
    looks: list[dict[str, Any]] = [
        {"color": c, "marker": m, "markersize": 4.5} for c, m in zip(_COLOURS, cycle("os^Dv"))
    ]
    keys = [
        Line2D([], [], label=f"{line.subject} · {line.build}", **look)
        for line, look in zip(lines, looks, strict=False)
    ]
    canvas = layout.new_canvas(title, notes, 3.3, keys)
    _draw_lines(canvas.add_subplot(xlabel=layout.fitted(across, 5), ylabel=up), lines, looks, figure, 10)
    return canvas


def _scaling_in_panels(title: str, notes: list[str], lines: Sequence[Line], figure: Figure) -> Canvas:
    groups = grouped(lines, lambda line: line.subject + line.build.removeprefix(line.precision))
    keys = layout.precision_keys(line.precision for line in lines)
    canvas, panels = layout.new_panels(title, notes, [[name] for name in groups], _PANEL_HEIGHT, keys)
    for axes, own in zip(panels, groups.values(), strict=True):
        _draw_lines(axes, own, [layout.look_of(line.precision) for line in own], figure, 4)
    return canvas


def _draw_lines(
    axes: Axes, lines: Sequence[Line], looks: Sequence[dict[str, Any]], figure: Figure, most_ticks: int
) -> None:
    for line, look in zip(lines, looks, strict=False):
        axes.plot(list(line.cells), line.values(figure), linewidth=1.1, **look)
    axes.set(xscale="log", yscale="log")
    axes.margins(0.08)
    ticks = size_ticks(lines, most_ticks)
    axes.set_xticks(list(ticks), ticks.values())
    axes.xaxis.set_minor_locator(NullLocator())
    layout.plain_ticks(axes.yaxis, most_ticks)
    axes.grid()


def draw_history(request: PlotRequest) -> Canvas:
    figure = request.figure or request.speed
    timed = [series for series in series_of(request.cells, figure) if series.values]
    found = [series for series in timed if series.values[1:]] or timed
    require_drawable(found, request.lacking(figure))
    title = f"{figure.noun.capitalize()} ({figure.unit}) over time"
    omission = "Configurations with one run are left out." if len(found) < len(timed) else ""
    step_key = Line2D([], [], color=WRONG, linewidth=0.8, linestyle="--", label="A step")
    if len(found) > _MOST_PANELS:
        return _history_in_rows(title, omission, found, step_key)
    keys = [Line2D([], [], color=layout.INK, linewidth=0.8, label="The median between steps"), step_key]
    note = "Runs are evenly spaced, from the first date to the last. Each panel has its own scale."
    height = 1.7 if len(found) <= 2 else 1.0
    canvas, panels = layout.new_panels(title, [note, omission], list(map(_caption, found)), height, keys)
    for axes, series in zip(panels, found, strict=True):
        _draw_series(axes, series)
    return canvas


def _history_in_rows(title: str, omission: str, found: list[Series], step_key: Line2D) -> Canvas:
    rows = [PlotRow(series.marked_title, _ending(series), series) for series in found]
    notes = ["Each line has its own scale. On the right are its last figure and its last step.", omission]
    keys = [*layout.precision_keys(series.newest.precision for series in found), step_key]
    canvas, axes, places = row_canvas(title, notes, rows, keys)
    for place, series in places:
        (low, high), first = _range_of(series.values), 1 - len(series.values)
        heights = [place + 0.065 - 0.13 * (value - low) / (high - low) for value in series.values]
        axes.plot(range(first, 1), heights, color=colour_of(series.newest.precision), linewidth=0.9)
        for step in series.steps:
            axes.vlines(first + step.index - 0.5, place - 0.06, place + 0.06, color=WRONG, linewidth=0.8)
    axes.set_xlabel("Runs before the newest")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(lambda place, _: f"{abs(place):,.0f}")
    return canvas


def _ending(series: Series) -> str:
    steps = [f"{step.change:+.1f}% on {step.result.created[:10]}" for step in series.steps[-1:]]
    failing = ["now failing"] if series.newest in series.failures else []
    return ", ".join([formats.significant(series.values[-1]), *steps, *failing])


def _range_of(values: list[float]) -> tuple[float, float]:
    middle = (max(values) + min(values)) / 2
    reach = 0.6 * max(max(values) - min(values), _LEAST_SPAN * middle)
    return max(0, middle - reach), middle + reach


def _caption(series: Series) -> list[str]:
    steps = [
        f"{step.change:+.1f}% on {step.result.created[:10]}: {', '.join(step.changes) or 'cause unknown'}"
        for step in series.steps
    ]
    earlier = [f"{len(steps)} steps, ending with:"] if len(steps) > _STEPS_NAMED else []
    failing = ["Its newest run did not pass."] if series.newest.outcome != "pass" else []
    return [series.marked_title, *earlier, *steps[-_STEPS_NAMED:], *failing]


def _draw_series(axes: Axes, series: Series) -> None:
    values, last = series.values, len(series.values) - 1
    (marks,) = axes.plot(values, linestyle="", **layout.look_of(series.newest.precision))
    marks.set_markersize(2.5)
    for start, end, level in series.levels:
        axes.plot([start - 0.5, end + 0.5], [level, level], color=layout.INK, linewidth=0.8)
    for step in series.steps:
        axes.axvline(step.index - 0.5, color=WRONG, linewidth=0.8, linestyle="--")
    axes.set_ylim(*_range_of(values))
    axes.set_xlim(-0.5, last + 0.5)
    ends = list(dict.fromkeys([0, last]))
    axes.set_xticks([-0.5, last + 0.5][: len(ends)], [series.runs[index].created[:10] for index in ends])
    for label, side in zip(axes.get_xticklabels(), ("left", "right"), strict=False):
        label.set(horizontalalignment=side, fontsize=layout.SMALL - 1)
    layout.plain_ticks(axes.yaxis, 4)
    axes.grid(axis="y")
