"""Classification: top-1 and top-5 accuracy on labelled items."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.core.net import Summary
from bench.data.dataset import Dataset
from bench.data.named import NamedArrays, arrays_in
from bench.data.sets import ItemSet
from bench.results.schema import DataScores, Metric, Score
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.metrics import percent, share
from bench.workloads.workload import Workload

TOP = 5
NO_ANSWER = -1  # the answer for an item whose scores hold NaN or positive infinity
_NEAR_CHANCE_POINTS = 2.0


class Classification(Task):
    def __init__(self, workload: Workload, data: Path) -> None:
        self.output, self.classes = class_output(workload.name, workload.summary())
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

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        labels = self._labels(sheet)[:, None]

        def within(count: int) -> Metric:
            theirs = None if sheet.reference is None else (sheet.reference[:, :count] == labels).any(axis=1)
            return share((sheet.engine[:, :count] == labels).any(axis=1), theirs)

        return {"top1": within(1), "top5": within(TOP)}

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

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        if isinstance(self.dataset, Dataset):
            yield from preprocessing_warnings(self.dataset)
        recipe = self.dataset.applied_recipe
        is_by_a_library = bool(recipe and recipe.processor)
        yield from _near_chance(
            scores, self.classes, self._labels(sheet), sheet.engine[:, 0], is_by_a_library
        )

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        fault = self.fault_of_nans(sheet.places[sheet.engine[:, 0] == NO_ANSWER])
        if fault or sheet.reference is None:
            return fault
        return self.fault_of_agreement(scores, sheet, sheet.engine[:, 0] == sheet.reference[:, 0], precision)

    def _labels(self, sheet: Sheet) -> Array:
        return np.array([self.dataset.items[place].label for place in sheet.places])


def preprocessing_warnings(dataset: Dataset) -> Iterator[str]:
    recipe, net = dataset.recipe, dataset.workload
    if not dataset.has_pictures:
        if net.recipe:
            yield "The data is tensors, which are fed as they are. No preprocessing was applied."
        return
    if recipe.processor:  # the library's own steps need no advice
        return
    shape = net.summary().inputs[dataset.input_name].batch_first().shape
    if not (recipe.mean or recipe.mean_file) and recipe.scale == 1:
        yield "No mean is subtracted. Most ImageNet nets need --mean 104,117,123; --mean 0 says none."
    if 2 * (side := max(shape[-3:])) < min(recipe.size):
        yield f"Images of {min(recipe.size)} are cropped to {side}. For whole ones, add --size {side}."


def class_output(name: str, summary: Summary) -> tuple[str, int]:
    """Returns the name of the output that has one score for each class, and the number of classes."""
    if summary.why_not_a_classifier:
        raise BenchError(f"{summary.why_not_a_classifier} Until then, --data cannot score it.")
    found = {
        output: math.prod(shape[1:])
        for output, shape in summary.outputs.items()
        if shape[:1] == (summary.batch,)
        and sum(size > 1 for size in shape[1:]) == 1
        and output not in summary.index_outputs
    }
    if len(found) > 1:
        raise BenchError(f"{name}: {', '.join(found)} could each be the class scores. Choose with --output.")
    if found:
        return next(iter(found.items()))
    output, shape = list(summary.outputs.items())[-1]
    layer = next((layer.name for layer in reversed(summary.layers) if output in layer.outputs), output)
    raise BenchError(
        f'{name}: layer "{layer}" gives "{output}" as {spell_shape(shape)}'
        f"{' of indices' if output in summary.index_outputs else ''}, but --data needs one score for each "
        "class. Name the blob that has them with --output, or check the pooling before it."
    )


def best_classes(scores: Array) -> Array:
    """Returns each row's top five classes, best first. The lower class wins a tie, as with argmax."""
    best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :TOP]
    # Minus infinity is a valid log-probability, so only NaN and plus infinity are rejected.
    return np.where((scores < np.inf).all(axis=1, keepdims=True), best, NO_ANSWER)


def _as_score(metrics: Mapping[str, Metric]) -> Score:
    top1, top5 = metrics["top1"], metrics["top5"]
    return Score(top1.value, top1.interval, top5.value, top5.interval)


def _near_chance(
    data: DataScores, classes: int, labels: Array, guesses: Array, is_by_a_library: bool
) -> Iterator[str]:
    assert data.engine
    chance = 100 / classes
    best = max(data.engine, data.reference or data.engine, key=lambda score: score.top1)
    if best.top1_interval[0] > chance + _NEAR_CHANCE_POINTS or best.top1 > (chance + 100) / 2:
        return
    of_the_steps = ["the wrong --scale, --mean or --std (0 to 255 against 0 to 1)", "the wrong --channels"]
    causes = [
        "labels in another order than the net's classes (ImageNet's devkit has its own)",
        *(["training with other preprocessing than its library's"] if is_by_a_library else of_the_steps),
        "weights that are untrained, or another net's",
    ]
    for shift, way in ((1, "high"), (-1, "low")):
        if (share := percent(guesses + shift == labels))[1][0] > chance + _NEAR_CHANCE_POINTS:
            causes.insert(0, f"labels one too {way}, as {share[0]:.0f}% are")
    likely = "; ".join(causes)
    yield f"Top-1 is {data.engine.top1:.1f}%, near chance ({chance:.2g}%). Likely causes: {likely}."
