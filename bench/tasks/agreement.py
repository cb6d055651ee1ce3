"""Agreement: how closely any network's outputs follow the reference's, on its inputs or on texts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.options import COARSE
from bench.core.sizes import SEQUENCE
from bench.data.dataset import Dataset
from bench.data.named import LABELS, NamedArrays, arrays_in, shapes_in
from bench.data.sets import Batch, ItemSet
from bench.data.tables import SUFFIXES
from bench.data.texts import Texts, takes_texts
from bench.frontends.onnx.outputs import selection_of
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.classification import class_output
from bench.tasks.metrics import average, share
from bench.workloads.workload import Workload

CLOSE = 0.05  # an item agrees if no output is off by more than this
_FAR = 0.4  # the most that the check allows any 8-bit engine
_MIN_AGREEMENT = 90.0
_MAX_VALUES = 2**14  # kept of each output of each item, so that memory does not limit the size of the set


class Agreement(Task):
    needs_trained_weights = False

    def __init__(self, workload: Workload, data: Path) -> None:
        self.dataset, self._summary = self.read_items(workload, data, "--data"), workload.summary()
        # Rounding may change what a step such as NMS selects, so the tensors before it are compared.
        selection = selection_of(workload.frontend.graph(None)) if workload.frontend.may_select else None
        self._names = [
            name for name in self._summary.outputs if not selection or name not in selection.outputs
        ]
        self._names += selection.before if selection else []
        self._classes = _class_output(workload)
        self._parts: dict[str, tuple[slice, bool]] = {}  # each output's columns, and whether it holds indices

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if _are_texts_for(workload, data):
            return _scores_each_token(workload)
        if not (shapes := shapes_in(data)):
            return False
        inputs = {name.lower() for name in workload.summary().inputs}
        others = {name.lower(): shape for name, shape in shapes.items() if name.lower() not in inputs}
        if len(inputs) > 1:
            return not (others.keys() & set(LABELS) and _class_output(workload))
        has_labels = any(len(shape) == 1 or shape[1:] == (1,) for shape in others.values())
        return len(shapes) == 1 or (
            len(others) < len(shapes) and not (has_labels and _class_output(workload))
        )

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        tokens = shapes_in(data).get("input_ids", ())
        return {SEQUENCE: tokens[1]} if len(tokens) == 2 else {}

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str, classes: int | None = None) -> ItemSet:
        if _are_texts_for(workload, path):
            return Texts(path, workload)
        inputs, names = workload.summary().inputs, {name.lower() for name in arrays_in(path)}
        if len(inputs) == 1:
            with suppress(*[BenchError] * (min(inputs).lower() in names)):
                return Dataset(path, workload, classes, flag, needs_labels=False)
        if not names:
            raise BenchError(f"{path}: give {flag} an .npz file with the arrays {', '.join(inputs)}.")
        return NamedArrays(path, workload, classes)

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        count, parts, start = len(batch.tensor), [], 0
        for name in self._names:
            if (rows := self._rows(name, outputs.get(name), count)) is not None:
                is_index = rows.dtype.kind != "f" or name in self._summary.index_outputs
                if rows.shape[1] > _MAX_VALUES:
                    rows = rows[:, np.random.default_rng(0).choice(rows.shape[1], _MAX_VALUES, replace=False)]
                self._parts[name] = slice(start, start := start + rows.shape[1]), is_index
                parts.append(rows.astype(np.float32))
        if not parts:
            raise BenchError("No output has a row for each item, so items cannot be compared. Use --batch 1.")
        return np.concatenate(parts, axis=1)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        if sheet.reference is None:
            return {}
        errors, everywhere = self._errors(sheet), np.ones(len(sheet.places), bool)
        metrics = {
            "agreement": share(errors <= CLOSE, everywhere),
            "relative_error": average(errors, np.zeros(len(errors)), is_higher_better=False),
        }
        if self._classes in self._parts and self._summary.outputs[self._classes][-1] <= _MAX_VALUES:
            ours, theirs = (
                side[:, self._parts[self._classes][0]] for side in (sheet.engine, sheet.reference)
            )
            metrics["same_class"] = share(ours.argmax(axis=1) == theirs.argmax(axis=1), everywhere)
        return metrics

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        if sheet.reference is None:
            yield "Agreement needs a reference, so there is no score."

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        if sheet.reference is None:
            return None
        is_broken = (np.isfinite(sheet.reference) & ~np.isfinite(sheet.engine)).any(axis=1)
        if fault := self.fault_of_nans(sheet.places[is_broken]):
            return fault
        errors, limit = self._errors(sheet), _FAR if precision in COARSE else CLOSE
        if (agreeing := share(errors <= limit)).interval[1] >= _MIN_AGREEMENT:
            return None
        return Fault(
            int(sheet.places[errors.argmax()]),
            f"its outputs are within {limit:.0%} of {scores.reference_source}'s for only "
            f"{agreeing.value:.1f}% of the items",
        )

    def _rows(self, name: str, values: Array | None, count: int) -> Array | None:
        """Returns an output with a row for each item, or None if it has no batch axis."""
        if values is None or count == 1:
            return None if values is None else values.reshape(1, -1)
        usual = self._summary.outputs.get(name, (self._summary.batch,))
        axes = [
            axis
            for axis, sizes in enumerate(zip(values.shape, usual, strict=False))
            if sizes == (count, self._summary.batch)
        ]
        return np.moveaxis(values, axes[0], 0).reshape(count, -1) if axes else None

    def _errors(self, sheet: Sheet) -> Array:
        """Returns each item's relative error in its worst output, as the check measures it."""
        assert sheet.reference is not None
        errors = []
        for columns, is_index in self._parts.values():
            counts = np.isfinite(sheet.reference[:, columns]) & (sheet.reference[:, columns] > -1e30)
            ours, theirs = (
                np.where(counts, side[:, columns], 0).astype(float)
                for side in (sheet.engine, sheet.reference)
            )
            sizes = np.linalg.norm(theirs, axis=1)
            # An item whose output happens to be near zero is measured against a tenth of the usual size.
            floor = np.maximum(sizes, np.median(sizes) / 10 or sizes.max() or 1)
            errors.append(
                (ours != theirs).mean(axis=1) if is_index else np.linalg.norm(ours - theirs, axis=1) / floor
            )
        return np.asarray(np.nan_to_num(np.max(errors, axis=0), nan=1, posinf=1))


def _are_texts_for(workload: Workload, path: Path) -> bool:
    return (
        bool(workload.card.tokenizer) and path.suffix.lower() in SUFFIXES and takes_texts(workload.summary())
    )


def _scores_each_token(workload: Workload) -> bool:
    """Returns whether it is a tagger, a language model or a finder of answers, which have no task here."""
    outputs = workload.summary().outputs
    return not workload.card.task and (len(outputs.get("logits", ())) == 3 or "start_logits" in outputs)


def _class_output(workload: Workload) -> str | None:
    with suppress(BenchError):
        return (
            None if workload.card.task == "embedding" else class_output(workload.name, workload.summary())[0]
        )
    return None
