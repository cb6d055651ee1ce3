"""Writes a task's metrics into a result, along with any problems that they reveal."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.check.answers import Answers, scores_of
from bench.core.errors import counted
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.core.options import STORED_ONLY
from bench.results.objections import worded_loss
from bench.results.schema import DataScores, Metric, Pace, Result
from bench.running.outcome import NARROW_DOWN, failed, unchecked, warned
from bench.tasks.base import Fault, Sheet, Task

_ITEMS_IN_A_WARNING = 5
_LONG_WAIT_SECONDS = 10


def scored(
    result: Result,
    task: Task,
    engine: Answers,
    source: str | None,
    theirs: Array | None,
    is_held_out: bool = False,
) -> Result:
    """Returns the result with the task's metrics. A result that has already failed keeps its reason.

    `is_held_out` says that the items are those which calibration kept back, and not --data.
    """
    sheet = Sheet(engine.places, engine.rows, theirs)
    precision = STORED_ONLY.get(result.precision, result.precision)
    data = scores_of(task, engine, sheet, source)
    accuracy = replace(result.accuracy, held_out=data)
    if not is_held_out:
        top1, top5 = (data.by_name[name].value if name in data.by_name else None for name in ("top1", "top5"))
        accuracy = replace(
            result.accuracy,
            task=task.name,
            metrics=_metrics_of(task, data, sheet),
            top1=top1,
            top5=top5,
            data=data,
            pace=engine.pace,
        )
    if rest := engine.held_out:
        shared = None if theirs is None else theirs[np.isin(engine.places, rest.places)]
        accuracy = replace(
            accuracy, held_out=scores_of(task, rest, Sheet(rest.places, rest.rows, shared), source)
        )
    doubts = (
        *task.dataset.warnings,
        *_unreadable(data),
        *_starved(engine.pace),
        *task.dataset.reading_warnings(),
        *task.warnings(data, sheet, precision),
    )
    result = warned(replace(result, accuracy=accuracy), *doubts)
    return (
        _judged(result, task.worst_fault(data, sheet, precision), data) if result.status == "ok" else result
    )


def _metrics_of(task: Task, data: DataScores, sheet: Sheet) -> dict[str, Metric]:
    """A classifier's stored scores lack the change in top-5, so its metrics are computed again."""
    return task.metrics(sheet) if data.engine else data.by_name


def _judged(result: Result, fault: Fault | None, data: DataScores) -> Result:
    items = counted(data.items, "item" if result.accuracy.data else "held-out item")
    limit, reason = result.drop_limit, None
    if fault and fault.is_sure:
        reason = f"on {items} of {data.name}, {fault.reason}. {_remedy(result, fault.place)}"
    elif result.accuracy.data and limit is not None and (data.drop or 0) > limit:
        reason = f"{worded_loss(data)}, and --max-drop allows {limit:g}%. {_remedy(result, None)}"
    if reason:
        return failed(replace(result, accuracy=replace(result.accuracy, verdict="fail")), reason)
    if fault:
        return unchecked(result, f"{fault.reason}, and {items} cannot rule out chance. Give it more items")
    return result


def _remedy(result: Result, place: int | None) -> str:
    if not result.quantization or result.quantization.source == "file":
        item = "" if place is None else f", with --item {place}"
        return f"To find the layer, give the same options to `bench diagnose`{item}."
    if result.drop_limit is None:
        return f"Try another --calibrator, or --max-drop 1. {NARROW_DOWN}"
    return f"Calibrate on more items, or keep more layers unquantised with --max-error. {NARROW_DOWN}"


def _starved(pace: Pace | None) -> Iterator[Notice]:
    if pace and pace.waiting_share > 0.5 and pace.waiting_share * pace.seconds > _LONG_WAIT_SECONDS:
        yield (Warn.WAITED_FOR_DATA())


def _unreadable(data: DataScores) -> Iterator[Notice]:
    if data.unreadable:
        named = "; ".join(data.unreadable_items[:_ITEMS_IN_A_WARNING])
        more = (
            "; and those in accuracy.data.unreadable_items" if data.unreadable > _ITEMS_IN_A_WARNING else ""
        )
        total = data.unreadable + data.items
        yield Warn.UNREADABLE_ITEMS(count=data.unreadable, total=total, named=named, more=more)
