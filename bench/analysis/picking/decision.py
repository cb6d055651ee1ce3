"""Ranks a group of candidates within limits. templates/decision.js does the same in the report."""

import re
from dataclasses import dataclass, field, replace

from bench.analysis.picking.candidates import Candidate, CandidateGroup, Estimate, can_be_told_apart
from bench.analysis.picking.limits import DROP, SCORE, Limits
from bench.results.figures import FIGURES, LATENCY, OF_THE_PIPELINE, PIPELINE, REALTIME, TOKENS, Figure


@dataclass(frozen=True)
class Decision:
    by: str
    best: Candidate | None
    ties: list[Candidate]
    losers: list[tuple[Candidate, str]]  # each with its reason, the nearest first
    size: str | None = None  # set if each size has its own answer
    other_sizes: list["Decision"] = field(default_factory=list)
    is_pipeline: bool = False  # whether it ranks whole pipelines, and not engines

    @property
    def nearest_miss(self) -> tuple[Candidate, str] | None:
        return self.losers[0] if self.losers and not self.best else None


def decide(group: CandidateGroup, limits: Limits, by: str | None = None, pipeline: bool = False) -> Decision:
    """Sizes compete only where a score weighs them. Otherwise the largest that has an answer leads."""
    pipeline = pipeline or _is_about_pipelines(group, {*limits, by or SCORE})
    by = by or _usual_goal(group, limits, pipeline)
    if by in group.goals_of_every_size or (group.weighs_sizes and (by == SCORE or SCORE in limits)):
        return _ranked(group, group.candidates, limits, by, pipeline)
    each = [
        replace(_ranked(group, own, limits, by, pipeline), size=size) for size, own in group.by_size.items()
    ]
    first = next((decision for decision in each if decision.best), each[0])
    return replace(first, other_sizes=[decision for decision in each if decision is not first])


def _is_about_pipelines(group: CandidateGroup, named: set[str]) -> bool:
    """The figures that the user names decide. If they do not, it is so where only pipelines were run."""
    if any(figure.is_of_pipeline and figure.name in named for figure in FIGURES):
        return True
    are_pipelines = group.candidates and all(PIPELINE.name in one.figures for one in group.candidates)
    return bool(are_pipelines) and named.isdisjoint(OF_THE_PIPELINE)


def _ranked(
    group: CandidateGroup, candidates: list[Candidate], limits: Limits, by: str, pipeline: bool
) -> Decision:
    goal = group.scales[by]
    fitting, misses = [], []
    for candidate in candidates:
        distance, reasons = _miss(group, candidate, limits, by, pipeline)
        if apart := candidate.why_apart(pipeline):
            distance, reasons = (len(group.scales), 0), [apart]
        if reasons:
            misses.append((distance, candidate, ", and ".join(reasons)))
        else:
            fitting.append(candidate)
    missed = [(candidate, reason) for _, candidate, reason in sorted(misses, key=lambda miss: miss[0])]
    if not fitting:
        return Decision(by, None, [], missed, is_pipeline=pipeline)
    speed = PIPELINE.name if pipeline else LATENCY.name
    best, *others = sorted(
        fitting, key=lambda one: (goal.shortfall(one.figures[by].value, 0), one.figures[speed].value)
    )
    ties, beaten = [], []
    for other in others:
        ours, theirs = other.figures[by], best.figures[by]
        if can_be_told_apart(ours, theirs, by):
            beaten.append((other, f"its {goal.noun} is {ours.text}, against {theirs.text}"))
        else:
            ties.append(other)
    return Decision(by, best, ties, beaten + missed, is_pipeline=pipeline)


def usual_speed(candidates: list[Candidate]) -> str:
    for figure in (TOKENS, REALTIME):
        if candidates and all(figure.name in candidate.figures for candidate in candidates):
            return figure.name
    return LATENCY.name


def _usual_goal(group: CandidateGroup, limits: Limits, pipeline: bool) -> str:
    """Returns the score if there are scores to compare and the user has not already said what is enough.

    Models that generate are ranked by their speed, since the default limit on the loss guards their quality.
    """
    rivals = [candidate for candidate in group.candidates if not candidate.why_apart(pipeline)]
    usual = usual_speed(rivals)
    speed = PIPELINE.name if pipeline else usual
    scored = [candidate for candidate in rivals if SCORE in candidate.figures]
    if SCORE in limits or len(scored) < 2 or usual == TOKENS.name:
        return speed
    return SCORE if any(not _miss(group, one, limits, SCORE, pipeline)[1] for one in scored) else speed


def _miss(
    group: CandidateGroup, candidate: Candidate, limits: Limits, by: str, pipeline: bool
) -> tuple[tuple[int, float], list[str]]:
    """Returns how many figures the candidate lacks, how far it is past the limits, and the reasons."""
    reasons = [loss.reason for loss in candidate.cell.evidence.losses(limits.get(DROP), SCORE in limits)]
    lacking, excess = 0, float(bool(reasons))
    # A pipeline is timed on the scored items themselves.
    if SCORE in (by, *limits) and not pipeline and (why := candidate.cell.why_faster_than_scored):
        lacking, reasons = 1, [*reasons, why]
    for name, figure in group.scales.items():
        limit, estimate = limits.get(name), candidate.figures.get(name)
        if not estimate and (limit is not None or name == by):
            lacking += 1
            reasons.append(figure.why_missing)
        elif estimate and limit is not None and figure.shortfall(estimate.value, limit) > 0:
            excess += abs(estimate.value - limit) / (min(abs(limit), abs(estimate.value)) or 1)
            side = "under" if figure.is_higher_better else "over"
            shown = _past(estimate, limit, figure)
            reasons.append(f"its {figure.noun} of {shown} is {side} the limit of {limit:.12g}{figure.suffix}")
    return (lacking, excess), reasons


def _past(estimate: Estimate, limit: float, figure: Figure) -> str:
    """Spells an estimate with enough digits to show that it is past the limit."""
    shown = re.match(r"-?[\d,.]+", estimate.text)
    if not shown or figure.shortfall(float(shown[0].replace(",", "")), limit) > 0:
        return estimate.text
    closer = (float(f"{estimate.value:.{digits}g}") for digits in range(4, 13))
    value = next((value for value in closer if figure.shortfall(value, limit) > 0), estimate.value)
    return f"{value:.12g}{figure.suffix}"
