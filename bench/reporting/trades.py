"""Puts what each precision gains beside what it costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.analysis.picking.entrants import can_be_told_apart, cost_figures
from bench.analysis.scores import judge_metrics
from bench.reporting.answers import Duel, precision_duels
from bench.results import figures
from bench.results.cells import Cell


@dataclass(frozen=True)
class Finding:
    value: float | None = None
    text: str = figures.MISSING
    tone: str = ""  # "gain" or "loss", if it is more than chance


@dataclass(frozen=True)
class Trade:
    duel: Duel
    findings: dict[str, Finding]  # by the column's heading


def trades(cells: Sequence[Cell], duels: Sequence[Duel]) -> list[Trade]:
    """Adds a row against fp16 for each quantised engine, since that is the engine that it would replace."""
    against_half = {
        duel.cell: duel for duel in precision_duels(cells, "fp16") if duel.cell.result.is_quantized
    }
    found: list[Trade] = []
    for duel in duels:
        second = against_half.get(duel.cell)
        found += map(_trade, [duel, second] if second and second.base is not duel.base else [duel])
    return found


def _trade(duel: Duel) -> Trade:
    ours, theirs = cost_figures(duel.cell), cost_figures(duel.base)

    def ratio(title: str, gain: float | None, kind: str | None = None) -> Finding:
        if not gain:
            return Finding()
        is_sure = can_be_told_apart(ours[kind], theirs[kind], kind) if kind else not 0.95 < gain < 1.05
        return Finding(gain, duel.phrases[title], ("gain" if gain > 1 else "loss") * is_sure)

    error = duel.cell.result.accuracy.error
    return Trade(
        duel,
        {
            "Speed": ratio("Speed", duel.speed_up, "latency"),
            "Engine": ratio("Engine", duel.gains["size"]),
            "Energy": ratio("Energy", duel.gains["energy"], "energy"),
            "Score": _score(duel),
            "Error": Finding(error, figures.error(error)),
        },
    )


def _score(duel: Duel) -> Finding:
    for name, metric in judge_metrics(duel.base, duel.cell).items():
        change, margin = figures.score_change(metric.change, metric.unit), metric.uncertainty
        tone = "loss" if metric.is_worse else "gain" * (abs(metric.change) > margin)
        text = f"{change} ±{figures.score(margin, metric.unit)} {figures.metric_title(name)}"
        return Finding(metric.change, text, tone)
    return Finding()
