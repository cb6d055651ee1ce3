"""Holds an application on a device to the same one on the host, stage by stage and as a whole.

A right engine may flip an argmax or a threshold, and all that follows then differs. So each stage is judged
on the very inputs that it had on the device, where no earlier flip can count against it. The answers of the
whole are compared too, since stages that are each right may still add up to other answers.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.agent.applications.wiring import History, feed_for, value_of
from bench.check.application_reference import ReferencePipeline, rows_reaching
from bench.check.likeness import are_same, likeness
from bench.core.errors import BenchError, counted
from bench.core.graph import Array
from bench.core.options import COARSE, MAX_8_BIT_ERROR, STORED_ONLY
from bench.data.sets import Batch, ItemSet
from bench.results.schema import RELATIVE_ERROR, DataScores
from bench.tasks.agreement import CLOSE, Agreement
from bench.tasks.base import Sheet
from bench.tasks.metrics import percent
from bench.tasks.outputs import class_output
from bench.workloads.workload import Workload

_MAX_ROWS = 1000  # of each network, that are kept to be compared
_LEAST_SAME = 70.0  # the percentage of the answers that must be the reference's
_RARE = 0.1  # a function may break ties in another way on the device, for at most this share of the items
_DIFFERENT = 0.9  # an answer with a likeness below this is counted as another


@dataclass(frozen=True)
class Finding:
    """Why the whole does not pass. If it is not sure, the whole is unchecked rather than failed."""

    reason: str
    is_sure: bool


class _NetworkCheck:
    """Judges a network on the rows that reached it, by the rule for any network's real inputs."""

    def __init__(self, workload: Workload, precision: str, items: ItemSet) -> None:
        self._task, self._precision = Agreement(workload, items), STORED_ONLY.get(precision, precision)
        self._places: list[int] = []
        self._sides: tuple[list[Array], list[Array]] = [], []
        self.is_reached = self.gives_numbers = False  # on the host, for any item

    def add(self, place: int, rows: Mapping[str, Array], *sides: Mapping[str, Array]) -> None:
        ours, theirs = sides
        count = len(next(iter(rows.values()), ()))
        if not count or len(self._places) >= _MAX_ROWS:
            return
        names = [name for name in theirs if name in ours and np.shape(ours[name]) == theirs[name].shape]
        # Outputs whose shape depends on the values are left to the network's own check, and to the whole's.
        with suppress(BenchError):
            batch = Batch([place] * count, dict(rows))
            answers = [self._task.answers_to(batch, {name: side[name] for name in names}) for side in sides]
            if all(kept.shape[1] == answers[0].shape[1] for kept in self._sides[0][:1]):
                self._places += batch.places
                for kept, own in zip(self._sides, answers, strict=True):
                    kept.append(own)

    def judged(self, source: str) -> tuple[float | None, Finding | None]:
        """Returns the mean relative error, and any finding."""
        if not self._places:
            return None, None
        sheet = Sheet(np.array(self._places), *map(np.concatenate, self._sides))
        scores = DataScores("", len(self._places), 0, [], "", reference_source=source)
        fault = self._task.fault(scores, sheet, self._precision)
        error = self._task.metrics(sheet)[RELATIVE_ERROR].value
        return error, Finding(f"on the rows that reach it, {fault.reason}", fault.is_sure) if fault else None


class ApplicationCheck:
    def __init__(
        self, reference: ReferencePipeline, networks: Mapping[str, tuple[Workload, str]], items: ItemSet
    ) -> None:
        """`networks` has each stage's workload and precision."""
        self._reference, self._stages = reference, reference.stages
        self._networks = {name: _NetworkCheck(*own, items) for name, own in networks.items()}
        is_coarse = any(STORED_ONLY.get(own, own) in COARSE for _, own in networks.values())
        self.tolerance = MAX_8_BIT_ERROR if is_coarse else CLOSE
        self._classes = None
        if last := networks.get(self._stages[-1]["name"]):
            with suppress(BenchError):
                self._classes = class_output(last[0])[0]
        self._traced = 0
        self._mismatches = Counter[str]()  # the batches on which a function gave other values on the device
        self._first_to_differ = Counter[str]()
        self.likenesses: list[float] = []  # of each item's answer

    def add(self, batch: Batch, value: Any, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        """Takes what the stages gave for an input. The device may have told only of its last stage."""
        like = self._likeness(-1, ours[-1], theirs[-1])
        self.likenesses += [like] * len(batch.places)
        their_history = self._reference.history(value, theirs)
        for stage, outputs in zip(self._stages, theirs, strict=True):
            if (network := self._networks.get(stage["name"])) and feed_for(stage, their_history)[1]:
                network.is_reached = True
                network.gives_numbers |= not any(np.isnan(own).any() for own in outputs.values())
        if len(ours) < len(theirs):
            return
        self._traced += 1
        for place in range(len(ours)):
            self._check_stage(place, batch, self._reference.history(value, ours[:place]), ours, theirs)
        if like < _DIFFERENT:
            first = next(
                place for place in range(len(ours)) if self._likeness(place, ours[place], theirs[place]) < 1
            )
            self._first_to_differ[self._stages[first]["name"]] += 1

    def _check_stage(
        self, place: int, batch: Batch, history: History, ours: Sequence[Any], theirs: Sequence[Any]
    ) -> None:
        stage = self._stages[place]
        if network := self._networks.get(stage["name"]):
            expected = self._reference.repeat(place, history) if place else theirs[0]
            network.add(batch.places[0], rows_reaching(stage, history), ours[place], expected)
        elif not are_same(ours[place], self._reference.repeat(place, history)):
            self._mismatches[stage["name"]] += 1

    def _likeness(self, place: int, ours: Any, theirs: Any) -> float:
        stage = self._stages[place]
        if stage["name"] not in self._networks:
            return likeness(ours, theirs, self.tolerance)
        like = likeness(value_of(stage, ours), value_of(stage, theirs), self.tolerance)
        if like < 1 and self._classes and stage is self._stages[-1]:
            sides = (side[self._classes] for side in (ours, theirs))
            best = [own.reshape(len(own), -1).argmax(axis=1) if own.size else own for own in sides]
            return max(like, likeness(best[0], best[1], 0))
        return like

    def errors(self) -> dict[str, float]:
        judged = {name: own.judged(self._reference.sources[name])[0] for name, own in self._networks.items()}
        return {name: error for name, error in judged.items() if error is not None}

    def findings(self, are_real: bool) -> Iterator[Finding]:
        """Yields the findings in the order of the stages, and then those of the whole."""
        for name in (stage["name"] for stage in self._stages):
            if network := self._networks.get(name):
                if found := network.judged(self._reference.sources[name])[1]:
                    remedy = "Calibrate it on such items, or use a wider precision"
                    yield Finding(f'the stage "{name}" is wrong: {found.reason}. {remedy}', found.is_sure)
                if not network.is_reached:
                    remedy = "Give --data items that do" if are_real else "Give it real items with --data"
                    yield Finding(f'no item sends a row to the stage "{name}". {remedy}', False)
                elif not network.gives_numbers:
                    reason = f'the reference of the stage "{name}" gives NaN for every item'
                    yield Finding(f"{reason}. Check the stage before it", False)
            elif count := self._mismatches[name]:
                yield Finding(
                    f'the stage "{name}" is wrong: for {count} of {counted(self._traced, "input")} it '
                    "gives other values on the device than on the host, from the same arguments. Check its "
                    "use of clocks, files, unseeded random numbers and the device's libraries",
                    count > _RARE * self._traced,
                )
        likenesses = np.array(self.likenesses)
        share, interval = percent(likenesses)
        if share < _LEAST_SAME:
            # Noise is full of near ties, so only real items can show that rounding ruins the answers.
            remedy = "Use a wider precision, or --keep-fp32" if are_real else "Give it real items with --data"
            yield Finding(
                f"only {share:.0f}% of its answers are the reference's{self._where}. {remedy}",
                are_real and interval[1] < _LEAST_SAME,
            )

    @property
    def changed_answers(self) -> int:
        return sum(like < _DIFFERENT for like in self.likenesses)

    @property
    def first_to_differ(self) -> str | None:
        return next((name for name, _ in self._first_to_differ.most_common(1)), None)

    @property
    def _where(self) -> str:
        return (
            f', and the stage "{self.first_to_differ}" is the first to differ' if self.first_to_differ else ""
        )
