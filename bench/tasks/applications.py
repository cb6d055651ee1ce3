"""Finds an application's items, and scores its answers by a built-in task or against the reference's."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError
from bench.core.graph import Array, Shape
from bench.core.net import Values
from bench.core.notices import Notice, Warn
from bench.data.sets import ArraySet, ItemSet
from bench.inputs.generating import input_values, rows_of
from bench.results.schema import SAME_ANSWER, DataScores, Metric
from bench.tasks.agreement import Agreement
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.metrics import average_percent
from bench.tasks.table import plan_task
from bench.workloads.applications import application_of
from bench.workloads.workload import Workload

_SEEDED_ITEMS = 16


class SameAnswers(Task):
    """Scores an application without labels. A row is the likeness of an item's answer to the reference's."""

    name = "agreement"
    needs_trained_weights = False

    def __init__(self, items: ItemSet) -> None:
        self.dataset = items

    @property
    def flags(self) -> tuple[str, ...]:
        return ()

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        return {SAME_ANSWER: average_percent(*sheet.each(lambda rows: 100 * rows))}

    def worst_fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """The application's check judges these, since it knows the stage that differs."""
        return None


def plan_application_task(whole: Workload, data: Path, name: str | None) -> tuple[Task, Notice | None]:
    """Returns the task that fits the last network. Otherwise the items are read as the first one's are."""
    application = application_of(whole)
    scored = replace(whole, frontend=replace(application, shows_scores=True))
    try:
        task = plan_task(scored, data, name)
        return SameAnswers(task.dataset) if isinstance(task, Agreement) else task, None
    except BenchError as error:
        if name:
            raise
        warning = Warn.LABELS_UNUSED(cause=error)
        with suppress(BenchError):
            return SameAnswers(Agreement.read_items(whole, data, "--data")), warning
        with suppress(BenchError):
            first = application.sets_the_input
            return SameAnswers(plan_task(first or scored, data).dataset), warning
        raise


def seeded_items(whole: Workload, batch: int) -> ItemSet:
    count, rows = max(_SEEDED_ITEMS, batch), {}
    for name, spec in whole.summary(batch).inputs.items():
        if spec.batch_axis is None or not spec.shape:
            continue
        if isinstance(spec.fill, Values):
            given = rows_of(name, spec, spec.fill)
            rows[name] = given[np.arange(count) % len(given)]
            if application_of(whole).example and given.ndim > 1:  # moved, so that they differ and stay valid
                axis = int(np.argmax(given.shape[1:]))
                steps = np.arange(count) * given.shape[1 + axis] // count
                rows[name] = np.stack([np.roll(given[0], step, axis) for step in steps])
            continue
        one = {name: replace(spec.batch_first(), shape=(1, *spec.batch_first().shape[1:]))}
        draws = (input_values(one, whole.amplitude, f"/{item}")[name] for item in range(count))
        rows[name] = np.concatenate(list(draws))
    if not rows:
        raise BenchError(
            f"{whole.name}: its input has no batch axis. Start it with a function, and give `input`."
        )
    return ArraySet("seeded", whole, rows)


def as_outputs(answer: Any, shapes: Mapping[str, Shape]) -> tuple[dict[str, Array], int | None]:
    """Returns an answer as the last network's outputs, which a task reads. Raises ValueError if it cannot.

    Class numbers become scores that rank those classes first. The number says how many each row ranks.
    """
    if isinstance(answer, dict):
        values = [answer.get(name) for name in shapes] if len(answer) > 1 else list(answer.values())
    else:
        values = list(answer) if isinstance(answer, tuple) else [answer]
    arrays = dict(zip(shapes, map(np.asarray, values), strict=True))
    if all(
        own.dtype.kind in "biuf" and _sides(own.shape) == _sides(shapes[name]) for name, own in arrays.items()
    ):
        return {name: own.reshape(shapes[name]) for name, own in arrays.items()}, None
    ((name, classes),) = arrays.items()
    shape = shapes[name]
    for axis in range(1, len(shape)):
        others = (*shape[:axis], *shape[axis + 1 :])
        # A row for each item is a ranking. Several numbers in one axis may be the classes of several crops.
        is_a_ranking = classes.ndim == 2 and len(classes) == shape[0] == math.prod(others)
        if classes.dtype.kind not in "iu" or not (is_a_ranking or _sides(classes.shape) == _sides(others)):
            continue
        if classes.size and 0 <= classes.min() <= classes.max() < shape[axis]:
            ranked = classes.reshape(*others, -1)
            scores, count = np.zeros((*others, shape[axis]), np.float32), ranked.shape[-1]
            np.put_along_axis(scores, ranked, np.arange(count, 0, -1), -1)
            return {name: np.moveaxis(scores, -1, axis)}, count
    raise ValueError("it holds neither scores nor classes")


def _sides(shape: Shape) -> list[int]:
    return [side for side in shape if side != 1]
