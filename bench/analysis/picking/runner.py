"""Picks the best configuration among stored results."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bench.analysis.picking.candidates import CandidateGroup, CandidatePool
from bench.analysis.picking.decision import Decision, decide
from bench.analysis.picking.limits import DROP, LIMIT_KEYWORDS, LIMIT_OPTIONS, SCORE, Limits, read_limits
from bench.core import formats
from bench.core.errors import BenchError, counted
from bench.core.keywords import accepting, distinct
from bench.core.sizes import NamedSizes, one_combination
from bench.results.cells import StoredCell, cells_of
from bench.results.conditions import unlike
from bench.results.evidence import DEFAULT_MAX_DROP, MAX_CHANGED
from bench.results.figures import OF_THE_PIPELINE, PIPELINE, goals
from bench.results.objections import SEEDED_NOTE, how_to_train
from bench.results.pipelines import pace_of
from bench.results.schema import KL, SAME_TOKEN, Result
from bench.results.scoring import CAVEATS
from bench.results.store import DEFAULT_FOLDER, Sources, results_in


@dataclass(frozen=True)
class Rejection:
    cell: StoredCell
    reason: str

    @property
    def result(self) -> Result:
        return self.cell.result

    def to_dict(self) -> dict[str, Any]:
        return {"result": self.result.to_dict(), "reason": self.reason}


@dataclass(frozen=True)
class Pick:
    field: CandidatePool
    contest: CandidateGroup
    limits: Limits
    decision: Decision

    @property
    def by(self) -> str:
        return self.decision.by

    @property
    def best(self) -> Result | None:
        return self.decision.best.cell.result if self.decision.best else None

    @property
    def ties(self) -> list[Result]:
        return [tie.cell.result for tie in self.decision.ties]

    @property
    def rejected(self) -> list[Rejection]:
        decision = self.decision
        reasons = {loser.cell: reason for loser, reason in decision.losers}
        ranked = {one.cell for one in self.contest.by_size.get(decision.size, self.contest.candidates)}
        for other in decision.other_sizes:
            own = {loser.cell: reason for loser, reason in other.losers}
            for cell in (one.cell for one in self.contest.by_size[other.size] if one.cell not in ranked):
                reasons[cell] = own.get(cell, f"its size is {other.size}, which has its own answer")
        return [Rejection(*pair) for pair in (reasons | self.field.left_out(self.contest.task)).items()]

    @property
    def answers(self) -> list[Decision]:
        """Returns the answer for each size, or the one answer if the sizes compete."""
        return [self.decision, *self.decision.other_sizes]

    @property
    def nearest_miss(self) -> Rejection | None:
        miss = self.decision.nearest_miss
        return Rejection(miss[0].cell, miss[1]) if miss else None

    @property
    def question(self) -> str:
        return self.question_at(self.decision.size)

    def question_at(self, size: str | None) -> str:
        """Says in one phrase what was ranked, by what, and within which limits."""
        terms = []
        for name, limit in self.limits.items():
            if figure := self.contest.scales.get(name):
                side = "least" if figure.is_higher_better else "most"
                terms.append(f"{figure.noun} at {side} {limit:.12g}{figure.suffix}")
            else:
                terms.append(f"a loss of at most {limit:.12g}%")
        at_size = f" at {size}" if size else ""
        whole = " as a whole pipeline" if self.decision.is_pipeline else ""
        question = (
            f"{self.contest.task or 'any task'}{at_size}{whole}, by {self.contest.scales[self.by].noun}"
        )
        return f"{question}, with {' and '.join(terms)}" if terms else question

    @property
    def notes(self) -> list[str]:
        """Returns what a reader should know before acting on the answer."""
        scores, best, found = self.contest.scores, self.decision.best, []
        if best and len(closeness := best.cell.result.closeness) == 2:
            same, kl = formats.percent(closeness[SAME_TOKEN].value), formats.divergence(closeness[KL].value)
            found.append(f"The best one chooses {same}% of its reference's next tokens, at a KL of {kl}.")
        results = [one.cell.result for one in self.contest.candidates]
        if hint := self.contest.scales[self.by].hint("--by", results):
            found.append(hint)
        if scores:
            found.append(f"The score is the {scores.title}. {CAVEATS[scores.basis]}")
        found += self._omissions()
        if not self.decision.is_pipeline and any(result.pipeline for result in results):
            found.append(
                "This ranks engines alone. --pipeline ranks the whole job, from bytes to the answer."
            )
        if best and self.decision.is_pipeline and (whole := best.cell.result.pipeline):
            found.append(pace_of(whole))
        if best and best.cell.is_seeded:
            found.append(f"{SEEDED_NOTE} {how_to_train(best.cell.result)}")
        if self.decision.other_sizes and self.contest.generates:
            found.append(
                "Speeds compare only at the same numbers of tokens, so each size has its own answer. "
                "--dim prompt_tokens=N or --dim new_tokens=N chooses one."
            )
        elif self.decision.other_sizes:
            found.append(
                "No score weighs the sizes against each other, so each has its own answer. --dim chooses one."
            )
        if best:
            found += (
                f"The best one's {self.contest.scales[name].noun} is within chance of the limit."
                for name, estimate in best.figures.items()
                if name in self.limits and abs(estimate.value - self.limits[name]) < estimate.margin
            )
            if differing := unlike(one.cell.conditions for one in (best, *self.decision.ties)):
                found.append(f"The best and its ties differ in their conditions. {'; '.join(differing)}.")
            found += (f"The best one has a warning. {warning}" for warning in best.cell.result.warnings)
        if scores:
            sets = self.field.sets[self.contest.task or ""]
            if names := sorted({s.name if s.items else s.basis for s in sets if s.name != scores.name}):
                found.append(f"These results also have other scores, which --data ranks: {'; '.join(names)}.")
        if others := [task for task in self.field.tasks if task != self.contest.task]:
            found.append(f"These results also have other tasks, which --task ranks: {'; '.join(others)}.")
        return found

    def _omissions(self) -> Iterator[str]:
        """Counts the cells that are left out for another reason than a figure past its limit."""
        candidates = [one for one in self.contest.candidates if not one.why_apart(self.decision.is_pipeline)]
        if self.decision.is_pipeline and (plain := len(self.contest.candidates) - len(candidates)):
            yield f"This leaves out {counted(plain, 'cell')} that timed an engine alone."
        lossy = sum(bool(one.cell.evidence.losses()) for one in candidates)
        if lossy and DROP not in self.limits and SCORE not in self.limits:
            tokens = (
                f", or changed over {MAX_CHANGED:g}% of the next tokens," if self.contest.generates else ""
            )
            yield (
                f"This leaves out {counted(lossy, 'engine')} that lost over {DEFAULT_MAX_DROP:g}%{tokens} "
                "beyond chance. --max-drop or --min-score sets another limit."
            )
        for name, figure in self.contest.scales.items():
            lacking = sum(name not in one.figures for one in candidates)
            if lacking and name in self.limits:
                yield f"This leaves out {counted(lacking, 'cell')} with no figure for {figure.noun}."

    def to_dict(self) -> dict[str, Any]:
        scores, best, miss = self.contest.scores, self.decision.best, self.nearest_miss
        score = {"metric": scores.metric, "basis": scores.basis, "data": scores.data} if scores else None
        return {
            "by": self.by,
            "task": self.contest.task,
            "pipeline": self.decision.is_pipeline,
            "limits": {option.keyword: self.limits.get(name) for name, option in LIMIT_OPTIONS.items()},
            "score": score,
            "best": _best_as_dict(self.decision),
            "figures": {name: own.value for name, own in best.figures.items()} if best else None,
            "ties": [result.to_dict() for result in self.ties],
            "sizes": {one.size: _best_as_dict(one) for one in self.answers if one.size},
            "nearest_miss": miss.to_dict() if miss else None,
            "rejected": [rejection.to_dict() for rejection in self.rejected],
            "notes": self.notes,
        }


def _best_as_dict(decision: Decision) -> dict[str, Any] | None:
    return decision.best.cell.result.to_dict() if decision.best else None


@accepting(LIMIT_KEYWORDS)
def pick(
    results: Sources = DEFAULT_FOLDER,
    *,
    by: str | None = None,
    device: str | Iterable[str] | None = None,
    task: str | None = None,
    data: str | None = None,
    dims: NamedSizes = (),
    pipeline: bool = False,
    on_skip: Callable[[str], None] = warnings.warn,
    **keywords: Any,
) -> Pick:
    """Names the best configuration within the limits, as `bench pick` does. `best` is None if none fits."""
    limits, known = read_limits(keywords), [SCORE, *goals()]
    if by is not None and by.lower() not in known:
        raise BenchError(f'--by is "{by}". Choose from {", ".join(known)}.')
    cells = cells_of(results_in(results, on_skip))
    pool = CandidatePool(cells, distinct(device or ()), one_combination(dims))
    goal = by.lower() if by else None
    if pipeline:
        limits, goal = _of_the_pipeline(limits), goal and OF_THE_PIPELINE.get(goal, goal)
    needed = [*limits, *([goal] if goal else []), *([PIPELINE.name] if pipeline else [])]
    group = pool.choose(task, data, needed)
    return Pick(pool, group, limits, decide(group, limits, goal, pipeline))


def _of_the_pipeline(limits: Limits) -> Limits:
    for own, whole in OF_THE_PIPELINE.items():
        if own in limits and whole in limits:
            flags = f"{LIMIT_OPTIONS[own].flag} and {LIMIT_OPTIONS[whole].flag}"
            raise BenchError(f"With --pipeline, {flags} limit the same figure. Keep one.")
    return {OF_THE_PIPELINE.get(name, name): limit for name, limit in limits.items()}
