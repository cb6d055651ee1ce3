"""Decides which cells may be ranked together, and says why each other cell may not."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.analysis.picking.entrants import Entrant, Figure, Scale, cost_figures, scales_for, score_figure
from bench.core.sizes import spell_sizes
from bench.results.cells import Cell
from bench.results.schema import Telemetry
from bench.results.scoring import ScoreSet, score_sets
from bench.results.selection import named_among
from bench.results.sizes import by_size, sizes_of
from bench.results.tasks import commonest, tasks_of


@dataclass(frozen=True)
class Contest:
    """The cells of one task, with their scores on one data set."""

    task: str | None  # None if no cell may be ranked
    scores: ScoreSet | None
    entrants: list[Entrant]

    @cached_property
    def scales(self) -> dict[str, Scale]:
        return scales_for(self.scores)

    @cached_property
    def by_size(self) -> dict[str | None, list[Entrant]]:
        entrants = {entrant.cell: entrant for entrant in self.entrants}
        return {size: [entrants[cell] for cell in cells] for size, cells in by_size(list(entrants)).items()}

    @property
    def weighs_sizes(self) -> bool:
        return bool(self.scores and self.scores.weighs_sizes)


class Field:
    def __init__(
        self, cells: Sequence[Cell], devices: Iterable[str] = (), dims: Mapping[str, int] | None = None
    ) -> None:
        self.task_of = tasks_of(cells)
        self.barred = _barred(cells, named_among("--device", devices, (cell.setup.name for cell in cells)))
        if dims:
            self.barred = _at_other_sizes(cells, dims) | self.barred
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
    calm = {cell.setup for cell in cells if cell.is_sound and not _disturbance(cell)}
    found = {}
    for cell in cells:
        if devices and cell.setup.name not in devices:
            found[cell] = f"it is not on {' or '.join(devices)}"
        elif not cell.is_sound:
            found[cell] = "; ".join(fault.reason for fault in cell.evidence.faults) or "it has no timing"
        elif cell.is_replaced:
            found[cell] = (
                f"a newer version of {cell.net.name} has been run since, and --name tells nets apart"
            )
        elif cell.setup in calm and (cause := _disturbance(cell)):
            found[cell] = f"unlike the other cells of its device, it was timed {cause}, so run it again"
    return found


def _at_other_sizes(cells: Sequence[Cell], dims: Mapping[str, int]) -> dict[Cell, str]:
    known = [size for cell in cells for size in spell_sizes(dict(cell.net.dims))]
    named_among("--dim", spell_sizes(dims), known)
    sizes = sizes_of(cells)

    def is_other(size: str) -> bool:
        own = dict(part.partition("=")[::2] for part in size.split(", "))
        shared = own.keys() & dims.keys()
        return not shared or any(own[name] != str(dims[name]) for name in shared)

    asked = ", ".join(spell_sizes(dims))
    return {cell: f"its size is {size}, not {asked}" for cell, size in sizes.items() if is_other(size)}


def _disturbance(cell: Cell) -> str | None:
    sensors = cell.result.telemetry or Telemetry()
    if sensors.other_processes:
        return "while other processes used the GPU"
    # Any heavy load reaches the power cap, so that is the engine's own doing.
    reasons = [reason for reason in sensors.throttling or () if reason != "power cap"]
    return f"under throttling ({', '.join(reasons)})" if reasons else None
