"""Climbs from the default cell by the changes that its backend declares, until nothing gains."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

from bench.calibration.planning import Calibration, plan_calibration
from bench.core.options import FULL_WIDTH, GELU, NO_REWRITES, PIXELS, QUANTIZED, TOP_K, BuildOptions
from bench.devices.connection import Description
from bench.results.evidence import DEFAULT_MAX_DROP
from bench.results.figures import Figure
from bench.results.schema import Result
from bench.running.planned_cell import Cell
from bench.study.model import Study
from bench.tuning.goals import Aim, Judge

_LIKELIEST_FIRST = ("fp16", "int8", "fp8", "bf16", "tf32", "fp32")
_USUALLY_FASTEST = ("fp16", "int8")
_NARROWEST_FIRST = (
    "int4",
    "int8",
    "fp8",
    "fp16",
    "bf16",
    "tf32",
    "fp32",
)  # a step's time is in reading weights
# By whether the device is an accelerator, whose builds are slow and whose best batch size is large.
_BATCH_JUMP = {True: 8, False: 4}
_LEAST_BATCH, _MAX_BATCH = 8, 2048
_FIRST_BATCH_MS = 512  # the longest that the first large batch would take if batching gained nothing
_MAX_INPUT_VALUES = 2**29  # 2 GiB in fp32, which the host and the device each hold
_SELDOM_GAINING_REWRITES = ("branches",)
_ERROR_BUDGETS = (0.1, 0.03)
# The least gain that is worth a change, by whether the device is an accelerator. A CPU's timings vary more.
LEAST_GAIN = {True: 1.01, False: 1.03}
_HOPELESS = 0.9  # a trial that is this far behind the best after its first process is not timed further

T = TypeVar("T")
Measure = Callable[[Cell, Callable[[Result], bool]], Result]
Asking = Generator[Cell, Result, T]  # yields each cell to measure, and is sent its result


@dataclass(frozen=True)
class Step:
    cells: Callable[[Cell], Iterator[Cell]]
    stops_at_a_loss: bool = False  # whether each cell goes further in one direction than the last
    stops_at_a_gain: bool = False  # whether each cell is only a fallback for the last
    simplifies: bool = False  # whether it takes a change back, and so need only not lose


@dataclass(frozen=True)
class Space:
    """Whatever the user's study sets is left as it is, or chosen among the values that it lists."""

    default: Cell
    study: Study
    found: Description
    goal: Figure
    calibration: Calibration | None  # None if 8 bits may not be tried

    def opening(self, default: Result) -> list[Step]:
        """The few large steps that usually come near the best. A build may take minutes, so they go first."""
        return [
            Step(partial(self._leap, default.timing.median_ms), stops_at_a_gain=True),
            Step(lambda cell: self._precisions(cell, 1) if cell is self.default else iter(())),
            Step(lambda cell: map(self._likely, self._narrow_precisions(cell))),
            Step(self._batches, stops_at_a_loss=not self.study.batches),
        ]

    @property
    def steps(self) -> list[Step]:
        """The kinds of single change, with those first that usually gain most for their time."""
        tunings, rewrites = self.found.tunings, self._possible_rewrites
        batches = [Step(self._batches, stops_at_a_loss=not self.study.batches)]
        if self.found.is_accelerator and not self.study.batches:
            batches = [Step(partial(self._nearby_batches, ratio), stops_at_a_loss=True) for ratio in (2, 0.5)]
        return [
            Step(lambda cell: iter([self._likely(cell)])),
            Step(partial(self._in_engine, PIXELS)),
            Step(partial(self._in_engine, TOP_K)),
            *batches,
            # The last goes first, since a pass may build on those before it.
            *(Step(partial(self._without_rewrite, name), simplifies=True) for name in reversed(rewrites)),
            *(Step(partial(self._toggled_rewrite, name)) for name in rewrites),
            *(Step(partial(self._further_settings, pairs=pairs)) for pairs in tunings),
            Step(self._precisions),
            Step(self._threads, stops_at_a_loss=not self.study.threads),
            *(Step(partial(self._settings, pairs=pairs)) for pairs in tunings),
            *(Step(partial(self._without_settings, pairs), simplifies=True) for pairs in tunings),
            Step(self._efforts),
        ]

    def mended(self, cell: Cell, aim: Aim) -> Iterator[Cell]:
        """Yields a quantised cell with more and more layers left out, for when it is too inaccurate."""
        asked = self.study.quantization
        if not cell.calibration or asked.has_budget or not cell.calibration.has_items:
            return
        budgets = [replace(asked, max_error=error) for error in _ERROR_BUDGETS]
        if cell.task and cell.calibration.is_from_data and aim.min_score is None:
            max_drop = DEFAULT_MAX_DROP if aim.max_drop is None else aim.max_drop
            budgets.insert(0, replace(asked, max_drop=max_drop))
        for budget in budgets:
            yield replace(cell, calibration=plan_calibration(cell.workload, budget, cell.task))

    def _leap(self, default_ms: float | None, cell: Cell) -> Iterator[Cell]:
        """Makes all the likely changes at once: of the precision, the settings and the batch size."""
        cell = self._likely(next(self._narrow_precisions(cell), cell))
        if not (self.found.is_accelerator and self.goal.gains_from_batches) or self.goal.is_of_pipeline:
            yield cell
        elif self.study.batches:
            yield cell.at_batch(max(self.study.batches))
        else:
            affordable = cell.batch * _FIRST_BATCH_MS / (default_ms or math.inf)
            most = round(math.log2(min(max(affordable, _LEAST_BATCH), _MAX_BATCH)))
            larger = [2**power for power in range(most, 0, -1) if 2**power > cell.batch]
            # The second is for when the first does not fit in the device's memory.
            batches = list(islice(filter(partial(self._takes, cell), larger), 2))
            yield from map(cell.at_batch, batches) if batches else [cell]

    def _likely(self, cell: Cell) -> Cell:
        for pairs in self.found.likely_tunings:
            changed = next(self._further_settings(cell, pairs), cell)
            cell = cell if changed.why_unsupported(self.found) else changed
        if not self.found.is_accelerator:  # the rewrites are made for GPUs
            return cell
        defaults = self._default_rewrites(cell)
        added = self._offered_rewrites(cell).difference(defaults, _SELDOM_GAINING_REWRITES)
        return self._with_rewrites(cell, self._applied_rewrites(cell) | added) if added else cell

    def _narrow_precisions(self, cell: Cell) -> Iterator[Cell]:
        return (other for other in self._precisions(cell) if other.precision in _USUALLY_FASTEST)

    def _precisions(self, cell: Cell, most: int | None = None) -> Iterator[Cell]:
        if cell.summary.stored_precision:
            return
        asked = self.study.precisions or _LIKELIEST_FIRST
        usable = [p for p in asked if p in self.found.precisions and (self.calibration or p not in QUANTIZED)]
        for precision in [p for p in usable if p != cell.precision][:most]:
            # Settings that were found for one precision may not suit another.
            options = replace(
                self.study.build.at(precision), threads=cell.options.threads, in_engine=cell.options.in_engine
            )
            calibration = self.calibration if precision in QUANTIZED else None
            yield replace(cell, options=options, calibration=calibration)

    def _batches(self, cell: Cell) -> Iterator[Cell]:
        if self.study.batches:
            yield from map(cell.at_batch, self.study.batches)
            return
        jump = _BATCH_JUMP[self.found.is_accelerator]
        batch = cell.batch
        while batch < _MAX_BATCH:
            batch = min(max(_LEAST_BATCH, batch * jump), _MAX_BATCH)
            if not self._takes(cell, batch):
                return
            yield cell.at_batch(batch)

    def _nearby_batches(self, ratio: float, cell: Cell) -> Iterator[Cell]:
        batch = cell.batch
        while self._takes(cell, batch := int(batch * ratio)):
            yield cell.at_batch(batch)

    def _takes(self, cell: Cell, batch: int) -> bool:
        if not (self.goal.gains_from_batches and 1 <= batch <= _MAX_BATCH):
            return False
        values = sum(math.prod(spec.shape) for spec in cell.summary.inputs.values()) * batch / cell.batch
        return values <= _MAX_INPUT_VALUES and cell.workload.nearest_batch(batch) == batch

    def _in_engine(self, step: str, cell: Cell) -> Iterator[Cell]:
        """The engine alone only gains work from this, so it is tried only for a pipeline's figure."""
        if self.goal.is_of_pipeline and not (self.study.build.in_engine or step in cell.options.in_engine):
            yield _with(cell, in_engine=(*cell.options.in_engine, step))

    def _toggled_rewrite(self, name: str, cell: Cell) -> Iterator[Cell]:
        """Adds a rewrite, or takes away one that the backend has by default."""
        applied = self._applied_rewrites(cell)
        if name in self._offered_rewrites(cell) and (
            name not in applied or name in self._default_rewrites(cell)
        ):
            yield self._with_rewrites(cell, applied ^ {name})

    def _without_rewrite(self, name: str, cell: Cell) -> Iterator[Cell]:
        applied = self._applied_rewrites(cell)
        if name in applied - self._default_rewrites(cell):
            yield self._with_rewrites(cell, applied - {name})

    def _offered_rewrites(self, cell: Cell) -> set[str]:
        """An approximation would fail the check of a precision that is finer than it."""
        return set(self._possible_rewrites) - ({GELU} if cell.precision in FULL_WIDTH else set())

    def _default_rewrites(self, cell: Cell) -> set[str]:
        defaults = BuildOptions(cell.precision).rewrites_beside(self.found.rewrites)
        return set(defaults).intersection(self._possible_rewrites)

    def _applied_rewrites(self, cell: Cell) -> set[str]:
        return set(cell.options.rewrites_beside(self.found.rewrites)).intersection(self._possible_rewrites)

    def _with_rewrites(self, cell: Cell, names: set[str]) -> Cell:
        """Spells each set of rewrites in one way, so that no engine is built twice."""
        defaults = self._default_rewrites(cell)
        return _with(cell, rewrites=tuple(names - defaults if defaults <= names else {NO_REWRITES, *names}))

    @cached_property
    def _possible_rewrites(self) -> list[str]:
        return [] if self.study.build.rewrites else self.default.possible_rewrites(self.found)

    def _settings(self, cell: Cell, pairs: str) -> Iterator[Cell]:
        added = _chosen(pairs)
        if cell.workload.frontend.ignores(added):  # the same engine would only be built again
            return
        if added.keys().isdisjoint([*self.study.build.chosen, *self.found.refusals]):
            yield replace(cell, options=cell.options.with_settings(cell.options.chosen | added))

    def _further_settings(self, cell: Cell, pairs: str) -> Iterator[Cell]:
        """As `_settings`, but it overrides none that the search has already chosen."""
        if _chosen(pairs).keys().isdisjoint(cell.options.chosen):
            yield from self._settings(cell, pairs)

    def _without_settings(self, pairs: str, cell: Cell) -> Iterator[Cell]:
        own, chosen = _chosen(pairs), cell.options.chosen
        if own.items() <= chosen.items() and own.keys().isdisjoint(self.study.build.chosen):
            kept = {key: value for key, value in chosen.items() if key not in own}
            yield replace(cell, options=cell.options.with_settings(kept))

    def _threads(self, cell: Cell) -> Iterator[Cell]:
        most = self.found.details.get("threads")
        if "threads" in self.found.options and isinstance(most, int):
            for count in self.study.threads or [most >> halvings for halvings in range(1, most.bit_length())]:
                yield _with(cell, threads=count)

    def _efforts(self, cell: Cell) -> Iterator[Cell]:
        if "effort" in self.found.options and self.study.build.effort == BuildOptions().effort:
            yield _with(cell, effort="max")


class GenerationSpace(Space):
    """The changes for a model that generates, whose weights each runtime quantises with no calibration."""

    def opening(self, default: Result) -> list[Step]:
        return []

    @property
    def steps(self) -> list[Step]:
        tunings = [
            (precision, pairs)
            for precision in self._usable_precisions
            for pairs in self.found.generation_tunings.get(precision, ())
        ]
        return [
            Step(self._precisions),
            Step(self._batches),
            *(Step(partial(self._own_settings, *tuning)) for tuning in tunings),
            # A precision that was too slow or too lossy may win with another scheme.
            *(Step(partial(self._settings_in, *tuning)) for tuning in tunings),
            Step(self._threads, stops_at_a_loss=not self.study.threads),
            Step(self._efforts),
        ]

    @property
    def _usable_precisions(self) -> list[str]:
        return [p for p in self.study.precisions or _NARROWEST_FIRST if p in self.found.generation_precisions]

    def _precisions(self, cell: Cell, most: int | None = None) -> Iterator[Cell]:
        yield from (
            self._in(precision, cell) for precision in self._usable_precisions if precision != cell.precision
        )

    def _own_settings(self, precision: str, pairs: str, cell: Cell) -> Iterator[Cell]:
        if cell.precision == precision:
            yield from self._settings(cell, pairs)

    def _settings_in(self, precision: str, pairs: str, cell: Cell) -> Iterator[Cell]:
        if cell.precision != precision:
            yield from self._settings(self._in(precision, cell), pairs)

    def _in(self, precision: str, cell: Cell) -> Cell:
        return replace(
            cell, options=replace(self.default.options, precision=precision, threads=cell.options.threads)
        )


def _chosen(pairs: str) -> dict[str, str]:
    return BuildOptions(settings=tuple(pairs.split())).chosen


def _with(cell: Cell, **options: Any) -> Cell:
    return replace(cell, options=replace(cell.options, **options))


@dataclass(frozen=True)
class Trial:
    cell: Cell
    result: Result


class Search:
    """Goes on by one trial at a time, so that the searches of several devices can take turns."""

    def __init__(self, space: Space, judge: Judge, measure: Measure) -> None:
        self._space, self._judge, self._measure = space, judge, measure
        self._goal = judge.aim.figure
        self._seen: set[str] = set()
        self.default: Trial | None = None
        self.best: Trial | None = None  # of those that may compete
        self._asking = self._ask()
        self._next: Cell | None = next(self._asking)

    @property
    def is_complete(self) -> bool:
        return self._next is None

    def start(self) -> Result:
        self.advance()
        assert self.default
        return self.default.result

    def advance(self) -> None:
        """Measures one cell. If that is cancelled, the next call tries the same cell again."""
        assert self._next
        result = self._measure(self._next, self._has_a_chance)
        try:
            self._next = self._asking.send(result)
        except StopIteration:
            self._next = None

    def climb(self) -> None:
        while not self.is_complete:
            self.advance()

    def _ask(self) -> Asking[None]:
        """Goes through the steps again after any gain, since a change may pay only beside another."""
        cell = self._space.default
        self._seen.add(cell.sha256)
        self.default = Trial(cell, (yield cell))
        if not self._judge.objection(self.default.result):
            self.best = self.default
        else:
            yield from self._try_mended(cell)
        yield from self._take(self._space.opening(self.default.result))
        while True:
            before = self.best
            yield from self._take(self._space.steps)
            if self.best is before:
                return

    def _take(self, steps: list[Step]) -> Asking[None]:
        for step in steps:
            for cell in step.cells(self.best.cell if self.best else self._space.default):
                has_gained = self._is_new(cell) and (yield from self._try(cell, step.simplifies))
                if step.stops_at_a_gain if has_gained else step.stops_at_a_loss:
                    break

    def _is_new(self, cell: Cell) -> bool:
        is_new = cell.sha256 not in self._seen and not cell.why_unsupported(self._space.found)
        self._seen.add(cell.sha256)
        return is_new

    def _try(self, cell: Cell, is_simpler: bool) -> Asking[bool]:
        """Measures a cell, and returns whether it, or a more accurate form of it, is the new best."""
        result = yield cell
        if not self._judge.objection(result):
            return self._offer(Trial(cell, result), is_simpler)
        is_inaccurate = result.outcome == "fail" or (result.outcome == "pass" and self._leads(result))
        return is_inaccurate and (yield from self._try_mended(cell))

    def _try_mended(self, cell: Cell) -> Asking[bool]:
        for mended in filter(self._is_new, self._space.mended(cell, self._judge.aim)):
            result = yield mended
            if not self._judge.objection(result):
                return self._offer(Trial(mended, result))
            if result.outcome != "fail" and not self._leads(result):
                break
        return False

    def _offer(self, trial: Trial, is_simpler: bool = False) -> bool:
        if is_better := self._leads(trial.result, is_simpler):
            self.best = trial
        return is_better

    def _leads(self, result: Result, is_simpler: bool = False) -> bool:
        gain = self._goal.gain(result, self.best.result) if self.best else math.inf
        return gain >= 1 if is_simpler else gain > LEAST_GAIN[self._space.found.is_accelerator]

    def _has_a_chance(self, result: Result) -> bool:
        if not (self.best and self._goal.tuned_value(result)):  # scoring may yet give the figure
            return True
        return self._goal.gain(result, self.best.result) > _HOPELESS
