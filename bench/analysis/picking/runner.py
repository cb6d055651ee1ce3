"""Picks the best configuration among stored results."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bench.analysis.picking.decision import GOALS, Decision, decide
from bench.analysis.picking.field import Contest, Field
from bench.analysis.picking.limits import Limits
from bench.core.declaring import accepting, distinct, from_keywords
from bench.core.errors import BenchError, counted
from bench.core.sizes import NamedSizes, one_combination
from bench.results.cells import Cell, cells_of
from bench.results.conditions import unlike
from bench.results.evidence import DEFAULT_MAX_DROP
from bench.results.objections import SEEDED_NOTE, how_to_train
from bench.results.schema import Result
from bench.results.scoring import CAVEATS
from bench.results.store import DEFAULT_FOLDER, Sources, results_in


@dataclass(frozen=True)
class Rejection:
    cell: Cell
    reason: str

    @property
    def result(self) -> Result:
        return self.cell.result

    def to_dict(self) -> dict[str, Any]:
        return {"result": self.result.to_dict(), "reason": self.reason}


@dataclass(frozen=True)
class Pick:
    field: Field
    contest: Contest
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
        return [entrant.cell.result for entrant in self.decision.ties]

    @property
    def rejected(self) -> list[Rejection]:
        decision = self.decision
        reasons = {entrant.cell: reason for entrant, reason in decision.losers}
        ranked = {entrant.cell for entrant in self.contest.by_size.get(decision.size, self.contest.entrants)}
        for other in decision.other_sizes:
            own = {entrant.cell: reason for entrant, reason in other.losers}
            for cell in (one.cell for one in self.contest.by_size[other.size] if one.cell not in ranked):
                reasons[cell] = own.get(cell, f"its size is {other.size}, which has its own answer")
        return [Rejection(*pair) for pair in (reasons | self.field.left_out(self.contest.task)).items()]

    @property
    def answers(self) -> list[Decision]:
        """Returns the answer for each size, or the one answer if the sizes compete."""
        return [self.decision, *self.decision.other_sizes]

    @property
    def nearest_miss(self) -> Rejection | None:
        return Rejection(miss[0].cell, miss[1]) if (miss := self.decision.nearest_miss) else None

    @property
    def question(self) -> str:
        return self.question_at(self.decision.size)

    def question_at(self, size: str | None) -> str:
        """Says in one phrase what was ranked, by what, and within which limits."""
        scales = self.contest.scales
        terms = [
            f"{self.contest.task or 'any task'}{f' at {size}' if size else ''}, by {scales[self.by].noun}"
        ]
        for kind, limit in self.limits.by_figure.items():
            scale = scales[kind]
            terms.append(
                f"{scale.noun} at {'least' if scale.is_higher_better else 'most'} {limit:.12g}{scale.unit}"
            )
        if self.limits.max_drop is not None:
            terms.append(f"a loss of at most {self.limits.max_drop:.12g}%")
        return ", with ".join(filter(None, [terms[0], " and ".join(terms[1:])]))

    @property
    def notes(self) -> list[str]:
        """Returns what a reader should know before acting on the answer."""
        scores, best, found = self.contest.scores, self.decision.best, []
        if scores:
            found.append(f"The score is the {scores.title}. {CAVEATS[scores.basis]}")
        found += self._omissions()
        if best and best.cell.is_seeded:
            found.append(f"{SEEDED_NOTE} {how_to_train(best.cell.result)}")
        if self.decision.other_sizes:
            found.append(
                "No score weighs the sizes against each other, so each has its own answer. --dim chooses one."
            )
        if best:
            found += (
                f"The best one's {self.contest.scales[kind].noun} is within chance of the limit."
                for kind, limit in self.limits.by_figure.items()
                if abs(best.figures[kind].value - limit) < best.figures[kind].reach
            )
            if differing := unlike(entrant.cell.result for entrant in (best, *self.decision.ties)):
                found.append(f"The best and its ties differ in their conditions. {'; '.join(differing)}.")
            found += (f"The best one has a warning. {warning}" for warning in best.cell.result.warnings)
        sets = self.field.sets.get(self.contest.task or "", [])
        if scores and (names := {s.name if s.items else s.basis for s in sets if s.name != scores.name}):
            found.append(
                f"These results also have other scores, which --data ranks: {'; '.join(sorted(names))}."
            )
        if others := [task for task in self.field.tasks if task != self.contest.task]:
            found.append(f"These results also have other tasks, which --task ranks: {'; '.join(others)}.")
        return found

    def _omissions(self) -> Iterator[str]:
        """Counts the cells that are left out for another reason than a figure past its limit."""
        entrants, limits = self.contest.entrants, self.limits
        lossy = sum(bool(entrant.cell.evidence.losses()) for entrant in entrants)
        if lossy and limits.max_drop is None and limits.min_score is None:
            yield (
                f"This leaves out {counted(lossy, 'engine')} that lost over {DEFAULT_MAX_DROP:g}% beyond "
                "chance. --max-drop or --min-score sets another limit."
            )
        for kind in limits.by_figure:
            if lacking := sum(kind not in entrant.figures for entrant in entrants):
                noun = self.contest.scales[kind].noun
                yield f"This leaves out {counted(lacking, 'cell')} with no figure for {noun}."

    def to_dict(self) -> dict[str, Any]:
        scores, best = self.contest.scores, self.decision.best
        return {
            "by": self.by,
            "task": self.contest.task,
            "limits": vars(self.limits),
            "score": scores and {"metric": scores.metric, "basis": scores.basis, "data": scores.data},
            "best": self.best and self.best.to_dict(),
            "figures": best and {kind: figure.value for kind, figure in best.figures.items()},
            "ties": [result.to_dict() for result in self.ties],
            "sizes": {
                one.size: one.best and one.best.cell.result.to_dict() for one in self.answers if one.size
            },
            "nearest_miss": self.nearest_miss and self.nearest_miss.to_dict(),
            "rejected": [rejection.to_dict() for rejection in self.rejected],
            "notes": self.notes,
        }


@accepting(Limits)
def pick(
    results: Sources = DEFAULT_FOLDER,
    *,
    by: str | None = None,
    device: str | Iterable[str] | None = None,
    task: str | None = None,
    data: str | None = None,
    dims: NamedSizes = (),
    on_skip: Callable[[str], None] = warnings.warn,
    **keywords: Any,
) -> Pick:
    """Names the best configuration within the limits, as `bench pick` does. `best` is None if none fits."""
    limits = from_keywords(Limits, keywords)
    if by is not None and by.lower() not in GOALS:
        raise BenchError(f'--by is "{by}". Choose from {", ".join(GOALS)}.')
    cells = cells_of(results_in(results, on_skip))
    return pick_among(
        Field(cells, distinct(device or ()), one_combination(dims)), limits, by and by.lower(), task, data
    )


def pick_among(
    field: Field, limits: Limits, by: str | None = None, task: str | None = None, data: str | None = None
) -> Pick:
    contest = field.contest(task, data, needs_score=by == "score" or limits.min_score is not None)
    return Pick(field, contest, limits, decide(contest, limits, by))
