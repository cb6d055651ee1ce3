"""Draws the latency of each network on each device and at each precision, with its interval."""

from matplotlib.figure import Figure

from bench.reporting.colours import colour_of
from bench.reporting.plotting import sheet
from bench.reporting.plotting.rows import cell_rows, row_sheet
from bench.reporting.plotting.subject import Subject
from bench.results import figures

_WIDEST_LINEAR_RANGE = 25


def draw(subject: Subject) -> Figure:
    rows, shared = cell_rows(subject.passing, lambda cell: f"{figures.latency(cell.result.timing)} ms")
    medians = [row.subject.latency for row in rows]
    is_linear = max(medians) <= _WIDEST_LINEAR_RANGE * min(medians)
    notes = ["Lines are 95% intervals of the median. A narrow one is hidden by its mark.", subject.footnote]
    keys = sheet.precision_keys(row.subject.result.precision for row in rows)
    figure, axes, places = row_sheet(sheet.titled("Latency", shared), notes, rows, keys)
    for place, cell in places:
        precision = cell.result.precision
        if is_linear:
            axes.barh(place, cell.latency, 0.1, color=colour_of(precision), alpha=0.45)
        else:
            axes.axhline(place, color=sheet.RULE, linewidth=0.4, zorder=0)
        errors = sheet.errors_of(cell.latency, cell.result.timing.interval_ms)
        axes.errorbar(
            cell.latency, place, xerr=errors, ecolor=sheet.INK, **sheet.ERROR_BARS, **sheet.look_of(precision)
        )
    axes.set_xscale("linear" if is_linear else "log")
    axes.set_xlabel("Median for one batch (ms" + (")" if is_linear else ", log scale)"))
    sheet.plain_ticks(axes.xaxis, 5)
    return figure
