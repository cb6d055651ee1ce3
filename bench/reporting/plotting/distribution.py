"""Draws a histogram of each configuration's samples, around its own median."""

from matplotlib.figure import Figure

from bench.reporting import distributions
from bench.reporting.colours import colour_of
from bench.reporting.plotting import sheet
from bench.reporting.plotting.rows import cell_rows, row_sheet
from bench.reporting.plotting.subject import Subject

_BINS = 51


def draw(subject: Subject) -> Figure:
    cells = [cell for cell in subject.passing if cell.result.timing.samples_ms]
    rows, shared = cell_rows(cells, lambda cell: f"{distributions.summary_of(cell)} ms")
    reach = distributions.reach_of(cells)
    notes = [
        "The figures are the median and the 99th percentile. The end bins include all samples beyond them.",
        subject.footnote,
    ]
    keys = sheet.precision_keys(cell.result.precision for cell in cells)
    figure, axes, places = row_sheet(sheet.titled("Latency distributions", shared), notes, rows, keys)
    height = 0.19 if len(rows) <= 20 else 0.13
    edges = [100 * reach * (2 * index / _BINS - 1) for index in range(_BINS + 1)]
    for place, cell in places:
        counts, floor = distributions.counts_of(cell, reach, _BINS), place + height / 2
        tops = [floor - height * count / max(counts) for count in counts]
        colour = colour_of(cell.result.precision)
        axes.stairs(tops, edges, baseline=floor, fill=True, color=colour, linewidth=0.4)
        axes.axhline(floor, color=colour, linewidth=0.3)
    axes.set_xlim(edges[0], edges[-1])
    axes.set_xlabel("Distance from the median (%)")
    sheet.plain_ticks(axes.xaxis, 5)
    return figure
