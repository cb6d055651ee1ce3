"""Holds an application on a device to the same one on the host, stage by stage and as a whole.

A right engine may flip an argmax or a threshold, and all that follows then differs. So each stage is judged
on the very inputs that it had on the device, where no earlier flip can count against it. The answers of the
whole are compared too, since stages that are each right may still add up to other answers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.agent.applications.wiring import History, feed_for, value_of
from bench.agent.wire import Fields
from bench.check.allowances import derived_outputs
from bench.check.application_reference import ReferencePipeline
from bench.check.likeness import are_same, likeness
from bench.check.verdict import TOLERANCES
from bench.core.distance import EMPTY_WINDOW
from bench.core.errors import BenchError, counted
from bench.core.graph import Array
from bench.core.options import COARSE, MAX_8_BIT_ERROR, STORED_ONLY
from bench.tasks.agreement import CLOSE
from bench.tasks.metrics import percent
from bench.tasks.outputs import class_output
from bench.workloads.workload import Workload

_MARGIN = 10  # real inputs may give a float engine this many times the error that seeded ones may
_USUALLY_CLOSE = 90.0  # the percentage of a network's rows that must be within its limit, beyond chance
_LEAST_SAME = 70.0  # the percentage of the answers that must be the reference's
_RARE = 0.1  # a function may break ties in another way on the device, for at most this share of the items
_DIFFERENT = 0.9  # an answer with a likeness below this is counted as another


@dataclass(frozen=True)
class Finding:
    """Why the whole does not pass. If it is not sure, the whole is unchecked rather than failed."""

    reason: str
    is_sure: bool


class _NetworkCheck:
    """Judges a network on the rows that reached it. Its own, stricter check was on seeded inputs."""

    def __init__(self, workload: Workload, batch: int, precision: str) -> None:
        precision = STORED_ONLY.get(precision, precision)
        self.is_coarse = precision in COARSE
        self._limit = MAX_8_BIT_ERROR if self.is_coarse else min(CLOSE, _MARGIN * TOLERANCES[precision])
        # A softmax magnifies an error and NMS may keep other boxes, so the tensors before them count.
        graph = workload.frontend.graph(batch, logits=True) if workload.has_graph else None
        self._derived = derived_outputs(graph) if graph else set()
        self._indices = workload.summary(batch).index_outputs
        self._rows: dict[str, list[Array]] = defaultdict(list)  # each row's distance and size, by output
        self._has_nan = False
        self.is_reached = self.gives_numbers = False  # on the host, for any item

    def add(self, stage: Fields, rows: int, ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> None:
        common = [name for name in theirs if name in ours]
        for name in [name for name in common if name not in self._derived] or common:
            axis, count = stage["output_axes"].get(name, 0), 1
            if np.shape(ours[name]) != theirs[name].shape:
                self._rows[name].append(np.ones((1, 2)))
                continue
            got, wanted = (np.atleast_1d(side[name]).astype(float) for side in (ours, theirs))
            if wanted.shape[axis] == rows:
                got, wanted, count = np.moveaxis(got, axis, 0), np.moveaxis(wanted, axis, 0), rows
            is_ordinary = np.isfinite(wanted) & (wanted > EMPTY_WINDOW)
            self._has_nan |= not np.isfinite(got[is_ordinary]).all()
            got, wanted = (np.where(is_ordinary, side, 0).reshape(count, -1) for side in (got, wanted))
            if name in self._indices or theirs[name].dtype.kind != "f":
                gaps, sizes = (got != wanted).sum(axis=1), np.full(count, wanted.shape[1])
            else:
                gaps, sizes = (np.linalg.norm(own, axis=1) for own in (got - wanted, wanted))
            self._rows[name].append(np.stack([gaps, sizes], axis=1))

    @property
    def error(self) -> float | None:
        """The median relative error in the worst output."""
        errors = [float(np.median(own)) for own in self._errors()]
        return None if self._has_nan else max(errors, default=None)

    @property
    def finding(self) -> Finding | None:
        if self._has_nan:
            return Finding("it gives NaN or infinity where the reference gives numbers", True)
        for errors in self._errors():
            share, interval = percent(errors <= self._limit)
            if share < _LEAST_SAME or interval[1] < _USUALLY_CLOSE:
                reason = f"only {share:.0f}% of its rows are within {self._limit:.2g} of the reference's"
                return Finding(reason, interval[1] < _USUALLY_CLOSE)
        return None

    def _errors(self) -> Iterator[Array]:
        for rows in self._rows.values():
            gaps, sizes = np.concatenate(rows).T
            # A row that happens to be near zero is measured against a tenth of the usual size.
            yield gaps / np.maximum(sizes, np.median(sizes) / 10 or sizes.max() or 1)


class ApplicationCheck:
    def __init__(
        self, reference: ReferencePipeline, networks: Mapping[str, tuple[Workload, int, str]]
    ) -> None:
        """`networks` has each stage's workload, batch size and precision."""
        self._reference, self._stages = reference, reference.stages
        self._networks = {name: _NetworkCheck(*own) for name, own in networks.items()}
        self.tolerance = MAX_8_BIT_ERROR if any(own.is_coarse for own in self._networks.values()) else CLOSE
        self._classes = None
        if last := networks.get(self._stages[-1]["name"]):
            with suppress(BenchError):
                self._classes = class_output(last[0])[0]
        self._traced = 0
        self._mismatches = Counter[str]()  # the batches on which a function gave other values on the device
        self._first_to_differ = Counter[str]()
        self.likenesses: list[float] = []  # of each item's answer

    def add(self, items: int, value: Any, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        """Takes what the stages gave for a batch. The device may have told only of its last stage."""
        like = self._likeness(-1, ours[-1], theirs[-1])
        self.likenesses += [like] * items
        their_history = self._reference.history(value, theirs)
        for stage, outputs in zip(self._stages, theirs, strict=True):
            if (network := self._networks.get(stage["name"])) and feed_for(stage, their_history)[1]:
                network.is_reached = True
                network.gives_numbers |= not any(np.isnan(own).any() for own in outputs.values())
        if len(ours) < len(theirs):
            return
        self._traced += 1
        for place in range(len(ours)):
            self._check_stage(place, self._reference.history(value, ours[:place]), ours, theirs)
        if like < _DIFFERENT:
            first = next(
                place for place in range(len(ours)) if self._likeness(place, ours[place], theirs[place]) < 1
            )
            self._first_to_differ[self._stages[first]["name"]] += 1

    def _check_stage(self, place: int, history: History, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        stage = self._stages[place]
        if network := self._networks.get(stage["name"]):
            if rows := feed_for(stage, history)[1]:
                network.add(
                    stage, rows, ours[place], self._reference.repeat(place, history) if place else theirs[0]
                )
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
        return {name: error for name, own in self._networks.items() if (error := own.error) is not None}

    def findings(self, are_real: bool) -> Iterator[Finding]:
        """Yields the findings in the order of the stages, and then those of the whole."""
        for name in (stage["name"] for stage in self._stages):
            if network := self._networks.get(name):
                if found := network.finding:
                    remedy = "Use a wider precision, or leave layers out with --keep-fp16 or --keep-fp32"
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
