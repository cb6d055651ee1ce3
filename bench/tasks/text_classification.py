"""Text classification: accuracy and macro F1 on labelled texts."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.data.sets import ItemSet
from bench.data.tables import SUFFIXES
from bench.data.texts import Texts, takes_texts
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.classification import NO_ANSWER, best_classes
from bench.tasks.metrics import resampled, share
from bench.workloads.workload import Workload


class TextClassification(Task):
    dataset: Texts

    def __init__(self, workload: Workload, data: Path) -> None:
        outputs = {name: shape for name, shape in workload.summary().outputs.items() if len(shape) == 2}
        if len(outputs) != 1 and "logits" not in outputs:
            found = ", ".join(f"{n} {spell_shape(shape)}" for n, shape in workload.summary().outputs.items())
            raise BenchError(
                f"{workload.name}: it gives {found}, and not one score for each class. "
                "Choose the scores with --output, or give --task embedding or --task agreement."
            )
        self._output = self.cache_key = "logits" if "logits" in outputs else min(outputs)
        self._scores = outputs[self._output][1]
        self.dataset = Texts(data, workload, max(2, self._scores))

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
        scores = outputs[self._output]
        if self._scores == 1:  # the logit of the second class
            scores = np.concatenate([np.zeros_like(scores), scores], axis=1)
        return best_classes(scores)[:, 0]

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        labels, theirs = (
            np.array([self.dataset.items[place].label for place in sheet.places]),
            sheet.reference,
        )
        return {
            "accuracy": share(sheet.engine == labels, None if theirs is None else theirs == labels),
            "f1": resampled(
                _f1(sheet.engine, labels), None if theirs is None else _f1(theirs, labels), len(labels)
            ),
        }

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        accuracy, chance = scores.by_name["accuracy"], 100 / max(2, self._scores)
        if accuracy.interval[1] < chance:
            yield f"Accuracy is below chance ({chance:.3g}%). The labels may be numbered in another order."

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        if (fault := self.fault_of_nans(sheet.places[sheet.engine == NO_ANSWER])) or sheet.reference is None:
            return fault
        return self.fault_of_agreement(scores, sheet, sheet.engine == sheet.reference, precision)


def _lists_arrays(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b".npy" in file.read(4096).lower()


def _f1(answers: Array, labels: Array) -> Callable[[Array], float]:
    """Returns the mean F1 over the classes that occur, as a function of each item's weight."""
    size = max(answers.max(), labels.max()) + 1

    def score(weights: Array) -> float:
        hits = np.bincount(labels, weights * (answers == labels), size)
        totals = np.bincount(labels, weights, size) + np.bincount(answers.clip(0), weights, size)
        return float(np.mean(2 * hits[totals > 0] / totals[totals > 0]))

    return score
