"""Builds the report's bar charts. Their labels are HTML, so they wrap at any width and never overlap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bench.reporting.answers import Duel
from bench.reporting.axes import round_up
from bench.reporting.batches import Drawing, drawing_of
from bench.reporting.colours import OTHER, WRONG, colour_of
from bench.reporting.scaling import BATCH, lines_of
from bench.results import figures
from bench.results.batches import best_batches
from bench.results.cells import Cell, grouped
from bench.results.odd_ones import odd_conditions, odd_ones
from bench.results.schema import Result, WorkloadFacts


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    colour: str = OTHER
    result: Result | None = None  # the result that the bar's value links to
    outline: str = ""  # an SVG path in a box of 100 by 10, drawn in place of the bar
    full_label: str = ""  # shown when the label is opened
    is_odd: bool = False  # whether it was measured under other conditions than most of its chart


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[Bar]
    note: str = ""
    unlike: list[str] = field(default_factory=list)
    full_scale: float | None = None
    group: str = ""  # charts that are shown side by side, on one scale
    ticks: tuple[str, ...] = ()  # the start, middle and end of the scale
    drawing: Drawing | None = None  # lines, which are shown above the bars

    @property
    def scale(self) -> float:
        return self.full_scale or max((bar.value for bar in self.bars), default=0) or 1


def cell_bar(cell: Cell, value: float, text: str | None = None, outline: str = "") -> Bar:
    result = cell.result
    parts = [cell.marked_workload, cell.precision, *[f"batch {result.batch}"] * (result.batch != 1)]
    label = " · ".join(parts + [cell.standing] * (cell.standing != "pass"))
    return Bar(label, value, text or figures.significant(value), colour_of(result.precision), result, outline)


def processors_of(cell: Cell) -> str:
    return "CPUs" if cell.setup.is_cpu else "accelerators"


def to_scale(*charts: Chart) -> list[Chart]:
    """Returns the charts on one marked scale."""
    top = round_up(max((bar.value for chart in charts for bar in chart.bars), default=0))
    end = figures.scaled(top) if top >= 1e6 else f"{top:,g}"
    return [replace(chart, full_scale=top, ticks=("0", "", end)) for chart in charts]


def by_device(cells: Iterable[Cell], figure_of: Callable[[Result], float | None]) -> list[Chart]:
    timed = [cell for cell in cells if cell.latency and figure_of(cell.result)]
    odd = odd_conditions(timed)

    def bar(cell: Cell) -> Bar:
        return replace(cell_bar(cell, figure_of(cell.result) or 0), is_odd=cell in odd)

    return [
        Chart(device, list(map(bar, own)), unlike=odd_ones(own))
        for device, own in grouped(timed, lambda cell: cell.device).items()
    ]


def side_by_side(groups: Mapping[str, list[Chart]]) -> list[Chart]:
    return [replace(chart, group=name) for name, own in groups.items() for chart in to_scale(*own)]


def latencies(cells: Iterable[Cell]) -> list[Chart]:
    """Returns each device's latency chart.

    A wide interval goes in the bar's label, as there is no room for it beside the value.
    """

    def labelled(bar: Bar) -> Bar:
        interval = figures.wide_interval(bar.result.timing) if bar.result else ""
        return replace(bar, label=f"{bar.label} · {interval} ms") if interval else bar

    charts = by_device(cells, lambda result: result.timing.median_ms)
    return [replace(chart, bars=list(map(labelled, chart.bars))) for chart in charts]


def latencies_by_batch(cells: Iterable[Cell]) -> list[Chart]:
    ordered = sorted(cells, key=lambda cell: cell.result.batch)
    groups = grouped(ordered, lambda cell: f"Batch {cell.result.batch} on {processors_of(cell)}")
    return side_by_side({name: latencies(own) for name, own in groups.items()})


def energies(cells: Iterable[Cell]) -> list[Chart]:
    groups = grouped(cells, lambda cell: f"On {processors_of(cell)}")
    return side_by_side(
        {name: by_device(own, lambda r: r.energy_per_item_mj) for name, own in groups.items()}
    )


def speed_ups(duels: Sequence[Duel]) -> list[Chart]:
    return [
        Chart(
            f"{device}, against {precision}",
            list(map(_speed_up_bar, own)),
            unlike=list(dict.fromkeys(flag for duel in own for flag in duel.unlike)),
        )
        for (device, precision), own in grouped(
            duels, lambda d: (d.cell.device, d.base.result.precision)
        ).items()
    ]


def _speed_up_bar(duel: Duel) -> Bar:
    text = f"{figures.significant(duel.speed_up)}×{' ≠' * bool(duel.unlike)}"
    bar = cell_bar(duel.cell, duel.speed_up, text)
    return replace(bar, colour=WRONG) if duel.speed_up < 1 else bar


def batch_scaling(cells: Sequence[Cell]) -> list[Chart]:
    charts = []
    timed = [cell for cell in cells if cell.latency and cell.result.timing.throughput]
    for subject, lines in grouped(lines_of(timed, BATCH), lambda line: line.subject).items():
        shown = [cell for line in lines for _, cell in line.points]
        notes = [
            f"Under {first.max_latency_ms:g} ms, batch {best.batch} is best in {best.precision}."
            for first, best in best_batches(cell.result for cell in shown if cell.is_ranked)
            if best
        ]
        odd = odd_conditions(shown)
        bars = [replace(_batch_bar(cell), is_odd=cell in odd) for cell in shown]
        charts += to_scale(Chart(subject, bars, " ".join(notes), odd_ones(shown), drawing=drawing_of(lines)))
    return charts


def _batch_bar(cell: Cell) -> Bar:
    result, speed = cell.result, cell.result.timing.throughput or 0
    parts = [cell.precision, f"batch {result.batch}", f"{figures.latency(result.timing)} ms"]
    label = " · ".join(parts + [cell.standing] * (not cell.is_ranked))
    return Bar(label, speed, figures.significant(speed), colour_of(result.precision), result)


def sizes(results: Sequence[Result]) -> list[Chart]:
    distinct = {(w.name, w.parameters, w.macs): w for w in (result.workload for result in results)}
    workloads = sorted(distinct.values(), key=lambda workload: (workload.macs or 0, workload.name))

    def bars(figure_of: Callable[[WorkloadFacts], int | None]) -> list[Bar]:
        return [Bar(w.title, figure_of(w) or 0, figures.scaled(figure_of(w))) for w in workloads]

    return [
        *to_scale(Chart("Parameters", bars(lambda w: w.parameters))),
        *to_scale(Chart("MACs for one item", bars(lambda w: w.macs))),
    ]
