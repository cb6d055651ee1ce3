"""Ranks a contest's entrants within limits. templates/decision.js does the same in the report."""

import re
from dataclasses import dataclass, field, replace

from bench.analysis.picking.entrants import Entrant, Figure, Scale, can_be_told_apart
from bench.analysis.picking.field import Contest
from bench.analysis.picking.limits import Limits

GOALS = ("score", "latency", "throughput", "energy")


@dataclass(frozen=True)
class Decision:
    by: str
    best: Entrant | None
    ties: list[Entrant]
    losers: list[tuple[Entrant, str]]  # each with its reason, the nearest first
    size: str | None = None  # set if each size has its own answer
    other_sizes: list["Decision"] = field(default_factory=list)

    @property
    def nearest_miss(self) -> tuple[Entrant, str] | None:
        return self.losers[0] if self.losers and not self.best else None


def decide(contest: Contest, limits: Limits, by: str | None = None) -> Decision:
    """Sizes compete only where a score weighs them. Otherwise the largest that has an answer leads."""
    by = by or _usual_goal(contest, limits)
    if contest.weighs_sizes and (by == "score" or limits.min_score is not None):
        return _ranked(contest, contest.entrants, limits, by)
    each = [replace(_ranked(contest, own, limits, by), size=size) for size, own in contest.by_size.items()]
    first = next((decision for decision in each if decision.best), each[0])
    return replace(first, other_sizes=[decision for decision in each if decision is not first])


def _ranked(contest: Contest, entrants: list[Entrant], limits: Limits, by: str) -> Decision:
    scale = contest.scales[by]
    fitting, misses = [], []
    for entrant in entrants:
        distance, reasons = _miss(contest, entrant, limits, by)
        if reasons:
            misses.append((distance, entrant, ", and ".join(reasons)))
        else:
            fitting.append(entrant)
    missed = [(entrant, reason) for _, entrant, reason in sorted(misses, key=lambda miss: miss[0])]
    if not fitting:
        return Decision(by, None, [], missed)
    best, *others = sorted(fitting, key=lambda e: (scale.shortfall(e.figures[by].value, 0), e.cell.latency))
    ties, beaten = [], []
    for other in others:
        ours, theirs = other.figures[by], best.figures[by]
        if can_be_told_apart(ours, theirs, by):
            beaten.append((other, f"its {scale.noun} is {ours.text}, against {theirs.text}"))
        else:
            ties.append(other)
    return Decision(by, best, ties, beaten + missed)


def _usual_goal(contest: Contest, limits: Limits) -> str:
    """Returns "score" if there are scores to compare and the user has not already said what is enough."""
    scored = [entrant for entrant in contest.entrants if "score" in entrant.figures]
    if limits.min_score is not None or len(scored) < 2:
        return "latency"
    return "score" if any(not _miss(contest, one, limits, "score")[1] for one in scored) else "latency"


def _miss(contest: Contest, entrant: Entrant, limits: Limits, by: str) -> tuple[tuple[int, float], list[str]]:
    """Returns how many figures the entrant lacks, how far it is past the limits, and the reasons."""
    reasons = [
        loss.reason for loss in entrant.cell.evidence.losses(limits.max_drop, limits.min_score is not None)
    ]
    lacking, excess, by_figure = 0, float(bool(reasons)), limits.by_figure
    for kind, scale in contest.scales.items():
        limit, figure = by_figure.get(kind), entrant.figures.get(kind)
        if not figure and (limit is not None or kind == by):
            lacking += 1
            reasons.append(scale.missing)
        elif figure and limit is not None and (gap := scale.shortfall(figure.value, limit)) > 0:
            excess += gap / (min(abs(limit), abs(figure.value)) or 1)
            side = "under" if scale.is_higher_better else "over"
            shown = _past(figure, limit, scale)
            reasons.append(f"its {scale.noun} of {shown} is {side} the limit of {limit:.12g}{scale.unit}")
    return (lacking, excess), reasons


def _past(figure: Figure, limit: float, scale: Scale) -> str:
    """Spells a figure with enough digits to show that it is past the limit."""
    shown = re.match(r"-?[\d,.]+", figure.text)
    if not shown or scale.shortfall(float(shown[0].replace(",", "")), limit) > 0:
        return figure.text
    closer = (float(f"{figure.value:.{digits}g}") for digits in range(4, 13))
    value = next((value for value in closer if scale.shortfall(value, limit) > 0), figure.value)
    return f"{value:.12g}{scale.unit}"
