"""Classification with several labels for an item: F1 over all the labels, and for each class."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.agent.steps.classes import present_classes
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.arrays import NamedArrays, arrays_in, shapes_in
from bench.data.columns import FILES, LABELS, Classes, DataTable, class_number, name_of
from bench.data.dataset import Dataset, usual_input_steps
from bench.data.items import Item
from bench.data.sets import ItemSet
from bench.data.steps import Answer, StepPlan, for_each_answer
from bench.data.tables import SUFFIXES, read_table
from bench.data.texts import Texts, examples_in, table_for, takes_texts
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.classification import Classification
from bench.tasks.metrics import mean_ratio_of, ratio_of, resampled, share
from bench.tasks.outputs import class_output, threshold_of
from bench.workloads.workload import Workload

_SEPARATORS = r"[,;|]"
_TABLES = ("metadata.jsonl", "metadata.csv")  # as in a Hugging Face folder of pictures
Labels = tuple[int, ...]


class MultiLabel(Task):
    def __init__(self, workload: Workload, data: Path) -> None:
        self._output, self._count = class_output(workload)
        self._threshold, self.cache_key = threshold_of(workload, self._output), f"scores {self._output}"
        if arrays_in(data):
            self.dataset = NamedArrays(data, workload, self._count, has_several_labels=True)
        else:
            table = read_table(_table_in(data), workload.card.classes)
            labels = _labels_in(table, workload, self._count)
            if takes_texts(workload.summary()):
                self.dataset = Texts(data, workload, examples_in(table, labels))
            else:
                self.dataset = _pictures_in(table, workload, labels)

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task == "multi-label":
            return _may_have_several_labels(workload, data)
        if workload.card.task not in (None, "text-classification"):
            return False
        is_of_classes = all(len(shape) == 2 for shape in workload.summary().outputs.values())
        table = table_for(workload, data) if is_of_classes else None
        column = table.column(LABELS) if table else None
        return bool(table and column and all(row.is_a_list(column) for row in table.rows))

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if arrays_in(path):
            return NamedArrays(path, workload)
        if takes_texts(workload.summary()):
            return Texts(path, workload)
        has_a_table = path.suffix.lower() in SUFFIXES or any((path / name).is_file() for name in _TABLES)
        return cls(workload, path).dataset if has_a_table else Classification.read_items(workload, path, flag)

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        return outputs[self._output].reshape(-1, self._count).astype(np.float32)

    def steps(self) -> StepPlan:
        return _class_steps(self._output, self._threshold)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        output = class_output(workload)[0]
        return usual_input_steps(workload) | _class_steps(output, threshold_of(workload, output))

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        return np.array([answer["all_scores"] for answer in answers], np.float32)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        truth = np.zeros(sheet.engine.shape, bool)
        for row, place in enumerate(sheet.places):
            truth[row, list(self.dataset.items[place].labels)] = True

        def counts(own: Array) -> tuple[Array, Array]:
            """Returns the two sides of F1's fraction, for each item and class."""
            return 2 * (own & truth).astype(np.float32), own.astype(np.float32) + truth

        found = sheet.mapped(lambda scores: scores > self._threshold)
        micro = found.each(lambda own: ratio_of(*np.sum(counts(own), axis=2, dtype=int)))
        macro = found.each(lambda own: mean_ratio_of(*counts(own), if_empty=0))
        return {
            "f1": resampled(*micro, len(truth)),
            "macro_f1": resampled(*macro, len(truth)),
            "exact_match": share(*found.each(lambda own: (own == truth).all(axis=1))),
        }

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        fault = self.fault_of_nans(sheet.places[~(sheet.engine < np.inf).all(axis=1)])
        if fault or sheet.reference is None:
            return fault
        # Several classes may be sure, so it is enough that the reference gives the engine's best one too.
        best = np.take_along_axis(sheet.reference, sheet.engine.argmax(axis=1)[:, None], 1)[:, 0]
        is_same = (best > self._threshold) | (best == sheet.reference.max(axis=1))
        is_same |= (np.maximum(sheet.engine, sheet.reference) <= self._threshold).all(axis=1)
        return self.fault_of_agreement(scores, sheet, is_same, precision)


def _class_steps(output: str, threshold: float) -> StepPlan:
    return for_each_answer([output], present_classes, output=output, threshold=threshold)


def _may_have_several_labels(workload: Workload, data: Path) -> bool:
    """Class folders and lists give each picture one class, so they are for plain classification."""
    if shapes := shapes_in(data):
        return any(name.lower() in LABELS and shape[1:] > (1,) for name, shape in shapes.items())
    if takes_texts(workload.summary()):
        return True
    if data.is_dir():
        return any((data / name).is_file() for name in _TABLES)
    with suppress(BenchError):
        return bool(read_table(data, workload.card.classes).column(FILES))
    return False


def _table_in(data: Path) -> Path:
    found = [data / name for name in _TABLES if (data / name).is_file()] if data.is_dir() else [data]
    if not found:
        raise BenchError(
            f"{data}: it has no {' or '.join(_TABLES)}. Give a table with the columns file_name and labels."
        )
    return found[0]


def _labels_in(table: DataTable, workload: Workload, count: int) -> list[Labels]:
    """Reads lists of classes, lists of a 0 or 1 for each class, or a column of 0 and 1 for each class."""
    names = [name_of(own[0]) for own in workload.card.labels]
    if names and set(names) <= set(table.names):
        return [_flagged(table, row.line, [row.text(name) for name in names]) for row in table.rows]
    if not (column := table.column((*LABELS, "tags"))):
        wanted = "text (or file_name) and labels, or a column named after each of the net's classes"
        raise table.lacks("labels", wanted)
    classes, known = Classes(workload.card, count), workload.card.classes
    lists = [_words_in(row.listed(column, _SEPARATORS), known) for row in table.rows]
    if all(len(own) == count and all(class_number(label, {}) in (0, 1) for label in own) for own in lists):
        return [_flagged(table, row.line, own) for row, own in zip(table.rows, lists, strict=True)]
    found = []
    for row, own in zip(table.rows, lists, strict=True):
        numbers = [classes.number(label, table.path, row.line) for label in own]
        if len(set(numbers)) < len(numbers):
            raise BenchError(
                f"{table.path}:{row.line}: it lists a class twice. List each item's classes or, in every "
                f"row, give a 0 or 1 for each of the net's {count}."
            )
        found.append(tuple(sorted(numbers)))
    return found


def _words_in(labels: list[str], known: Mapping[str, int]) -> list[str]:
    """Splits labels at spaces too, except in a class's name."""
    return [word for label in labels for word in ([label] if label.lower() in known else label.split())]


def _flagged(table: DataTable, line: int, cells: list[str]) -> Labels:
    flags = [class_number(cell, {}) for cell in cells]
    if not set(flags) <= {0, 1}:
        raise BenchError(f"{table.path}:{line}: give a 0 or a 1 for each class, or remove the row.")
    return tuple(number for number, flag in enumerate(flags) if flag)


def _pictures_in(table: DataTable, workload: Workload, labels: list[Labels]) -> Dataset:
    if not (column := table.column(FILES)):
        raise table.lacks("pictures", "file_name and labels")
    items = [
        Item(row.text(column).replace("\\", "/"), line=row.line, labels=own)
        for row, own in zip(table.rows, labels, strict=True)
    ]
    return Dataset(table.path, workload, None, items=items)
