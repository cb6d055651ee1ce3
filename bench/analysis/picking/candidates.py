"""Decides which cells may be ranked together and on which estimates, and says why each other may not."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.analysis.picking.limits import SCORE
from bench.analysis.significance import BETWEEN_BUILDS, within_a_run
from bench.core import formats
from bench.core.sizes import spell_sizes
from bench.results.cells import StoredCell, grouped
from bench.results.comparable import by_size, commonest, sizes_of, tasks_of
from bench.results.figures import FIGURES, LATENCY, REALTIME, Figure, figures_in
from bench.results.schema import APPLICATION, Telemetry
from bench.results.scoring import ScoreSet, joined_across_sizes, score_sets
from bench.results.selection import named_among

# These compare an engine with its own reference, so they cannot say which size answers better.
_RELATIVE_METRICS = ("agreement", "cosine")


@dataclass(frozen=True)
class Estimate:
    """A cell's value for one figure, with the margin by which chance may move it."""

    value: float
    text: str
    margin: float
    pairing: str | None = None  # see `CellScore`
    paired_margin: float = 0.0


@dataclass(frozen=True)
class Candidate:
    cell: StoredCell
    figures: dict[str, Estimate]  # by the figure's name
    has_twin: bool = False  # whether its engine was run both alone and in a pipeline
    application: str | None = None  # the name of the `bench.Pipeline` whose run alone can repeat it

    def why_apart(self, is_pipeline: bool) -> str | None:
        """Says why it takes no part in a ranking of pipelines, or in one of engines."""
        result = self.cell.result
        if result.is_application and not is_pipeline:
            return "it is a whole pipeline and no one engine, so only --pipeline ranks it"
        if result.is_pipeline == is_pipeline:
            return None
        if self.has_twin:
            return f"its run {'with' if is_pipeline else 'without'} --pipeline stands for it"
        if not is_pipeline:
            return None
        if self.application:
            return f"it is one network of {self.application}, whose whole is ranked with --task {APPLICATION}"
        data = "" if result.accuracy.data else " --data DIR"
        return f"only its engine was timed. To time its pipeline: {result.command}{data} --pipeline"

    @property
    def name(self) -> str:
        return self.cell.full_title


@dataclass(frozen=True)
class CandidateGroup:
    """The cells of one task, with their scores on one data set."""

    task: str | None  # None if no cell may be ranked
    scores: ScoreSet | None
    candidates: list[Candidate]

    @cached_property
    def scales(self) -> dict[str, Figure]:
        return {figure.name: figure for figure in (_score_figure(self.scores), *FIGURES)}

    @cached_property
    def by_size(self) -> dict[str | None, list[Candidate]]:
        by_cell = {candidate.cell: candidate for candidate in self.candidates}
        return {size: [by_cell[cell] for cell in cells] for size, cells in by_size(list(by_cell)).items()}

    @property
    def generates(self) -> bool:
        return any(candidate.cell.result.workload.generates for candidate in self.candidates)

    @property
    def weighs_sizes(self) -> bool:
        return bool(self.scores and self.scores.metric not in _RELATIVE_METRICS and not self.generates)

    @property
    def goals_of_every_size(self) -> list[str]:
        """A transcript's speed and errors are those of the sounds, whatever size the model was timed at.

        With no --data the real-time factor is that of the timed size, so it compares only at that size.
        """
        results = [one.cell.result for one in self.candidates if REALTIME.name in one.figures]
        if not results:
            return []
        sounds = {result.at("accuracy.data.name") for result in results}
        return [SCORE, REALTIME.name] if len(sounds) == 1 and None not in sounds else [SCORE]


class CandidatePool:
    def __init__(
        self, cells: Sequence[StoredCell], devices: Iterable[str] = (), dims: Mapping[str, int] | None = None
    ) -> None:
        self.task_of = tasks_of(cells)
        self.barred = _barred(cells, named_among("--device", devices, (cell.setup.name for cell in cells)))
        if dims:
            self.barred = _at_other_sizes(cells, dims) | self.barred
        self.estimates = {cell: estimates_of(cell) for cell in cells if cell not in self.barred}
        by_engine = grouped(self.estimates, lambda cell: cell.engine).values()
        self.twinned = {
            cell for own in by_engine if len({c.result.is_pipeline for c in own}) > 1 for cell in own
        }
        self._applications = {_target_of(cell): cell.net.name for cell in cells if cell.result.is_application}
        self.tasks = commonest(self.task_of[cell] for cell in self.estimates)
        self._members = grouped(self.estimates, self.task_of.__getitem__)
        self.sets = {task: joined_across_sizes(score_sets(self._members[task])) for task in self.tasks}

    def choose(self, task: str | None, data: str | None, needed: Collection[str]) -> CandidateGroup:
        """By default this takes the commonest task that has the needed figures, and its most useful data."""
        tasks = named_among("--task", [task], self.task_of.values()) if task else self.tasks
        sets = {name: self.sets.get(name, []) for name in tasks}
        if data:
            names = (name for own in sets.values() for s in own for name in (s.name, s.basis))
            (wanted,) = named_among("--data", [data], names)
            sets = {name: [s for s in own if wanted in (s.name, s.basis)] for name, own in sets.items()}
        if data or SCORE in needed:
            tasks = [name for name in tasks if sets[name]] or tasks
        optional = {figure.name for figure in FIGURES if figure.name in needed and not figure.is_always_shown}
        optional |= {LATENCY.name} & set(needed)  # which a whole application lacks
        having = {self.task_of[cell] for cell, own in self.estimates.items() if optional <= own.keys()}
        tasks = [name for name in tasks if name in having] or tasks
        if not tasks:
            return CandidateGroup(None, None, [])
        return self.group(tasks[0], next(iter(sets[tasks[0]]), None))

    def group(self, task: str, scores: ScoreSet | None) -> CandidateGroup:
        cells = self._members.get(task, [])
        candidates = [
            Candidate(
                cell,
                _score_of(cell, scores) | self.estimates[cell],
                cell in self.twinned,
                self._applications.get(_target_of(cell)),
            )
            for cell in cells
        ]
        return CandidateGroup(task, scores, candidates)

    def left_out(self, task: str | None) -> dict[StoredCell, str]:
        others = (cell for cell in self.estimates if self.task_of[cell] != task)
        return {cell: f"its task is {self.task_of[cell]}, not {task}" for cell in others} | self.barred


def _target_of(cell: StoredCell) -> str:
    """Returns the start of the cell's command, which names what was run."""
    return cell.result.command.partition(" --")[0]


def estimates_of(cell: StoredCell) -> dict[str, Estimate]:
    """Returns an estimate of each figure that the cell has.

    The margins of two cells add up to the uncertainty that `bench compare` allows between two engines.
    """
    result, found = cell.result, {}
    builds = result.builds.spread if result.builds else BETWEEN_BUILDS
    for figure in figures_in([result]):
        if (value := figure.value(result)) is not None:
            share = within_a_run(result, figure) + (builds + figure.noise(cell.setup.is_cpu)) / 2
            found[figure.name] = Estimate(value, figure.text(result), 0 if figure.is_size else value * share)
    return found


def can_be_told_apart(first: Estimate, second: Estimate, name: str) -> bool:
    margin = math.hypot(first.margin, second.margin) if name == SCORE else first.margin + second.margin
    if first.pairing and first.pairing == second.pairing:
        margin = min(margin, math.hypot(first.paired_margin, second.paired_margin))
    return abs(first.value - second.value) > margin


def _score_figure(scores: ScoreSet | None) -> Figure:
    """The score is ranked as a figure is. It has no row in the table, since it depends on the chosen data."""
    return Figure(
        name=SCORE,
        noun=scores.noun if scores else "score",
        meaning="score",
        heading="Score",
        unit=scores.unit if scores else "",
        path="",
        is_higher_better=scores.is_higher_better if scores else True,
        missing=f"it has no {scores.title}" if scores else "it has no score, which takes a run with --data",
    )


def _score_of(cell: StoredCell, scores: ScoreSet | None) -> dict[str, Estimate]:
    if not (scores and cell in scores.scores):
        return {}
    score = scores.scores[cell]
    text = formats.score(score.value, scores.unit, name=scores.metric) + formats.unit_suffix(scores.unit)
    return {SCORE: Estimate(score.value, text, score.margin, score.pairing, score.paired_margin)}


def _barred(cells: Sequence[StoredCell], devices: Sequence[str]) -> dict[StoredCell, str]:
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
        elif cell.setup in calm and _disturbance(cell):
            cause = _disturbance(cell)
            found[cell] = f"unlike the other cells of its device, it was timed {cause}, so run it again"
    return found


def _at_other_sizes(cells: Sequence[StoredCell], dims: Mapping[str, int]) -> dict[StoredCell, str]:
    known = [size for cell in cells for size in spell_sizes(dict(cell.net.dims))]
    named_among("--dim", spell_sizes(dims), known)
    sizes = sizes_of(cells)

    def is_other(cell: StoredCell) -> bool:
        parts = spell_sizes(dict(cell.net.dims)) or sizes[cell].split(", ")
        own = dict(part.partition("=")[::2] for part in parts)
        shared = own.keys() & dims.keys()
        return not shared or any(own[name] != str(dims[name]) for name in shared)

    asked = ", ".join(spell_sizes(dims))
    return {cell: f"its size is {size}, not {asked}" for cell, size in sizes.items() if is_other(cell)}


def _disturbance(cell: StoredCell) -> str | None:
    sensors = cell.result.telemetry or Telemetry()
    if sensors.other_processes:
        return "while other processes used the GPU"
    # Any heavy load reaches the power cap, so that is the engine's own doing.
    reasons = [reason for reason in sensors.throttling or () if reason != "power cap"]
    return f"under throttling ({', '.join(reasons)})" if reasons else None
