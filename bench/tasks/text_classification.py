"""Text classification: accuracy and macro F1 on labelled texts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from bench.agent.steps.classes import both_classes
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.data.columns import LABELS, Classes, DataTable
from bench.data.sets import ItemSet
from bench.data.steps import Answer, StepPlan, for_each_answer
from bench.data.tables import SUFFIXES, counts_rows, read_table
from bench.data.texts import Padder, Texts, examples_in, takes_texts, text_steps
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.classification import NO_ANSWER, TOP, best_classes
from bench.tasks.metrics import Weighted, resampled, share
from bench.tasks.outputs import scores_output, threshold_of, top_class_steps
from bench.workloads.workload import Workload


class TextClassification(Task):
    dataset: Texts

    def __init__(self, workload: Workload, data: Path) -> None:
        self._output = scores_output(workload, 2, "one score for each class")
        self._scores = math.prod(workload.summary().outputs[self._output][1:])
        if workload.card.task == "ranking":
            raise BenchError(
                f"{workload.name}: it was trained to give a number, and not a class. Give it queries and "
                "passages to rank, or texts without labels to measure agreement."
            )
        self._threshold = threshold_of(workload, self._output) if self._scores == 1 else 0.0
        self.cache_key, self._steps = f"{self._output} {self._threshold}", _class_steps(workload)
        Padder(workload)  # a net that cannot read texts is refused before its data is read
        table, classes = read_table(data, workload.card.classes), Classes(workload.card, max(2, self._scores))
        column = label_column(table)
        labels = [
            classes.number(row.text(column), data, row.line) if row.text(column).strip() else None
            for row in table.rows
        ]
        self.dataset = Texts(data, workload, examples_in(table, labels))

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task == "text-classification":
            return data.suffix.lower() != ".npz"
        # Without a tokenizer, a CSV or TXT file may be a classifier's list of arrays.
        is_of_texts = data.suffix.lower() in SUFFIXES and (workload.card.tokenizer or not _lists_arrays(data))
        return bool(is_of_texts) and takes_texts(workload.summary())

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        return Texts(path, workload)

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        scores = outputs[self._output].reshape(-1, self._scores)
        if self._scores == 1:  # the score of the second class
            scores = np.concatenate([np.full_like(scores, self._threshold), scores], axis=1)
        return best_classes(scores)[:, 0]

    def steps(self) -> StepPlan:
        return self._steps

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        return text_steps(workload).for_texts() | _class_steps(workload)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        return np.array([answer["classes"][0] for answer in answers])

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        labels = self.dataset.labels_at(sheet.places)
        return {
            "accuracy": share(*sheet.each(lambda answers: answers == labels)),
            "f1": resampled(*sheet.each(lambda answers: _f1(answers, labels)), len(labels)),
        }

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        accuracy, chance = scores.by_name["accuracy"], 100 / max(2, self._scores)
        if accuracy.interval[1] < chance:
            yield Warn.BELOW_CHANCE(chance=chance)

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        fault = self.fault_of_nans(sheet.places[sheet.engine == NO_ANSWER])
        if fault or sheet.reference is None:
            return fault
        return self.fault_of_agreement(scores, sheet, sheet.engine == sheet.reference, precision)


def _class_steps(workload: Workload) -> StepPlan:
    output = scores_output(workload, 2, "one score for each class")
    if math.prod(workload.summary().outputs[output][1:]) > 1:
        return top_class_steps(workload, output, TOP)
    return for_each_answer([output], both_classes, output=output, threshold=threshold_of(workload, output))


def label_column(table: DataTable) -> str:
    if named := table.column(LABELS):
        return named
    others = table.others(table.texts())
    is_the_only_one = len(others) == 1 and len(table.names) == len(table.texts()) + 1
    if not is_the_only_one or counts_rows([row.text(others[0]) for row in table.rows]):
        raise table.lacks("labels", "text and label")
    return others[0]


def _lists_arrays(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b".npy" in file.read(4096).lower()


def _f1(answers: Array, labels: Array) -> Weighted:
    """Returns the mean F1 over the classes that occur, as a function of each item's weight."""
    size = max(answers.max(), labels.max()) + 1

    def score(weights: Array) -> float:
        hits = np.bincount(labels, weights * (answers == labels), size)
        totals = np.bincount(labels, weights, size) + np.bincount(answers.clip(0), weights, size)
        return float(np.mean(2 * hits[totals > 0] / totals[totals > 0]))

    return score
