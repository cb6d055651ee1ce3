"""Writes a task's metrics into a result, along with any problems that they reveal."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.check.answers import Answers
from bench.core.graph import Array
from bench.core.options import QUANTIZED, STORED_ONLY
from bench.results.schema import DataScores, Metric, Pace, Result
from bench.running.outcome import NARROW_DOWN, failed, warned
from bench.tasks.base import Fault, Sheet, Task

_FILES_NAMED = 1000
_FILES_IN_A_WARNING = 5
_LONG_WAIT_SECONDS = 10


def scored(result: Result, task: Task, engine: Answers, source: str | None, theirs: Array | None) -> Result:
    """Returns the result with the task's metrics. A result that has already failed keeps its reason."""
    sheet, precision = (
        Sheet(engine.places, engine.rows, theirs),
        STORED_ONLY.get(result.precision, result.precision),
    )
    metrics, data = _scores(task, engine, sheet, source)
    top1, top5 = (metrics[name].value if name in metrics else None for name in ("top1", "top5"))
    accuracy = replace(
        result.accuracy, task=task.name, metrics=metrics, top1=top1, top5=top5, data=data, pace=engine.pace
    )
    if rest := engine.held_out:
        shared = None if theirs is None else theirs[np.isin(engine.places, rest.places)]
        accuracy = replace(
            accuracy, held_out=_scores(task, rest, Sheet(rest.places, rest.rows, shared), source)[1]
        )
    doubts = (
        *task.dataset.warnings,
        *_unreadable(data),
        *_starved(engine.pace),
        *task.dataset.reading_warnings(),
        *task.warnings(data, sheet, precision),
    )
    result = warned(replace(result, accuracy=accuracy), *doubts)
    if result.status == "ok" and (fault := task.fault(data, sheet, precision)):
        return failed(
            replace(result, accuracy=replace(accuracy, verdict="fail")), _explained(fault, precision)
        )
    return result


def _scores(
    task: Task, engine: Answers, sheet: Sheet, source: str | None
) -> tuple[dict[str, Metric], DataScores]:
    unreadable = [f"{task.dataset.items[place].name} ({why})" for place, why in engine.skipped.items()]
    with np.errstate(invalid="ignore"):  # answers that hold NaN are reported as a fault
        metrics = {name: metric for name, metric in task.metrics(sheet).items() if _is_finite(metric)}
    scores = DataScores(
        name=task.dataset.path.absolute().name,
        items=len(sheet.places),
        unreadable=len(unreadable),
        unreadable_items=unreadable[:_FILES_NAMED],
        tensors_sha256=engine.tensors_sha256,
        reference_source=source,
        items_sha256=task.dataset.sha256_of(engine.places),
        metrics=metrics,
    )
    return metrics, task.detailed(scores, sheet)


def _is_finite(metric: Metric) -> bool:
    numbers = (
        metric.value,
        *metric.interval,
        metric.reference,
        metric.change,
        *(metric.change_interval or ()),
    )
    return all(math.isfinite(number) for number in numbers if number is not None)


def _explained(fault: Fault, precision: str) -> str:
    if precision in QUANTIZED:
        return f"{fault.reason}. Try another --calibrator, or --max-drop 1. {NARROW_DOWN}"
    remedy = f"To find the layer, give the same options to `bench diagnose`, with --item {fault.place}."
    return f"{fault.reason}. {remedy}"


def _starved(pace: Pace | None) -> Iterator[str]:
    if pace and pace.waiting_share > 0.5 and pace.waiting_share * pace.seconds > _LONG_WAIT_SECONDS:
        yield (
            "The engine spent most of the scoring waiting for data to be read and decoded. Its timing is not "
            "affected. To score sooner, use more cores, a local disk, smaller pictures or --limit."
        )


def _unreadable(data: DataScores) -> Iterator[str]:
    if data.unreadable:
        named = "; ".join(data.unreadable_items[:_FILES_IN_A_WARNING])
        more = (
            "; and those in accuracy.data.unreadable_items" if data.unreadable > _FILES_IN_A_WARNING else ""
        )
        total = data.unreadable + data.items
        yield f"{data.unreadable:,} of {total:,} items cannot be read, and are left out: {named}{more}."
