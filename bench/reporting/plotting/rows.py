"""Draws the plots that have a row for each thing, with its name on the left and its figures on the right."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.patches import Patch

from bench.reporting import charts, stages
from bench.reporting.legends import OTHER, colour_of, short_names
from bench.reporting.plotting import layout
from bench.reporting.plotting.runner import PlotRequest, require_drawable
from bench.results.cells import StoredCell, precision_rank
from bench.results.comparable import commonest, tasks_of
from bench.results.figures import LATENCY, PIPELINE

T = TypeVar("T")
_NAME_WIDTH, _TEXT_WIDTH, _HEADING_WIDTH = 3.0, 1.7, 2.1
_GAP = 0.022
_AXIS_HEIGHT = 0.55
_WIDEST_LINEAR_RANGE = 25
_BINS = 51
_MOST_IN_DETAIL = 4
_ROWS_IN_DETAIL = 36
_LAYERS_IN_A_STACK = 30
_PROFILING_NOTE = "Profiling adds its own cost to each layer, so the times need not sum to the latency."


@dataclass(frozen=True)
class PlotRow(Generic[T]):
    name: str
    text: str
    subject: T
    heading: str = ""  # of the group that the row is in


def row_canvas(
    title: str, notes: Iterable[str], rows: Sequence[PlotRow[T]], keys: Sequence[Artist]
) -> tuple[Canvas, Axes, list[tuple[float, T]]]:
    """Returns the canvas, its axes, and the height of each row. Heights are in inches from the top."""
    gap = _GAP * (5 if len(rows) <= 20 else 1)
    places, names, texts, headings, depth = [], [], [], [], 0.0
    for index, row in enumerate(rows):
        if row.heading and (not index or rows[index - 1].heading != row.heading):
            heading = layout.fitted(row.heading, _HEADING_WIDTH)
            height = layout.height_of(heading, layout.SMALL) + gap + 0.06
            headings.append((depth + height / 2 + 0.02, heading, depth))
            depth += height
        names.append(layout.fitted(row.name, _NAME_WIDTH))
        texts.append(layout.fitted(row.text, _TEXT_WIDTH))
        height = max(layout.height_of(text, layout.SMALL) for text in (names[-1], texts[-1], " ")) + gap
        places.append(depth + height / 2)
        depth += height
    canvas = layout.new_canvas(title, notes, depth + _AXIS_HEIGHT, keys)
    axes = canvas.add_subplot()
    axes.set_ylim(depth, 0)
    axes.set_yticks([*places, *(place for place, _, _ in headings)], [*names, *(h for _, h, _ in headings)])
    for label in axes.get_yticklabels()[len(rows) :]:
        label.set_fontweight("bold")
    for _, _, start in headings[1:]:
        axes.axhline(start, color=layout.FAINT, linewidth=0.4)
    right = axes.secondary_yaxis("right")
    right.set_yticks(places, texts)
    right.spines["right"].set_visible(False)
    for side in (axes, right):
        side.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    return canvas, axes, [(place, row.subject) for place, row in zip(places, rows, strict=True)]


def _cell_canvas(
    topic: str,
    notes: list[str],
    cells: list[StoredCell],
    text_of: Callable[[StoredCell], str],
    keys: Sequence[Artist] = (),
) -> tuple[Canvas, Axes, list[tuple[float, StoredCell]]]:
    """Returns a `row_canvas` of the cells, by task, batch size, network and device."""
    require_drawable(cells, "These results have no timing samples. Run `bench run` again.")
    task_of = tasks_of(cells)
    tasks = commonest(task_of.values())
    ordered = sorted(
        cells, key=lambda cell: (tasks.index(task_of[cell]), cell.result.batch, cell.tokens, cell.net)
    )
    names, shared = short_names(ordered, with_batch=False)
    is_one_batch = len({cell.result.batch for cell in cells}) == 1

    def heading(cell: StoredCell) -> str:
        parts = [task_of[cell]] if len(tasks) > 1 else []
        if not is_one_batch:
            parts.append(f"batch {cell.result.batch}")
        return ", ".join(parts).capitalize()

    rows = [
        PlotRow(name, text_of(cell), cell, heading(cell)) for name, cell in zip(names, ordered, strict=True)
    ]
    keys = keys or layout.precision_keys(cell.result.precision for cell in cells)
    return row_canvas(layout.titled(topic, shared), notes, rows, keys)


def draw_latency(request: PlotRequest) -> Canvas:
    figure = request.figure or request.speed
    values = {cell: value for cell in request.passing if (value := figure.value(cell.result))}
    require_drawable(values, request.lacking(figure))
    notes = [request.footnote]
    if figure.interval_path:
        notes.insert(0, "Lines are 95% intervals of the median. A narrow one is hidden by its mark.")
    topic = figure.noun.capitalize()
    canvas, axes, places = _cell_canvas(topic, notes, list(values), lambda cell: figure.text(cell.result))
    is_linear = max(values.values()) <= _WIDEST_LINEAR_RANGE * min(values.values())
    for place, cell in places:
        precision = cell.result.precision
        if is_linear:
            axes.barh(place, values[cell], 0.1, color=colour_of(precision), alpha=0.45)
        else:
            axes.axhline(place, color=layout.RULE, linewidth=0.4, zorder=0)
        errors = layout.errors_of(values[cell], figure.interval(cell.result))
        axes.errorbar(
            values[cell],
            place,
            xerr=errors,
            ecolor=layout.INK,
            **layout.ERROR_BARS,
            **layout.look_of(precision),
        )
    axes.set_xscale("linear" if is_linear else "log")
    across = "Median for one batch" if figure is LATENCY else figure.meaning.capitalize()
    axes.set_xlabel(f"{across} ({figure.unit})" if is_linear else f"{across} ({figure.unit}, log scale)")
    layout.plain_ticks(axes.xaxis, 5)
    return canvas


def draw_distribution(request: PlotRequest) -> Canvas:
    cells = [cell for cell in request.passing if cell.result.timing.samples_ms]
    notes = [
        "The figures are the median and the 99th percentile. The end bins include all samples beyond them.",
        request.footnote,
    ]
    canvas, axes, places = _cell_canvas(
        "Latency distributions", notes, cells, lambda cell: f"{charts.median_and_p99(cell)} ms"
    )
    reach = charts.histogram_reach(cells)
    height = 0.19 if len(cells) <= 20 else 0.13
    edges = [100 * reach * (2 * index / _BINS - 1) for index in range(_BINS + 1)]
    for place, cell in places:
        counts, floor = charts.histogram_counts(cell, reach, _BINS), place + height / 2
        tops = [floor - height * count / max(counts) for count in counts]
        colour = colour_of(cell.result.precision)
        axes.stairs(tops, edges, baseline=floor, fill=True, color=colour, linewidth=0.4)
        axes.axhline(floor, color=colour, linewidth=0.3)
    axes.set_xlim(edges[0], edges[-1])
    axes.set_xlabel("Distance from the median (%)")
    layout.plain_ticks(axes.xaxis, 5)
    return canvas


def draw_layers(request: PlotRequest) -> Canvas:
    profiles = charts.profiles_of(request.passing)
    require_drawable(profiles, "These results have no times for layers. Add --profile to `bench run`.")
    names, shared = short_names(list(profiles))
    is_detailed = len(profiles) <= _MOST_IN_DETAIL
    limit = min(20, _ROWS_IN_DETAIL // len(profiles)) if is_detailed else _LAYERS_IN_A_STACK
    stacks = list(zip(names, (charts.time_bars(result, limit) for result in profiles.values()), strict=True))
    rows: list[PlotRow[list[tuple[float, str]]]]
    if is_detailed:
        note = 'Times are in ms, the slowest first, and "+ N" counts the layers that were fused into one.'
        rows = [
            PlotRow(bar.label, bar.text, _shares([bar], bars), name) for name, bars in stacks for bar in bars
        ]
    else:
        note = "Each block is a layer, the slowest first. The slowest one is named."
        rows = [PlotRow(name, _slowest(bars[0]), _shares(bars, bars)) for name, bars in stacks]
    colours = {bar.colour for _, bars in stacks for bar in bars}
    precisions = {layer.precision or "" for result in profiles.values() for layer in result.layers or ()}
    keys: list[Artist] = [
        Patch(color=colour_of(name), label=name)
        for name in sorted(precisions, key=precision_rank)
        if colour_of(name) in colours - {OTHER}
    ]
    if OTHER in colours:
        keys.append(Patch(color=OTHER, label="other"))
    title = layout.titled("Time by layer", shared)
    canvas, axes, places = row_canvas(title, [note, _PROFILING_NOTE, request.footnote], rows, keys)
    for place, blocks in places:
        widths = [share for share, _ in blocks]
        spans = list(zip(accumulate(widths, initial=0.0), widths, strict=False))
        fills = [colour for _, colour in blocks]
        axes.broken_barh(spans, (place - 0.055, 0.11), facecolors=fills, edgecolor="white", linewidth=0.3)
    axes.set_xlim(0, None if is_detailed else 100)
    axes.set_xlabel("Share of the engine's time (%)")
    layout.plain_ticks(axes.xaxis, 5)
    return canvas


def draw_stages(request: PlotRequest) -> Canvas:
    cells = [cell for cell in request.passing if cell.result.pipeline]
    require_drawable(cells, "These results have no pipeline. Add --pipeline and --data to `bench run`.")
    colours = stages.stage_colours(cells)
    notes = [
        "Each block is a stage's median. The line and the figure are the median of the whole job. "
        "The slowest stage, which sets the pace when the stages overlap, is named.",
        request.footnote,
    ]

    def text_of(cell: StoredCell) -> str:
        return f"{PIPELINE.text(cell.result)} · {cell.result.at('pipeline.slowest_stage.name')}"

    keys: list[Artist] = [Patch(color=colour, label=name) for name, colour in colours.items()]
    canvas, axes, places = _cell_canvas("Time by stage", notes, cells, text_of, keys)
    for place, cell in places:
        parts = stages.parts_of(cell, colours)
        spans, fills = [(part.start, part.value) for part in parts], [part.colour for part in parts]
        axes.broken_barh(spans, (place - 0.06, 0.12), facecolors=fills, edgecolor="white", linewidth=0.3)
        axes.vlines(PIPELINE.value(cell.result) or 0, place - 0.075, place + 0.075, layout.INK, linewidth=0.8)
    axes.set_xlim(0, None)
    axes.set_xlabel("Time for one batch (ms)")
    layout.plain_ticks(axes.xaxis, 5)
    return canvas


def _shares(bars: list[charts.Bar], whole: list[charts.Bar]) -> list[tuple[float, str]]:
    total = sum(bar.value for bar in whole)
    return [(100 * (bar.value / total), bar.colour) for bar in bars]


def _slowest(bar: charts.Bar) -> str:
    return bar.label.rpartition(" · ")[0] or bar.label
