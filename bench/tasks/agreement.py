"""Agreement: how closely any network's outputs follow the reference's, on its inputs or on texts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.agent.steps.items import whole_outputs, with_masks
from bench.core.distance import EMPTY_WINDOW, LOWEST_HALF, dwarfed_errors
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.core.options import COARSE, MAX_8_BIT_ERROR
from bench.core.sizes import SEQUENCE
from bench.data.arrays import LABELS, NamedArrays, arrays_in, shapes_in
from bench.data.dataset import Dataset, usual_input_steps
from bench.data.sets import Batch, ItemSet
from bench.data.steps import POSTPROCESS, Answer, StepPlan, on_batch
from bench.data.texts import Texts, are_texts_for
from bench.results.schema import RELATIVE_ERROR, SAME_ANSWERS, DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.metrics import average, average_percent, share
from bench.tasks.outputs import class_output, comparable_outputs
from bench.tasks.text_task import refuse_labels
from bench.workloads.workload import Workload

CLOSE = 0.05  # an item agrees if no output is off by more than this
_MIN_AGREEMENT, _LEAST_AGREEMENT = 90.0, 70.0  # for the whole interval, and for the value itself
_TIED = 1e-5  # outputs that are this close can differ in their best class only where two classes tie
_PADDING = -1
_MASK = "attention_mask"
_ENOUGH_ITEMS = 8  # to tell each value's usual size
_ITEMS_AT_ONCE = 256
_MAX_VALUES = 2**14  # kept of each output of each item, so that memory does not limit the size of the set


class Agreement(Task):
    needs_trained_weights = False

    def __init__(self, workload: Workload, data: Path | ItemSet) -> None:
        self.dataset = data if isinstance(data, ItemSet) else self.read_items(workload, data, "--data")
        self._workload, self._summary = workload, workload.summary()
        if isinstance(data, Path):
            refuse_labels(self.dataset, "agreement")
        self._names = comparable_outputs(workload)
        self._classes = _class_output(workload)
        self._tokens = None if self._classes else _token_output(workload)
        self._parts: dict[str, tuple[slice, bool]] = {}  # each output's columns, and whether it holds indices
        self._choices = slice(0)  # the columns of the best class, or of the best token at each position
        self._non_finite: list[int] = []  # the columns that count each output's NaNs and infinities

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if are_texts_for(workload, data):
            return _has_no_other_task(workload)
        if not (shapes := shapes_in(data)):
            return False
        inputs = {name.lower() for name in workload.summary().inputs}
        others = {name.lower(): shape for name, shape in shapes.items() if name.lower() not in inputs}
        if len(inputs) > 1:
            return not (others.keys() & set(LABELS) and _class_output(workload))
        has_labels = any(len(shape) == 1 or shape[1:] == (1,) for shape in others.values())
        has_the_input = len(others) < len(shapes)
        return len(shapes) == 1 or (has_the_input and not (has_labels and _class_output(workload)))

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        tokens = shapes_in(data).get("input_ids", ())
        return {SEQUENCE: tokens[1]} if len(tokens) == 2 else {}

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if are_texts_for(workload, path):
            return Texts(path, workload)
        inputs, names = workload.summary().inputs, {name.lower() for name in arrays_in(path)}
        if len(inputs) == 1:
            try:
                return Dataset(path, workload, None, flag, needs_labels=False)
            except BenchError:
                if min(inputs).lower() not in names:
                    raise
        if not names:
            raise BenchError(f"{path}: give {flag} an .npz file with the arrays {', '.join(inputs)}.")
        return NamedArrays(path, workload, None)

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        parts: list[Array] = []
        count, self._non_finite = len(batch.tensor), []

        def columns_of(values: Array) -> slice:
            start = sum(part.shape[1] for part in parts)
            parts.append(values.astype(np.float32))
            return slice(start, start + values.shape[1])

        for name in self._names:
            rows = self._rows(name, outputs[name], count) if name in outputs else None
            if rows is None:
                continue
            if name in (self._classes, self._tokens):
                self._choices = columns_of(self._best_of(name, rows, batch))
            is_index = rows.dtype.kind != "f" or name in self._summary.index_outputs
            if rows.shape[1] > _MAX_VALUES:
                self._non_finite.append(columns_of((~np.isfinite(rows)).sum(axis=1, keepdims=True)).start)
                rows = rows[:, np.random.default_rng(0).choice(rows.shape[1], _MAX_VALUES, replace=False)]
            self._parts[name] = columns_of(rows), is_index
        if not parts:
            raise BenchError("No output has a row for each item, so items cannot be compared. Use --batch 1.")
        return np.concatenate(parts, axis=1)

    def steps(self) -> StepPlan:
        return _output_steps(self._workload, [*self._names, *self._summary.outputs], bool(self._tokens))

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        return usual_input_steps(workload) | _output_steps(workload, list(workload.summary().outputs))

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        """Takes each answer as a batch of one item."""
        rows = []
        for place, answer in zip(places, answers, strict=True):
            outputs = {name: self._padded(name, answer[name]) for name in self._names if name in answer}
            mask = np.ones(1, bool)
            if self._tokens and _MASK in answer:
                mask = self._padded_to(answer[_MASK], self._summary.outputs[self._tokens][1:2])
            rows.append(self.answers_to(Batch([place], {_MASK: mask[None]}), outputs))
        return np.concatenate(rows)

    def _padded(self, name: str, values: Array) -> Array:
        """Gives an output that an engine for a range made at the item's own size the reference's size."""
        shape = list(self._summary.outputs.get(name, ()))
        if not self.dataset.has_own_sizes or self._summary.batch not in shape:
            return values
        shape.remove(self._summary.batch)
        return self._padded_to(values, shape) if len(shape) == values.ndim else values

    def _padded_to(self, values: Array, shape: Sequence[int]) -> Array:
        is_left = isinstance(self.dataset, Texts) and self.dataset.padder.side.is_left
        room = np.subtract(shape, values.shape).clip(0)
        return (
            np.pad(values, [(more, 0) if is_left else (0, more) for more in room]) if room.any() else values
        )

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        if sheet.reference is None:
            return {}
        errors, everywhere = self._errors(sheet), np.ones(len(sheet.places), bool)
        metrics = {
            "agreement": share(errors <= CLOSE, everywhere),
            RELATIVE_ERROR: average(errors, np.zeros(len(errors)), is_higher_better=False),
        }
        ours, theirs = (side[:, self._choices] for side in (sheet.engine, sheet.reference))
        is_real = theirs != _PADDING
        is_same = ((ours == theirs) | (errors <= _TIED)[:, None]) & is_real
        if self._classes in self._parts:
            metrics["same_class"] = share(is_same[:, 0], everywhere)
        elif self._tokens in self._parts:
            shares = 100 * is_same.sum(axis=1) / is_real.sum(axis=1).clip(1)
            metrics["same_token"] = average_percent(shares, 100 * everywhere)
        return metrics

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        if sheet.reference is None:
            yield Warn.NO_REFERENCE_TO_AGREE_WITH()

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        if sheet.reference is None:
            return None
        ours, theirs = sheet.engine, sheet.reference
        is_wrong = (np.isnan(ours) & ~np.isnan(theirs)) | (np.isinf(ours) & _is_ordinary(theirs))
        has_more = ours[:, self._non_finite] > theirs[:, self._non_finite]
        is_broken = is_wrong.any(axis=1) | has_more.any(axis=1)
        if fault := self.fault_of_nans(sheet.places[is_broken]):
            return fault
        errors, limit = self._errors(sheet), MAX_8_BIT_ERROR if precision in COARSE else CLOSE
        agreeing = share(errors <= limit)
        if agreeing.interval[1] >= _MIN_AGREEMENT and agreeing.value >= _LEAST_AGREEMENT:
            return None
        return Fault(
            int(sheet.places[errors.argmax()]),
            f"its outputs are within {limit:.0%} of {scores.reference_source}'s for only "
            f"{agreeing.value:.1f}% of the items",
            is_sure=agreeing.interval[1] < _MIN_AGREEMENT,
        )

    def _best_of(self, name: str, rows: Array, batch: Batch) -> Array:
        if name == self._classes:
            return np.asarray(rows.argmax(axis=1, keepdims=True))
        best = rows.reshape(len(rows), -1, self._summary.outputs[name][-1]).argmax(axis=2)
        return np.where(batch.attention_mask(best.shape), best, _PADDING)

    def _rows(self, name: str, values: Array, count: int) -> Array | None:
        """Returns an output with a row for each item, or None if it has no batch axis."""
        if count == 1:
            return values.reshape(1, -1)
        usual = self._summary.outputs.get(name, (self._summary.batch,))
        for axis, sizes in enumerate(zip(values.shape, usual, strict=False)):
            if sizes == (count, self._summary.batch):
                return np.moveaxis(values, axis, 0).reshape(count, -1)
        return None

    def _errors(self, sheet: Sheet) -> Array:
        """Returns each item's relative error in its worst output, as the check measures it."""
        assert sheet.reference is not None
        errors = []
        for columns, is_index in self._parts.values():
            ours, theirs = (side[:, columns].astype(float) for side in (sheet.engine, sheet.reference))
            counts = _is_ordinary(theirs)
            is_unmasked = ((theirs < EMPTY_WINDOW) & (ours > LOWEST_HALF)).any(axis=1)
            ours, theirs = np.where(counts, ours, 0), np.where(counts, theirs, 0)
            own = (ours != theirs).mean(axis=1) if is_index else _distances(ours, theirs)
            errors.append(np.where(is_unmasked, 1, own))
        return np.asarray(np.nan_to_num(np.max(errors, axis=0), nan=1, posinf=1))


class Unlabelled(Agreement):
    """Judges an 8-bit engine on calibration items that have no labels, by how many answers it keeps.

    A sound 8-bit engine is often off by more than `CLOSE`, so that share is left out.
    """

    name = "agreement"

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        metrics = super().metrics(sheet)
        return {name: metrics[name] for name in (*SAME_ANSWERS, RELATIVE_ERROR) if name in metrics}


def _output_steps(workload: Workload, names: list[str], has_tokens: bool = False) -> StepPlan:
    summary = workload.summary()
    shapes = {name: summary.outputs.get(name, (summary.batch,)) for name in names}
    axes = {
        name: [axis for axis, size in enumerate(own) if size == summary.batch] for name, own in shapes.items()
    }
    steps = [on_batch(POSTPROCESS, whole_outputs, axes=axes)]
    return StepPlan(after=[*steps, on_batch(POSTPROCESS, with_masks, name=_MASK)] if has_tokens else steps)


def _is_ordinary(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values > EMPTY_WINDOW))


def _distances(ours: Array, theirs: Array) -> Array:
    sizes = np.linalg.norm(theirs, axis=1)
    # An item whose output happens to be near zero is measured against a tenth of the usual size.
    floor = np.maximum(sizes, np.median(sizes) / 10 or sizes.max() or 1)
    errors: Array = np.linalg.norm(ours - theirs, axis=1) / floor
    for usual in [None, theirs.std(axis=0)] if len(theirs) >= _ENOUGH_ITEMS else [None]:
        for start in range(0, len(theirs), _ITEMS_AT_ONCE):
            some = slice(start, start + _ITEMS_AT_ONCE)
            errors[some] = np.maximum(errors[some], dwarfed_errors(ours[some], theirs[some], usual))
    return errors


def _has_no_other_task(workload: Workload) -> bool:
    """Returns whether texts that no other task took are scored by agreement, as a language model's."""
    outputs = workload.summary().outputs
    if workload.card.task:
        return workload.card.task in ("token-classification", "question-answering", "ranking")
    return len(outputs.get("logits", ())) == 3 or "start_logits" in outputs


def _class_output(workload: Workload) -> str | None:
    with suppress(BenchError):
        name = class_output(workload)[0]
        return None if _is_an_embedding(workload, name) else name
    return None


def _token_output(workload: Workload) -> str | None:
    """Returns the output that scores each position of a row of tokens, as a language model's does."""
    summary = workload.summary()
    rows = [spec.shape for spec in summary.inputs.values() if np.dtype(spec.dtype).kind == "i"]
    found = (name for name, shape in summary.outputs.items() if len(shape) == 3 and shape[:2] in rows)
    return next((name for name in found if not _is_an_embedding(workload, name)), None)


def _is_an_embedding(workload: Workload, output: str) -> bool:
    return workload.card.task == "embedding" or bool(re.search("embed|hidden|pooler|feat", output.lower()))
