"""Climbs from the default cell, one kind of change at a time, until nothing gains or the time is up."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.results.schema import Result
from bench.running.plan import Cell
from bench.tuning.goals import Judge
from bench.tuning.space import Space

# The least gain that is worth a change, by whether the device is an accelerator. A CPU's timings vary more.
LEAST_GAIN = {True: 1.01, False: 1.03}
_HOPELESS = 0.9  # a trial that is this far behind the best after its first process is not timed further

Measure = Callable[[Cell, Callable[[Result], bool]], Result]


@dataclass(frozen=True)
class Trial:
    cell: Cell
    result: Result


class Search:
    def __init__(self, space: Space, judge: Judge, measure: Measure) -> None:
        self._space, self._judge, self._measure = space, judge, measure
        self._goal = judge.aim.figure
        self._seen: set[str] = set()
        self.default: Trial | None = None
        self.best: Trial | None = None  # of those that may compete

    def start(self) -> Result:
        self._seen.add((cell := self._space.default).sha256)
        self.default = Trial(cell, self._measure(cell, lambda result: True))
        self.best = None if self._judge.objection(self.default.result) else self.default
        return self.default.result

    def climb(self) -> None:
        """Goes through the steps again after any gain, since a change may pay only beside another."""
        if not self.best:
            self._try_mended(self._space.default)
        while True:
            before = self.best
            for step in self._space.steps:
                for cell in step.cells(self.best.cell if self.best else self._space.default):
                    if not (self._is_new(cell) and self._try(cell)) and step.stops_at_a_loss:
                        break
            if self.best is before:
                return

    def _is_new(self, cell: Cell) -> bool:
        is_new = cell.sha256 not in self._seen and not cell.why_unsupported(self._space.found)
        self._seen.add(cell.sha256)
        return is_new

    def _try(self, cell: Cell) -> bool:
        """Measures a cell, and returns whether it, or a more accurate form of it, is the new best."""
        result = self._measure(cell, self._has_a_chance)
        if not self._judge.objection(result):
            return self._offer(Trial(cell, result))
        is_inaccurate = result.outcome == "fail" or (result.outcome == "pass" and self._leads(result))
        return is_inaccurate and self._try_mended(cell)

    def _try_mended(self, cell: Cell) -> bool:
        for mended in filter(self._is_new, self._space.mended(cell, self._judge.aim)):
            result = self._measure(mended, self._has_a_chance)
            if not self._judge.objection(result):
                return self._offer(Trial(mended, result))
            if result.outcome != "fail" and not self._leads(result):
                break
        return False

    def _offer(self, trial: Trial) -> bool:
        if is_better := self._leads(trial.result):
            self.best = trial
        return is_better

    def _leads(self, result: Result) -> bool:
        least = LEAST_GAIN[self._space.found.is_accelerator]
        return not self.best or self._goal.gain(result, self.best.result) > least

    def _has_a_chance(self, result: Result) -> bool:
        return not self.best or self._goal.gain(result, self.best.result) > _HOPELESS
