"""Draws where each profiled engine spends its time."""

from itertools import accumulate

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.reporting.charts import Bar
from bench.reporting.colours import colour_of
from bench.reporting.layers import profiles_of, time_bars
from bench.reporting.naming import short_names
from bench.reporting.plotting import sheet
from bench.reporting.plotting.rows import Row, row_sheet
from bench.reporting.plotting.subject import Subject, require_drawable
from bench.results.cells import precision_rank

_MOST_IN_DETAIL = 4
_ROWS_IN_DETAIL = 36
_LAYERS_IN_A_STACK = 30
_NOTE = "Profiling adds its own cost to each layer, so the times need not sum to the latency."


def draw(subject: Subject) -> Figure:
    profiles = profiles_of(subject.passing)
    require_drawable(profiles, "These results have no times for layers. Add --profile to `bench run`.")
    names, shared = short_names([cell for cell, _ in profiles])
    is_detailed = len(profiles) <= _MOST_IN_DETAIL
    limit = min(20, _ROWS_IN_DETAIL // len(profiles)) if is_detailed else _LAYERS_IN_A_STACK
    charts = [(name, time_bars(result, limit)) for name, (_, result) in zip(names, profiles, strict=True)]
    rows: list[Row[list[tuple[float, str]]]]
    if is_detailed:
        note = 'Times are in ms, the slowest first, and "+ N" counts the layers that were fused into one.'
        rows = [Row(bar.label, bar.text, _shares([bar], bars), name) for name, bars in charts for bar in bars]
    else:
        note = "Each block is a layer, the slowest first. The slowest one is named."
        rows = [Row(name, _slowest(bars[0]), _shares(bars, bars)) for name, bars in charts]
    colours = {bar.colour for _, bars in charts for bar in bars}
    precisions = {layer.precision or "" for _, result in profiles for layer in result.layers or ()}
    keys: list[Artist] = [
        Patch(color=colour_of(name), label=name)
        for name in sorted(precisions, key=precision_rank)
        if colour_of(name) in colours - {colour_of(None)}
    ]
    keys += [Patch(color=colour_of(None), label="other")] * (colour_of(None) in colours)
    title = sheet.titled("Time by layer", shared)
    figure, axes, places = row_sheet(title, [note, _NOTE, subject.footnote], rows, keys)
    for place, blocks in places:
        widths = [share for share, _ in blocks]
        spans = list(zip(accumulate(widths, initial=0.0), widths, strict=False))
        fills = [colour for _, colour in blocks]
        axes.broken_barh(spans, (place - 0.055, 0.11), facecolors=fills, edgecolor="white", linewidth=0.3)
    axes.set_xlim(0, None if is_detailed else 100)
    axes.set_xlabel("Share of the engine's time (%)")
    sheet.plain_ticks(axes.xaxis, 5)
    return figure


def _shares(bars: list[Bar], whole: list[Bar]) -> list[tuple[float, str]]:
    total = sum(bar.value for bar in whole)
    return [(100 * (bar.value / total), bar.colour) for bar in bars]


def _slowest(bar: Bar) -> str:
    return bar.label.rpartition(" · ")[0] or bar.label
