"""Draws each configuration's runs in order, with its levels and steps."""

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from bench.analysis.history import Series, series_of
from bench.analysis.measures import LATENCY
from bench.reporting.colours import WRONG, colour_of
from bench.reporting.plotting import sheet
from bench.reporting.plotting.rows import Row, row_sheet
from bench.reporting.plotting.subject import Subject, require_drawable
from bench.results import figures

_MOST_PANELS = 15
_STEPS_NAMED = 3
_LEAST_SPAN = 0.1  # of the values, so that small noise looks small


def draw(subject: Subject) -> Figure:
    measure = subject.measure or LATENCY
    timed = [series for series in series_of(subject.cells, measure) if series.values]
    found = [series for series in timed if series.values[1:]] or timed
    require_drawable(found, f"These results have no figures for {measure.name}. Choose another --on.")
    title = f"{measure.name.capitalize()} ({measure.unit}) over time"
    omission = "Configurations with one run are left out." * (len(found) < len(timed))
    if len(found) > _MOST_PANELS:
        return _in_rows(title, omission, found)
    room = sheet.title_room(len(found))
    titles = ["\n".join(sheet.fitted(line, room) for line in _caption(series)) for series in found]
    keys = [Line2D([], [], color=sheet.INK, linewidth=0.8, label="The median between steps"), _step_key()]
    notes = [
        "Runs are evenly spaced, from the first date to the last. Each panel has its own scale.",
        omission,
    ]
    figure = sheet.new_sheet(title, notes, sheet.panels_height(titles, 1.7 if len(found) <= 2 else 1.0), keys)
    for axes, caption, series in zip(sheet.panels(figure, len(found)), titles, found, strict=True):
        axes.set_title(caption, size=sheet.SMALL)
        _draw_series(axes, series)
    return figure


def _step_key() -> Artist:
    return Line2D([], [], color=WRONG, linewidth=0.8, linestyle="--", label="A step")


def _in_rows(title: str, omission: str, found: list[Series]) -> Figure:
    rows = [Row(series.marked_title, _ending(series), series) for series in found]
    notes = ["Each line has its own scale. On the right are its last figure and its last step.", omission]
    keys = [*sheet.precision_keys(series.newest.precision for series in found), _step_key()]
    figure, axes, places = row_sheet(title, notes, rows, keys)
    for place, series in places:
        (low, high), first = _range_of(series.values), 1 - len(series.values)
        heights = [place + 0.065 - 0.13 * (value - low) / (high - low) for value in series.values]
        axes.plot(range(first, 1), heights, color=colour_of(series.newest.precision), linewidth=0.9)
        for step in series.steps:
            axes.plot(
                [first + step.index - 0.5] * 2, [place - 0.06, place + 0.06], color=WRONG, linewidth=0.8
            )
    axes.set_xlabel("Runs before the newest")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(lambda place, _: f"{abs(place):,.0f}")
    return figure


def _ending(series: Series) -> str:
    steps = [f"{step.change:+.1f}% on {step.result.created[:10]}" for step in series.steps[-1:]]
    failing = ["now failing"] * (series.newest in series.failures)
    return ", ".join([figures.significant(series.values[-1]), *steps, *failing])


def _range_of(values: list[float]) -> tuple[float, float]:
    middle = (max(values) + min(values)) / 2
    reach = 0.6 * max(max(values) - min(values), _LEAST_SPAN * middle)
    return max(0, middle - reach), middle + reach


def _caption(series: Series) -> list[str]:
    steps = [
        f"{step.change:+.1f}% on {step.result.created[:10]}: {', '.join(step.changes) or 'cause unknown'}"
        for step in series.steps
    ]
    earlier = [f"{len(steps)} steps, ending with:"] * (len(steps) > _STEPS_NAMED)
    failing = ["Its newest run did not pass."] * (series.newest.outcome != "pass")
    return [series.marked_title, *earlier, *steps[-_STEPS_NAMED:], *failing]


def _draw_series(axes: Axes, series: Series) -> None:
    values, last = series.values, len(series.values) - 1
    (marks,) = axes.plot(values, linestyle="", **sheet.look_of(series.newest.precision))
    marks.set_markersize(2.5)
    for start, end, level in series.levels:
        axes.plot([start - 0.5, end + 0.5], [level, level], color=sheet.INK, linewidth=0.8)
    for step in series.steps:
        axes.axvline(step.index - 0.5, color=WRONG, linewidth=0.8, linestyle="--")
    axes.set_ylim(*_range_of(values))
    axes.set_xlim(-0.5, last + 0.5)
    ends = list(dict.fromkeys([0, last]))
    axes.set_xticks([-0.5, last + 0.5][: len(ends)], [series.runs[index].created[:10] for index in ends])
    for label, side in zip(axes.get_xticklabels(), ("left", "right"), strict=False):
        label.set(horizontalalignment=side, fontsize=sheet.SMALL - 1)
    sheet.plain_ticks(axes.yaxis, 4)
    axes.grid(axis="y")
