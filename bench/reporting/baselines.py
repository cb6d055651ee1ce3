"""Compares cells with a baseline network, precision or device.

Only cells with no objection take part, but a precision's loss is shown however large it is.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.analysis.picking.candidates import can_be_told_apart, estimates_of
from bench.analysis.significance import MetricChange, judge_metrics
from bench.core import formats
from bench.core.errors import BenchError, did_you_mean
from bench.results.cells import StoredCell, grouped, precision_rank
from bench.results.comparable import tasks_of
from bench.results.conditions import unlike
from bench.results.figures import ENERGY, LATENCY, PIPELINE, REALTIME, TOKEN_ENERGY, TOKENS, Figure
from bench.results.schema import KL, SAME_TOKEN, TOP1, Result
from bench.results.scoring import MEASURED, PUBLISHED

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
    when_generating: Figure | None = None  # takes its place for a model that generates

    def figure_for(self, result: Result) -> Figure | None:
        if result.is_application and self.figure is LATENCY:
            return PIPELINE
        return self.when_generating if self.when_generating and result.workload.generates else self.figure

    def gain(self, result: Result, over: Result) -> float | None:
        figure = self.figure_for(result)
        ours, theirs = (figure.value(own) if figure else own.at(self.path) for own in (result, over))
        if not (ours and theirs):
            return None
        return float(ours / theirs if figure and figure.is_higher_better else theirs / ours)


def ratios_with(optional: Iterable[Figure]) -> list[Ratio]:
    found = [
        Ratio("speed", "Speed", LATENCY.path, "faster", "slower", LATENCY, TOKENS),
        Ratio("size", "Engine", "engine.bytes", "smaller", "larger"),
        Ratio("parameters", "Parameters", "workload.parameters", "fewer", "more"),
        Ratio("macs", "MACs", "workload.macs", "fewer", "more"),
        Ratio("energy", "Energy", ENERGY.path, "less", "more", ENERGY, TOKEN_ENERGY),
    ]
    for own in (own for own in optional if not (own.is_detail or own in (TOKENS, TOKEN_ENERGY, REALTIME))):
        words = ("faster", "slower") if own.is_speed else ("better", "worse")
        found.append(Ratio(own.name, own.noun.capitalize(), own.path, *words, own))
    return found


@dataclass(frozen=True)
class Difference:
    value: float | None = None
    text: str = formats.MISSING
    tone: str = ""  # "gain" or "loss", if it is more than chance


def closeness_columns(result: Result) -> dict[str, Difference]:
    """Says, by heading, how near a model that generates stays to its reference."""
    values = {name: metric.value for name, metric in result.closeness.items()}
    kl, same = values.get(KL), values.get(SAME_TOKEN)
    return {
        "KL": Difference(kl, formats.divergence(kl)),
        "Same token %": Difference(same, formats.percent(same)),
    }


@dataclass(frozen=True)
class Duel:
    """A comparison of a cell with a baseline cell."""

    cell: StoredCell
    base: StoredCell
    ratios: Sequence[Ratio]

    @property
    def speed_up(self) -> float:
        return self.gains["speed"] or 0

    @cached_property
    def gains(self) -> dict[str, float | None]:
        """Each is above 1 if `cell` does better than `base`."""
        return {ratio.key: ratio.gain(self.cell.result, self.base.result) for ratio in self.ratios}

    @cached_property
    def metrics(self) -> dict[str, MetricChange]:
        return judge_metrics(self.base, self.cell)

    @cached_property
    def top1(self) -> tuple[float, str] | None:
        """The gain in points, and its basis. A measured score never meets a published one."""
        if TOP1 in self.metrics:
            return self.metrics[TOP1].change, MEASURED
        ours, theirs = self.cell.published, self.base.published
        if self.cell.net == self.base.net or not (ours and theirs) or ours.set_name != theirs.set_name:
            return None
        return ours.top1 - theirs.top1, PUBLISHED

    @cached_property
    def score(self) -> tuple[float | None, str]:
        """The change in the main metric, as a number and as text."""
        if self.top1:
            points, basis = self.top1
            return points, f"{points:+.1f} {basis} {formats.metric_title(TOP1)}"
        if not self.metrics:
            return None, formats.MISSING
        name, metric = next(iter(self.metrics.items()))
        change = formats.score_change(metric.change, metric.unit)
        return metric.change, f"{change} {formats.metric_title(name)}"

    @cached_property
    def phrases(self) -> dict[str, str]:
        """The gains and then the score, in words."""
        gains = {
            own.heading: formats.times(self.gains[own.key], own.better, own.worse) for own in self.ratios
        }
        return gains | {"Top-1": self.score[1]}

    @cached_property
    def unlike(self) -> list[str]:
        return unlike([self.cell.conditions, self.base.conditions])


@dataclass(frozen=True)
class Trade:
    """What one precision of a network gains and costs against another."""

    duel: Duel
    shows_closeness: bool = False

    @cached_property
    def findings(self) -> dict[str, Difference]:
        """The columns, by heading. Every trade of a report has the same ones."""
        of_engines = (ratio for ratio in self.duel.ratios if not ratio.path.startswith("workload."))
        error = self.duel.cell.result.accuracy.error
        return {
            **{ratio.heading: self._difference(ratio) for ratio in of_engines},
            "Score": self._score(),
            **(closeness_columns(self.duel.cell.result) if self.shows_closeness else {}),
            "Error": Difference(error, formats.error(error)),
        }

    def _difference(self, ratio: Ratio) -> Difference:
        gain, tone = self.duel.gains[ratio.key], ""
        if gain and self._is_beyond_chance(ratio, gain):
            tone = "gain" if gain > 1 else "loss"
        return Difference(gain or None, self.duel.phrases[ratio.heading], tone)

    def _is_beyond_chance(self, ratio: Ratio, gain: float) -> bool:
        if not (figure := ratio.figure_for(self.duel.cell.result)):
            return not 0.95 < gain < 1.05
        name = figure.name
        return can_be_told_apart(estimates_of(self.duel.cell)[name], estimates_of(self.duel.base)[name], name)

    def _score(self) -> Difference:
        if not self.duel.metrics:
            return Difference()
        name, metric = next(iter(self.duel.metrics.items()))
        change, margin = formats.score_change(metric.change, metric.unit), metric.uncertainty
        tone = ""
        if abs(metric.change) > margin:
            tone = "loss" if metric.is_worse else "gain"
        text = f"{change} ±{formats.score(margin, metric.unit, name=name)} {formats.metric_title(name)}"
        return Difference(metric.change, text, tone)


def _job(cell: StoredCell) -> tuple[int, bool, bool]:
    """A pipeline's scores are not a plain run's, so the two are never each other's baseline."""
    return cell.result.batch, cell.result.is_pipeline, cell.result.is_application


def workload_duels(cells: Sequence[StoredCell], name: str | None, ratios: Sequence[Ratio]) -> list[Duel]:
    task_of = tasks_of(cells)
    ranked = (cell for cell in cells if cell.is_ranked)
    groups = grouped(ranked, lambda c: (c.setup, c.result.precision, task_of[c], c.tokens, _job(c)))
    duels = []
    for group in groups.values():
        duels += _paired(group, [cell for cell in group if cell.net.name == name], ratios)
    return _one_for_each_precision(duels)


def device_duels(cells: Sequence[StoredCell], name: str | None, ratios: Sequence[Ratio]) -> list[Duel]:
    ranked = (cell for cell in cells if cell.is_ranked)
    duels = []
    for group in grouped(ranked, lambda c: (c.net, c.result.precision, _job(c))).values():
        duels += _paired(group, [cell for cell in group if cell.setup.name == name], ratios)
    return _one_for_each_precision(duels)


def precision_duels(cells: Sequence[StoredCell], name: str | None, ratios: Sequence[Ratio]) -> list[Duel]:
    sound = (cell for cell in cells if cell.is_sound)
    duels = []
    for group in grouped(sound, lambda c: (c.setup, c.net, _job(c))).values():
        base = name or min((cell.result.precision for cell in group), key=precision_rank)
        duels += _paired(group, [cell for cell in group if cell.result.precision == base], ratios)
    return duels


def trades(duels: Sequence[Duel], against_fp16: Sequence[Duel]) -> Iterator[Trade]:
    """Adds a second row for each quantised engine, since fp16 is the engine that it would replace."""
    seconds = {duel.cell: duel for duel in against_fp16 if duel.cell.result.is_quantized}
    generates = any(duel.cell.result.workload.generates for duel in duels)
    for duel in duels:
        yield Trade(duel, generates)
        second = seconds.get(duel.cell)
        if second and second.base is not duel.base:
            yield Trade(second, generates)


def slower_when_quantized(cells: Sequence[StoredCell]) -> Iterator[str]:
    """Yields a sentence for each net, batch size and device where even the best 8-bit engine loses."""
    sound = (cell for cell in cells if cell.is_sound)
    for group in grouped(sound, lambda c: (c.setup, c.net, _job(c), c.result.thread_count)).values():
        by_precision = grouped(sorted(group, key=lambda cell: cell.slowness), lambda c: c.result.precision)
        rival = next((by_precision[name][0] for name in _FLOAT_RIVALS if name in by_precision), None)
        for own, *_ in by_precision.values():
            if rival and own.result.is_quantized and _is_surely_slower(own, rival):
                ours, theirs = (formats.significant(own.speed.value(one.result)) for one in (own, rival))
                yield (
                    f"{own.workload} at batch {own.result.batch} on {own.device}: {own.result.precision} is "
                    f"slower than {rival.result.precision} ({ours} against {theirs} {own.speed.unit})."
                )


def _is_surely_slower(cell: StoredCell, rival: StoredCell) -> bool:
    speed = cell.speed
    ours, theirs = (speed.interval(one.result) or [speed.value(one.result) or 0] for one in (cell, rival))
    are_apart = all(speed.shortfall(own, other) > 0 for own in ours for other in theirs)
    return are_apart and speed.gain(rival.result, cell.result) > _LEAST_SLOWDOWN


def _one_for_each_precision(duels: list[Duel]) -> list[Duel]:
    """Keeps one duel for each device, network and precision.

    It prefers the smallest batch, then a base of the same build variant, and then the fastest cell.
    """
    alike = grouped(duels, lambda d: (d.cell.setup, d.cell.net, precision_rank(d.cell.result.precision)))
    return [
        min(
            alike[key], key=lambda d: (d.cell.result.batch, d.cell.variant != d.base.variant, d.cell.slowness)
        )
        for key in sorted(alike)
    ]


def _paired(group: list[StoredCell], bases: list[StoredCell], ratios: Sequence[Ratio]) -> list[Duel]:
    """Pairs each other cell of the group with a base of the same size and build, or else the fastest."""

    def nearest(cell: StoredCell) -> StoredCell:
        return min(bases, key=lambda b: (b.net.dims != cell.net.dims, b.variant != cell.variant, b.slowness))

    return [Duel(cell, nearest(cell), ratios) for cell in group if bases and cell not in bases]
