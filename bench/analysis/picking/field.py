"""Decides which cells may be ranked together, and says why each other cell may not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.analysis.picking.entrants import Entrant, Figure, Scale, cost_figures, scales_for, score_figure
from bench.results.cells import Cell
from bench.results.schema import Telemetry
from bench.results.scoring import ScoreSet, score_sets
from bench.results.selection import named_among
from bench.results.tasks import commonest, tasks_of

_UNSOUND = {
    "fail": "it failed its check",
    "vacuous": "its check proves nothing",
    "unchecked": "it was not checked",
    "failed": "it failed to run",
    "unsupported": "the device does not support it",
    "pass": "it has no timing",
}


@dataclass(frozen=True)
class Contest:
    """The cells of one task, with their scores on one data set."""

    task: str | None  # None if no cell may be ranked
    scores: ScoreSet | None
    entrants: list[Entrant]

    @cached_property
    def scales(self) -> dict[str, Scale]:
        return scales_for(self.scores)


class Field:
    def __init__(self, cells: Sequence[Cell], devices: Iterable[str] = ()) -> None:
        self.task_of = tasks_of(cells)
        self.barred = _barred(cells, named_among("--device", devices, (cell.setup.name for cell in cells)))
        self.costs: dict[Cell, dict[str, Figure]] = {
            cell: cost_figures(cell) for cell in cells if cell not in self.barred
        }
        self.tasks = commonest(self.task_of[cell] for cell in self.costs)
        self.sets = {task: score_sets(self.members(task)) for task in self.tasks}

    def members(self, task: str | None) -> list[Cell]:
        return [cell for cell in self.costs if self.task_of[cell] == task]

    def contest(self, task: str | None = None, data: str | None = None, needs_score: bool = False) -> Contest:
        """By default this takes the commonest task, and its most useful data set."""
        tasks = named_among("--task", filter(None, [task]), self.task_of.values()) or self.tasks
        sets = {name: self.sets.get(name, []) for name in tasks}
        if data:
            names = (name for own in sets.values() for s in own for name in (s.name, s.basis))
            (wanted,) = named_among("--data", [data], names)
            sets = {name: [s for s in own if wanted in (s.name, s.basis)] for name, own in sets.items()}
        scored = [name for name in tasks if sets[name]] if data or needs_score else []
        if not (chosen := next(iter(scored or tasks), None)):
            return Contest(None, None, [])
        return self.on(chosen, next(iter(sets[chosen]), None))

    def on(self, task: str, scores: ScoreSet | None) -> Contest:
        def entrant(cell: Cell) -> Entrant:
            own = scores and scores.scores.get(cell)
            return Entrant(
                cell, ({"score": score_figure(own, scores)} if scores and own else {}) | self.costs[cell]
            )

        return Contest(task, scores, list(map(entrant, self.members(task))))

    def left_out(self, task: str | None) -> dict[Cell, str]:
        others = (cell for cell in self.costs if self.task_of[cell] != task)
        return {cell: f"its task is {self.task_of[cell]}, not {task}" for cell in others} | self.barred


def _barred(cells: Sequence[Cell], devices: Sequence[str]) -> dict[Cell, str]:
    calm = {cell.setup for cell in cells if cell.is_ranked and not _disturbance(cell)}
    found = {}
    for cell in cells:
        if devices and cell.setup.name not in devices:
            found[cell] = f"it is not on {' or '.join(devices)}"
        elif not cell.is_ranked:
            found[cell] = _UNSOUND[cell.result.outcome]
        elif cell.setup in calm and (cause := _disturbance(cell)):
            found[cell] = f"unlike the other cells of its device, it was timed {cause}, so run it again"
    return found


def _disturbance(cell: Cell) -> str | None:
    sensors = cell.result.telemetry or Telemetry()
    if sensors.other_processes:
        return "while other processes used the GPU"
    # Any heavy load reaches the power cap, so that is the engine's own doing.
    reasons = [reason for reason in sensors.throttling or () if reason != "power cap"]
    return f"under throttling ({', '.join(reasons)})" if reasons else None
