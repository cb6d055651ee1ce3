"""Classification: top-1 and top-5 accuracy on labelled items."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.data.arrays import NamedArrays, arrays_in
from bench.data.dataset import Dataset, usual_input_steps
from bench.data.sets import ItemSet
from bench.data.steps import Answer, StepPlan
from bench.results.schema import DataScores, Metric, Score
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.metrics import percent, share
from bench.tasks.outputs import class_output, top_class_steps
from bench.workloads.workload import Workload

TOP = 5
NO_ANSWER = -1  # the answer for an item whose scores hold NaN or positive infinity
_NEAR_CHANCE_POINTS = 2.0


class Classification(Task):
    def __init__(self, workload: Workload, data: Path) -> None:
        self.output, self.classes = class_output(workload)
        self.dataset = self.read_items(workload, data, "--data", self.classes)
        self.cache_key = self.output

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        """Accepts every workload. This task is tried last, and its constructor explains any refusal."""
        return True

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str, classes: int | None = None) -> ItemSet:
        """`classes` is given only if the items' labels are needed."""
        if len(workload.summary().inputs) > 1 and arrays_in(path):
            return NamedArrays(path, workload, classes)
        return Dataset(path, workload, classes, flag)

    @property
    def flags(self) -> tuple[str, ...]:
        """Returns no flags, so that --resume still matches stored results that have no --task flag."""
        return ()

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        return best_classes(outputs[self.output].reshape(-1, self.classes)).astype(np.int32)

    def steps(self) -> StepPlan:
        return top_class_steps(self.dataset.workload, self.output, TOP)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        output = class_output(workload)[0]
        return usual_input_steps(workload) | top_class_steps(workload, output, TOP)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        return np.array([answer["classes"] for answer in answers], np.int32)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        labels = self.dataset.labels_at(sheet.places)[:, None]
        return {
            "top1": share(*sheet.each(lambda best: (best[:, :1] == labels).any(axis=1))),
            "top5": share(*sheet.each(lambda best: (best == labels).any(axis=1))),
        }

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        """Moves the metrics to a result's classifier fields, and adds the agreement with the reference."""
        ours = scores.by_name
        scores = replace(scores, metrics=None, engine=_as_score(ours))
        if sheet.reference is None:
            return scores
        agreement, interval = percent(sheet.engine[:, 0] == sheet.reference[:, 0])
        return replace(
            scores,
            reference=_as_score(self.metrics(Sheet(sheet.places, sheet.reference, None))),
            agreement=agreement,
            agreement_interval=interval,
            top1_change=ours["top1"].change,
            top1_change_interval=ours["top1"].change_interval,
        )

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        if isinstance(self.dataset, Dataset):
            yield from preprocessing_warnings(self.dataset)
        top1, chance = scores.by_name["top1"], 100 / self.classes
        best, interval = top1.value, top1.interval
        if top1.reference and top1.reference_interval and top1.reference > best:
            best, interval = top1.reference, top1.reference_interval
        if interval[0] <= chance + _NEAR_CHANCE_POINTS and best <= (chance + 100) / 2:
            likely = "; ".join(self._causes_of_chance(sheet, chance))
            yield Warn.NEAR_CHANCE(top1=top1.value, chance=chance, causes=likely)

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        fault = self.fault_of_nans(sheet.places[sheet.engine[:, 0] == NO_ANSWER])
        if fault or sheet.reference is None:
            return fault
        return self.fault_of_agreement(scores, sheet, sheet.engine[:, 0] == sheet.reference[:, 0], precision)

    def _causes_of_chance(self, sheet: Sheet, chance: float) -> Iterator[str]:
        labels, recipe = self.dataset.labels_at(sheet.places), self.dataset.applied_recipe
        for shift, way in ((-1, "low"), (1, "high")):
            right, interval = percent(sheet.engine[:, 0] + shift == labels)
            if interval[0] > chance + _NEAR_CHANCE_POINTS:
                yield f"labels one too {way}, as {right:.0f}% are"
        yield "labels in another order than the net's classes (ImageNet's devkit has its own)"
        if recipe and recipe.processor:
            yield "training with other preprocessing than its library's"
        else:
            yield "the wrong --scale, --mean or --std (0 to 255 against 0 to 1); the wrong --channels"
        yield "weights that are untrained, or another net's"


def preprocessing_warnings(dataset: Dataset) -> Iterator[Notice]:
    recipe, net = dataset.applied_recipe, dataset.workload
    if not recipe:
        if net.recipe:
            yield Warn.TENSORS_AS_THEY_ARE()
        return
    if recipe.processor:  # the library's own steps need no advice
        return
    side = max(net.summary().inputs[dataset.input_name].batch_first().shape[-3:])
    if not (recipe.mean or recipe.mean_file) and recipe.scale == 1:
        yield Warn.NO_MEAN()
    if 2 * side < min(recipe.size):
        yield Warn.HEAVILY_CROPPED(size=min(recipe.size), side=side)


def best_classes(scores: Array) -> Array:
    """Returns each row's top five classes, best first. The lower class wins a tie, as with argmax."""
    best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :TOP]
    # Minus infinity is a valid log-probability, so only NaN and plus infinity are rejected.
    return np.where((scores < np.inf).all(axis=1, keepdims=True), best, NO_ANSWER)


def _as_score(metrics: Mapping[str, Metric]) -> Score:
    top1, top5 = metrics["top1"], metrics["top5"]
    return Score(top1.value, top1.interval, top5.value, top5.interval)
