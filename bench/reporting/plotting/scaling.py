"""Draws how a figure changes with the batch size, the number of threads or a named size."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from bench.analysis.measures import LATENCY, Measure, find_measure
from bench.core.errors import BenchError
from bench.reporting.plotting import sheet
from bench.reporting.plotting.subject import Subject, require_drawable
from bench.reporting.scaling import BATCH, THREADS, Line, axes_in, lines_of, spaced
from bench.results.cells import grouped
from bench.results.selection import named_among

_MOST_IN_ONE_PANEL = 8
# Okabe and Ito's colours, which readers who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999")
_AXIS_TITLES = {BATCH: "Batch size", THREADS: "Threads"}
_PANEL_HEIGHT = 1.15


def draw(subject: Subject) -> Figure:
    cells = subject.passing
    if not (known := axes_in(cells)):
        raise BenchError(
            "No network here ran at two batch sizes, numbers of threads or named sizes. "
            "Give `bench run` several, as in --batch 1,8."
        )
    axis = named_among("--against", [subject.against or known[0]], known)[0]
    measure = subject.measure or (find_measure("throughput") if axis in _AXIS_TITLES else LATENCY)
    lines = lines_of([cell for cell in cells if measure.shown(cell.result)], axis)
    require_drawable(lines, f"These results have no figures for {measure.name}. Choose another --on.")
    across, up = _AXIS_TITLES.get(axis, axis), f"{measure.name.capitalize()} ({measure.unit})"
    title, notes = f"{up} by {across.lower()}", ["Both axes have log scales.", subject.footnote]
    if len(lines) > _MOST_IN_ONE_PANEL:
        return _in_panels(title, notes, lines, measure)
    looks: list[dict[str, Any]] = [
        {"color": c, "marker": m, "markersize": 4.5} for c, m in zip(_COLOURS, cycle("os^Dv"))
    ]
    keys: list[Artist] = [
        Line2D([], [], label=f"{line.subject} · {line.precision}", **look)
        for line, look in zip(lines, looks, strict=False)
    ]
    figure = sheet.new_sheet(title, notes, 3.3, keys)
    axes = figure.add_subplot(xlabel=sheet.fitted(across, 5), ylabel=up)
    for line, look in zip(lines, looks, strict=False):
        _draw_line(axes, line, measure, look)
    _set_scales(axes, lines, 10)
    return figure


def _in_panels(title: str, notes: list[str], lines: Sequence[Line], measure: Measure) -> Figure:
    groups = grouped(lines, lambda line: ", ".join([line.subject, *line.precision.split(", ")[1:]]))
    room = sheet.title_room(len(groups))
    titles = [sheet.fitted(name, room) for name in groups]
    height = sheet.panels_height(titles, _PANEL_HEIGHT)
    keys = sheet.precision_keys(line.points[0][1].result.precision for line in lines)
    figure = sheet.new_sheet(title, ["Each panel has its own scales.", *notes], height, keys)
    for axes, name, own in zip(sheet.panels(figure, len(groups)), titles, groups.values(), strict=True):
        axes.set_title(name, size=sheet.SMALL)
        for line in own:
            _draw_line(axes, line, measure, sheet.look_of(line.points[0][1].result.precision))
        _set_scales(axes, own, 4)
    return figure


def _draw_line(axes: Axes, line: Line, measure: Measure, look: dict[str, Any]) -> None:
    values = [measure.shown(cell.result) or math.nan for _, cell in line.points]
    axes.plot([size for size, _ in line.points], values, linewidth=1.1, **look)


def _set_scales(axes: Axes, lines: Sequence[Line], most_ticks: int) -> None:
    axes.set(xscale="log", yscale="log")
    axes.margins(0.08)
    sizes = spaced({size for line in lines for size, _ in line.points}, most_ticks)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    sheet.plain_ticks(axes.yaxis, most_ticks)
    axes.grid()
