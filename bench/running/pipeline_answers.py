"""Collects the answers that a pipeline gives on a device, which are scored in place of the engine's."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from bench.check.answers import Answers, Keep
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.progress import Progress
from bench.data.sets import ahead_of_use
from bench.data.steps import Answer
from bench.devices.link import not_understood
from bench.devices.pipelines import DevicePipeline
from bench.results.schema import Pace
from bench.tasks.base import Task


def pipeline_answers(
    pipeline: DevicePipeline,
    task: Task,
    survey: Callable[[Task], Answers],
    batch: int,
    progress: Progress,
    keep: Keep | None,
) -> tuple[Task, Answers]:
    """Returns the task without any items that only the device cannot read, and the answers to the rest.

    `survey` reads the items as the reference will, and gives all but the rows. So the same items are left
    out or held out as without a pipeline, and the reference's answers are found under the same key.
    """
    answers, dataset = survey(task), task.dataset
    row_counts = dict(
        zip(*(own.tolist() for own in np.unique(answers.places, return_counts=True)), strict=True)
    )
    parts, skipped, done, waited = list[Array](), dict[int, str](), 0, 0.0
    started = asked = time.perf_counter()
    with closing(ahead_of_use(_in_batches(dataset.encoded({}, row_counts), batch))) as batches:
        for items in batches:
            waited += time.perf_counter() - asked
            done += len(items)
            if reply := pipeline.answer_readable(items, batch, skipped, bool(keep)):
                places = [place for place in items if place not in skipped]
                parts.append(_rows(task, places, reply[0], sum(row_counts[place] for place in places)))
                if keep:
                    names = [dataset.items[place].name for place in places for _ in range(row_counts[place])]
                    for start, outputs in zip(range(0, len(names), batch), reply[1], strict=False):
                        keep(names[start : start + batch], outputs)
            progress(done, len(row_counts))
            asked = time.perf_counter()
    seconds = time.perf_counter() - started
    if done != len(row_counts):
        raise BenchError(f"{dataset.path}: it changed while it was being read. Run this again.")
    if not parts:
        raise BenchError(
            "the device can read none of the items. Upgrade the library that decodes them there."
        )
    if len({part.shape[1:] for part in parts}) > 1:
        raise not_understood("its answers differ in shape")
    if skipped:
        task = task.only(place for place in dataset.places if place not in skipped)
        answers = survey(task)
    answers = _with_rows(answers, np.concatenate(parts), dict(sorted((answers.skipped | skipped).items())))
    return task, replace(answers, pace=Pace(batch, round(seconds, 3), round(waited / seconds, 3)))


def _in_batches(items: Iterator[tuple[int, bytes]], size: int) -> Iterator[dict[int, bytes]]:
    while taken := dict(islice(items, size)):
        yield taken


def _rows(task: Task, places: list[int], answers: list[Answer], count: int) -> Array:
    try:
        rows = np.asarray(task.rows_of(places, answers[: len(places)]))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise not_understood(
            f'the task "{task.name}" cannot read its answers ({repr(error)[:200]})'
        ) from None
    if rows.shape[:1] != (count,):
        raise not_understood("its answers have another number of rows than the items")
    return rows


def _with_rows(survey: Answers, rows: Array, skipped: dict[int, str]) -> Answers:
    if len(rows) != len(survey.places):
        raise BenchError("the items changed while they were being read. Run this again.")
    rest = survey.held_out
    held_out = rest and replace(rest, rows=rows[np.isin(survey.places, rest.places)], skipped=skipped)
    return replace(survey, rows=rows, skipped=skipped, held_out=held_out)
