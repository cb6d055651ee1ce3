"""Compares cells with a baseline network, precision or device.

Only cells with no objection take part, but a precision's loss is shown however large it is.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.analysis.picking.candidates import can_be_told_apart, estimates_of
from bench.analysis.significance import MetricChange, judge_metrics
from bench.core.errors import BenchError, did_you_mean
from bench.results import figures
from bench.results.cells import StoredCell, grouped, precision_rank
from bench.results.comparable import tasks_of
from bench.results.conditions import unlike
from bench.results.figure_table import ENERGY, LATENCY, Figure

_USUAL_BASELINE = "alexnet"
_FLOAT_RIVALS = ("fp16", "bf16", "fp32")  # a quantised engine would replace the first of these that was run
_LEAST_SLOWDOWN = 1.02


@dataclass(frozen=True)
class Baseline:
    workload: str | None = None
    precision: str | None = None  # None means the widest precision that was run
    device: str | None = None


def choose_baseline(cells: Sequence[StoredCell], words: Iterable[str]) -> Baseline:
    known = {
        "workload": [cell.net.name for cell in cells],
        "precision": [cell.result.precision for cell in cells],
        "device": [cell.setup.name for cell in cells],
    }
    chosen: dict[str, str] = {}
    for word in words:
        found = [(kind, name) for kind in known for name in known[kind] if name.lower() == word.lower()]
        if not found:
            raise BenchError(
                f'--baseline is "{word}", which is no workload, precision or device of these results.'
                + (did_you_mean(word, (name for names in known.values() for name in names)) or " Name one.")
            )
        kind, name = min(found, key=lambda pair: pair[1] != word)
        if chosen.setdefault(kind, name) != name:
            raise BenchError(
                f'--baseline has two names of one kind, "{chosen[kind]}" and "{name}". Keep one.'
            )
    runs = Counter(cell.net.name for cell in reversed(cells) if cell.is_ranked)
    usual = _USUAL_BASELINE if _USUAL_BASELINE in runs else max(runs, key=runs.__getitem__, default=None)
    return Baseline(chosen.get("workload", usual), chosen.get("precision"), chosen.get("device"))


@dataclass(frozen=True)
class Ratio:
    """A column that says how many times better than its baseline a cell is."""

    key: str  # in JSON
    heading: str
    path: str
    better: str
    worse: str
    figure: Figure | None = None  # which tells a change from chance


def ratios_with(optional: Iterable[Figure]) -> list[Ratio]:
    found = [
        Ratio("speed", "Speed", LATENCY.path, "faster", "slower", LATENCY),
        Ratio("size", "Engine", "engine.bytes", "smaller", "larger"),
        Ratio("parameters", "Parameters", "workload.parameters", "fewer", "more"),
        Ratio("macs", "MACs", "workload.macs", "fewer", "more"),
        Ratio("energy", "Energy", ENERGY.path, "less", "more", ENERGY),
    ]
    for own in optional:
        words = ("faster", "slower") if own.is_speed else ("better", "worse")
        found.append(Ratio(own.name, own.noun.capitalize(), own.path, *words, own))
    return found


@dataclass(frozen=True)
class Difference:
    value: float | None = None
    text: str = figures.MISSING
    tone: str = ""  # "gain" or "loss", if it is more than chance


@dataclass(frozen=True)
class BaselinePair:
    cell: StoredCell
    base: StoredCell

    def gain(self, ratio: Ratio) -> float | None:
        """Returns a number that is above 1 if `cell` does better than `base`."""
        ours: float | None = self.cell.result.at(ratio.path)
        theirs: float | None = self.base.result.at(ratio.path)
        if not (ours and theirs):
            return None
        return ours / theirs if ratio.figure and ratio.figure.is_higher_better else theirs / ours

    @cached_property
    def metrics(self) -> dict[str, MetricChange]:
        return judge_metrics(self.base, self.cell)

    @property
    def published_change(self) -> tuple[str, float] | None:
        """The name of the main published metric, and the gain in it."""
        ours, theirs = self.cell.published, self.base.published
        if self.cell.net == self.base.net or not (ours and theirs) or ours.set_name != theirs.set_name:
            return None
        name, value = ours.main
        return name, value - theirs.main[1]

    @cached_property
    def unlike(self) -> list[str]:
        return unlike([self.cell.conditions, self.base.conditions])

    def overview(self, ratios: Iterable[Ratio]) -> dict[str, Difference]:
        """Returns the columns for two networks or devices. A measured score never meets a published one."""
        score = self._measured_score(has_margin=False)
        if not self.metrics and self.published_change:
            name, change = self.published_change
            score = Difference(change, f"{change:+.1f} published {figures.metric_title(name)}")
        return {ratio.heading: self._difference(ratio, has_tone=False) for ratio in ratios} | {"Score": score}

    def tradeoff(self, ratios: Iterable[Ratio]) -> dict[str, Difference]:
        """Returns the columns for two precisions of one network."""
        of_engines = (ratio for ratio in ratios if not ratio.path.startswith("workload."))
        error = self.cell.result.accuracy.error
        return {
            **{ratio.heading: self._difference(ratio, has_tone=True) for ratio in of_engines},
            "Score": self._measured_score(has_margin=True),
            "Error": Difference(error, figures.error(error)),
        }

    def _difference(self, ratio: Ratio, has_tone: bool) -> Difference:
        gain, tone = self.gain(ratio), ""
        if gain and has_tone and self._is_beyond_chance(ratio, gain):
            tone = "gain" if gain > 1 else "loss"
        return Difference(gain or None, figures.times(gain, ratio.better, ratio.worse), tone)

    def _is_beyond_chance(self, ratio: Ratio, gain: float) -> bool:
        if not ratio.figure:
            return not 0.95 < gain < 1.05
        name = ratio.figure.name
        return can_be_told_apart(estimates_of(self.cell)[name], estimates_of(self.base)[name], name)

    def _measured_score(self, has_margin: bool) -> Difference:
        if not self.metrics:
            return Difference()
        name, metric = next(iter(self.metrics.items()))
        text, tone = figures.score_change(metric.change, metric.unit), ""
        if has_margin:
            text += f" ±{figures.score(metric.uncertainty, metric.unit)}"
            if abs(metric.change) > metric.uncertainty:
                tone = "loss" if metric.is_worse else "gain"
        return Difference(metric.change, f"{text} {figures.metric_title(name)}", tone)


def against_workload(cells: Sequence[StoredCell], name: str | None) -> list[BaselinePair]:
    task_of = tasks_of(cells)
    return _one_for_each_precision(
        cells,
        shared=lambda c: (c.setup, c.result.precision, c.result.batch, task_of[c]),
        is_base=lambda c: c.net.name == name,
    )


def against_device(cells: Sequence[StoredCell], name: str | None) -> list[BaselinePair]:
    return _one_for_each_precision(
        cells,
        shared=lambda c: (c.net, c.result.precision, c.result.batch),
        is_base=lambda c: c.setup.name == name,
    )


def against_precision(cells: Sequence[StoredCell], precision: str | None) -> list[BaselinePair]:
    sound = (cell for cell in cells if cell.is_sound)
    pairs = []
    for group in grouped(sound, lambda c: (c.setup, c.net, c.result.batch)).values():
        base = precision or min((cell.result.precision for cell in group), key=precision_rank)
        pairs += _paired(group, [cell for cell in group if cell.result.precision == base])
    return pairs


def also_against_fp16(cells: Sequence[StoredCell], pairs: Sequence[BaselinePair]) -> Iterator[BaselinePair]:
    """Adds a pair for each quantised engine, since fp16 is the engine that it would replace."""
    against_half = {pair.cell: pair for pair in against_precision(cells, "fp16")}
    for pair in pairs:
        yield pair
        second = against_half.get(pair.cell)
        if second and second.base is not pair.base and pair.cell.result.is_quantized:
            yield second


def slower_when_quantized(cells: Sequence[StoredCell]) -> Iterator[str]:
    """Yields a sentence for each net, batch size and device where even the best 8-bit engine loses."""
    sound = (cell for cell in cells if cell.is_sound)
    for group in grouped(sound, lambda c: (c.setup, c.net, c.result.batch, c.result.thread_count)).values():
        by_precision = grouped(sorted(group, key=lambda cell: cell.latency), lambda c: c.result.precision)
        rival = next((by_precision[name][0] for name in _FLOAT_RIVALS if name in by_precision), None)
        for own, *_ in by_precision.values():
            if rival and own.result.is_quantized and _is_surely_slower(own, rival):
                yield (
                    f"{own.workload} at batch {own.result.batch} on {own.device}: {own.result.precision} is "
                    f"slower than {rival.result.precision} ({figures.significant(own.latency)} against "
                    f"{figures.significant(rival.latency)} ms)."
                )


def _is_surely_slower(cell: StoredCell, rival: StoredCell) -> bool:
    lowest, highest = (LATENCY.interval(one.result) or [one.latency] for one in (cell, rival))
    return cell.latency > _LEAST_SLOWDOWN * rival.latency and min(lowest) > max(highest)


def _one_for_each_precision(
    cells: Sequence[StoredCell],
    shared: Callable[[StoredCell], Hashable],
    is_base: Callable[[StoredCell], bool],
) -> list[BaselinePair]:
    """Pairs cells with bases that have the same `shared`, once for each device, network and precision.

    It prefers the smallest batch, then a base of the same build variant, and then the fastest cell.
    """
    groups = grouped((cell for cell in cells if cell.is_ranked), shared).values()
    pairs = (pair for group in groups for pair in _paired(group, list(filter(is_base, group))))
    alike = grouped(pairs, lambda p: (p.cell.setup, p.cell.net, precision_rank(p.cell.result.precision)))
    return [
        min(alike[key], key=lambda p: (p.cell.result.batch, p.cell.variant != p.base.variant, p.cell.latency))
        for key in sorted(alike)
    ]


def _paired(group: list[StoredCell], bases: list[StoredCell]) -> list[BaselinePair]:
    """Pairs each other cell of the group with a base of the same size and build, or else the fastest."""

    def nearest(cell: StoredCell) -> StoredCell:
        return min(bases, key=lambda b: (b.net.dims != cell.net.dims, b.variant != cell.variant, b.latency))

    return [BaselinePair(cell, nearest(cell)) for cell in group if bases and cell not in bases]
