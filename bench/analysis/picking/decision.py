"""Ranks a contest's entrants within limits. templates/pick.js does the same in the report."""

from collections.abc import Mapping
from dataclasses import dataclass

from bench.analysis.picking.entrants import Entrant, can_be_told_apart
from bench.analysis.picking.field import Contest

GOALS = ("score", "latency", "throughput", "energy")


@dataclass(frozen=True)
class Decision:
    by: str
    best: Entrant | None
    ties: list[Entrant]
    losers: list[tuple[Entrant, str]]  # each with its reason, the nearest first

    @property
    def nearest_miss(self) -> tuple[Entrant, str] | None:
        return self.losers[0] if self.losers and not self.best else None


def decide(contest: Contest, limits: Mapping[str, float], by: str | None = None) -> Decision:
    by = by or _usual_goal(contest, limits)
    scale = contest.scales[by]
    fitting, misses = [], []
    for entrant in contest.entrants:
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


def _usual_goal(contest: Contest, limits: Mapping[str, float]) -> str:
    """Returns "score" if there are scores to compare and the user has not already said what is enough."""
    scored = [entrant for entrant in contest.entrants if "score" in entrant.figures]
    if "score" in limits or len(scored) < 2:
        return "latency"
    return "score" if any(not _miss(contest, one, limits, "score")[1] for one in scored) else "latency"


def _miss(
    contest: Contest, entrant: Entrant, limits: Mapping[str, float], by: str
) -> tuple[tuple[int, float], list[str]]:
    """Returns how many figures the entrant lacks, how far it is past the limits, and the reasons."""
    lacking, excess, reasons = 0, 0.0, []
    for kind, scale in contest.scales.items():
        limit, figure = limits.get(kind), entrant.figures.get(kind)
        if not figure and (limit is not None or kind == by):
            lacking += 1
            reasons.append(scale.missing)
        elif figure and limit is not None and (gap := scale.shortfall(figure.value, limit)) > 0:
            excess += gap / (min(abs(limit), abs(figure.value)) or 1)
            side = "under" if scale.is_higher_better else "over"
            reasons.append(
                f"its {scale.noun} of {figure.text} is {side} the limit of {limit:.12g}{scale.unit}"
            )
    return (lacking, excess), reasons
