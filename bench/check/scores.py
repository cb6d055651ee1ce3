"""Turns the answers of an engine and its reference into the scores that a result stores."""

import math

import numpy as np

from bench.check.answers import Answers
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task

_MOST_LISTED = 1000


def scores_of(task: Task, engine: Answers, sheet: Sheet, source: str | None) -> DataScores:
    dataset = task.dataset
    dataset.left_out.update(engine.skipped)
    unreadable = [f"{dataset.mention(p)} ({dataset.cause_of(p, why)})" for p, why in engine.skipped.items()]
    with np.errstate(invalid="ignore"):  # answers that hold NaN are reported as a fault
        metrics = {name: metric for name, metric in task.metrics(sheet).items() if _is_finite(metric)}
    offered = [place for place in dataset.places if place not in engine.skipped]
    scores = DataScores(
        name=dataset.name,
        items=len(sheet.places),
        unreadable=len(unreadable),
        unreadable_items=unreadable[:_MOST_LISTED],
        tensors_sha256=engine.tensors_sha256,
        reference_source=source,
        items_sha256=dataset.sha256_of(engine.places),
        metrics=metrics,
        offered_sha256=dataset.sha256_of(offered) if len(offered) > len(engine.places) else None,
    )
    return task.detailed(scores, sheet)


def _is_finite(metric: Metric) -> bool:
    numbers = [
        metric.value,
        *metric.interval,
        metric.reference,
        metric.change,
        *(metric.change_interval or ()),
    ]
    return all(math.isfinite(number) for number in numbers if number is not None)
