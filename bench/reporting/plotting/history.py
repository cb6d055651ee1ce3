"""Draws each configuration's runs in order, with its levels and steps."""

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.analysis.history import Series, series_of
from bench.analysis.measures import LATENCY
from bench.reporting.colours import WRONG
from bench.reporting.plotting import sheet
from bench.reporting.plotting.subject import Subject, require_drawable

_STEPS_NAMED = 3
_LEAST_SPAN = 0.1  # of the values, so that small noise looks small


def draw(subject: Subject) -> Figure:
    measure = subject.measure or LATENCY
    timed = [series for series in series_of(subject.cells, measure) if series.values]
    found = [series for series in timed if series.values[1:]] or timed
    require_drawable(found, f"These results have no figures for {measure.name}. Choose another --on.")
    room = sheet.title_room(len(found))
    titles = ["\n".join(sheet.fitted(line, room) for line in _caption(series)) for series in found]
    keys: list[Artist] = [
        Line2D([], [], color=sheet.INK, linewidth=0.8, label="The median between steps"),
        Line2D([], [], color=WRONG, linewidth=0.8, linestyle="--", label="A step"),
    ]
    notes = [
        "Runs are evenly spaced, from the first date to the last. Each panel has its own scale.",
        "Configurations with one run are left out." * (len(found) < len(timed)),
    ]
    height = sheet.panels_height(titles, 1.7 if len(found) <= 2 else 1.0)
    figure = sheet.new_sheet(f"{measure.name.capitalize()} ({measure.unit}) over time", notes, height, keys)
    for axes, title, series in zip(sheet.panels(figure, len(found)), titles, found, strict=True):
        axes.set_title(title, size=sheet.SMALL)
        _draw_series(axes, series)
    return figure


def _caption(series: Series) -> list[str]:
    steps = [
        f"{step.change:+.1f}% on {step.result.created[:10]}: {', '.join(step.changes) or 'cause unknown'}"
        for step in series.steps
    ]
    earlier = [f"{len(steps)} steps, ending with:"] * (len(steps) > _STEPS_NAMED)
    failing = ["Its newest run did not pass."] * (series.newest.outcome != "pass")
    return [series.title, *earlier, *steps[-_STEPS_NAMED:], *failing]


def _draw_series(axes: Axes, series: Series) -> None:
    values, last = series.values, len(series.values) - 1
    axes.plot(values, linestyle="", **sheet.look_of(series.newest.precision) | {"markersize": 2.5})
    for start, end, level in series.levels:
        axes.plot([start - 0.5, end + 0.5], [level, level], color=sheet.INK, linewidth=0.8)
    for step in series.steps:
        axes.axvline(step.index - 0.5, color=WRONG, linewidth=0.8, linestyle="--")
    middle, span = (max(values) + min(values)) / 2, max(values) - min(values)
    reach = 0.6 * max(span, _LEAST_SPAN * middle)
    axes.set_ylim(max(0, middle - reach), middle + reach)
    axes.set_xlim(-0.5, last + 0.5)
    ends = list(dict.fromkeys([0, last]))
    axes.set_xticks([-0.5, last + 0.5][: len(ends)], [series.runs[index].created[:10] for index in ends])
    for label, side in zip(axes.get_xticklabels(), ("left", "right"), strict=False):
        label.set(horizontalalignment=side, fontsize=sheet.SMALL - 1)
    sheet.plain_ticks(axes.yaxis, 4)
    axes.grid(axis="y")
