"""Lists the changes to a cell that may make it better, from what its backend declares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from bench.calibration.planning import Calibration, plan_calibration
from bench.core.options import NO_REWRITES, QUANTIZED, BuildOptions
from bench.devices.connection import Description
from bench.precision import at_precision
from bench.precision.rewrites import effective_rewrites
from bench.results.evidence import DEFAULT_MAX_DROP
from bench.results.figures import Figure
from bench.running.plan import Cell
from bench.study.model import Study
from bench.tuning.goals import Aim

_LIKELIEST_FIRST = ("fp16", "int8", "fp8", "bf16", "tf32", "fp32")
_BATCH_STEP = 4
_MAX_BATCH = 2048
_ERROR_BUDGETS = (0.1, 0.03)


@dataclass(frozen=True)
class Step:
    cells: Callable[[Cell], Iterator[Cell]]
    stops_at_a_loss: bool = False  # whether each cell goes further in one direction than the last


@dataclass(frozen=True)
class Space:
    """Whatever the user's study sets is left as it is, or chosen among the values that it lists."""

    default: Cell
    study: Study
    found: Description
    goal: Figure
    calibration: Calibration | None  # None if 8 bits may not be tried

    @property
    def steps(self) -> list[Step]:
        """The kinds of change, with those first that usually gain most for their time."""
        return [
            Step(lambda cell: self._precisions(cell, 1)),
            Step(self._batches, stops_at_a_loss=not self.study.batches),
            Step(self._precisions),
            Step(self._rewrites),
            *(Step(partial(self._settings, pairs=pairs)) for pairs in self.found.tunings),
            Step(self._threads, stops_at_a_loss=not self.study.threads),
            Step(self._efforts),
        ]

    def mended(self, cell: Cell, aim: Aim) -> Iterator[Cell]:
        """Yields a quantised cell with more and more layers left out, for when it is too inaccurate."""
        asked = self.study.quantization
        if not cell.calibration or asked.has_budget or not cell.calibration.has_items:
            return
        budgets = [replace(asked, max_error=error) for error in _ERROR_BUDGETS]
        if cell.task and cell.calibration.is_from_data and aim.min_score is None:
            budgets.insert(
                0, replace(asked, max_drop=DEFAULT_MAX_DROP if aim.max_drop is None else aim.max_drop)
            )
        for budget in budgets:
            yield replace(cell, calibration=plan_calibration(cell.workload, budget, cell.task))

    def _precisions(self, cell: Cell, most: int | None = None) -> Iterator[Cell]:
        if cell.summary.stored_precision:
            return
        asked = self.study.precisions or _LIKELIEST_FIRST
        usable = [p for p in asked if p in self.found.precisions and (self.calibration or p not in QUANTIZED)]
        for precision in [p for p in usable if p != cell.precision][:most]:
            # Settings that were found for one precision may not suit another.
            options = replace(self.study.build.at(precision), threads=cell.options.threads)
            calibration = self.calibration if precision in QUANTIZED else None
            yield replace(cell, options=options, calibration=calibration)

    def _batches(self, cell: Cell) -> Iterator[Cell]:
        if self.study.batches:
            yield from map(cell.at_batch, self.study.batches)
            return
        batch = max(8, cell.batch * _BATCH_STEP)
        while self.goal.gains_from_batches and cell.workload.nearest_batch(batch) == batch <= _MAX_BATCH:
            yield cell.at_batch(batch)
            batch *= _BATCH_STEP

    def _rewrites(self, cell: Cell) -> Iterator[Cell]:
        defaults = BuildOptions(cell.precision).rewrites_beside(self.found.rewrites)
        for name in (NO_REWRITES if name in defaults else name for name in self._possible_rewrites):
            yield _with(cell, replace(cell.options, rewrites=(*cell.options.rewrites, name)))

    @cached_property
    def _possible_rewrites(self) -> list[str]:
        cell = self.default
        if self.found.graph != "onnx" or self.study.build.rewrites or cell.summary.stored_precision:
            return []
        if not cell.workload.has_graph:
            return []
        return effective_rewrites(at_precision(cell.workload.frontend.graph(cell.batch, logits=True), "fp32"))

    def _settings(self, cell: Cell, pairs: str) -> Iterator[Cell]:
        added = BuildOptions(settings=tuple(pairs.split())).chosen
        if added.keys().isdisjoint([*self.study.build.chosen, *self.found.refusals]):
            yield _with(cell, cell.options.with_settings(cell.options.chosen | added))

    def _threads(self, cell: Cell) -> Iterator[Cell]:
        most = self.found.details.get("threads")
        if "threads" in self.found.options and isinstance(most, int):
            for count in self.study.threads or [most >> halvings for halvings in range(1, most.bit_length())]:
                yield _with(cell, replace(cell.options, threads=count))

    def _efforts(self, cell: Cell) -> Iterator[Cell]:
        if "effort" in self.found.options and self.study.build.effort == BuildOptions().effort:
            yield _with(cell, replace(cell.options, effort="max"))


def _with(cell: Cell, options: BuildOptions) -> Cell:
    return replace(cell, options=options)
