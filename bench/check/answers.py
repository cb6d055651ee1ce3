"""Runs an engine or a reference over a task's data and scores it. A reference's answers are cached."""

import hashlib
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from bench.check.own_sizes import OwnSizes
from bench.check.reference import References, Runner
from bench.core.errors import BenchError
from bench.core.files import replacing
from bench.core.graph import Array
from bench.core.notices import Notice
from bench.core.progress import Progress
from bench.data.sets import Batch, ahead_of_use, digest_of
from bench.results.schema import DataScores, Metric, Pace
from bench.tasks.base import Sheet, Task
from bench.workloads.references import Original
from bench.workloads.workload import Workload

Keep = Callable[[Sequence[str], Mapping[str, Array]], None]  # called with a batch's item names and outputs
_MAX_REFERENCE_BATCH = 16  # a CPU gains little past this, and Caffe holds every blob of the batch
_MOST_LISTED = 1000


class NothingLeft(BenchError):
    """Every item that could be scored was calibrated on."""


@dataclass(frozen=True)
class Answers:
    places: Array  # the data set index of each row's item; a ranking's items have several rows
    rows: Array  # one answer for each index in `places`
    skipped: dict[int, str]  # why each unreadable item could not be read, by index
    tensors_sha256: str
    without: Collection[str] = ()  # the digests of items that the engine was calibrated on
    held_out: "Answers | None" = None  # the subset on which the run's 8-bit cells are scored
    pace: Pace | None = None
    largest_sizes: Mapping[str, int] = field(default_factory=dict)  # if the items ran at their own sizes


def answer_all(
    runner: Runner | None,
    task: Task,
    batch: int,
    progress: Progress,
    without: Collection[str] = (),
    others_without: Collection[str] = (),
    keep: Keep | None = None,
    own_sizes: OwnSizes | None = None,
) -> Answers:
    """Runs an engine or a reference on the task's data set, and collects an answer for each item.

    Items whose digests are in `without` are left out. `others_without` has the digests of the items that the
    run's 8-bit cells were calibrated on, and the answers for the remaining items also go into `held_out`.
    Without a runner the items are only read, and their rows are empty.
    """
    dataset, digest, held_out_digest = task.dataset, hashlib.sha256(), hashlib.sha256()
    skipped: dict[int, str] = {}
    places: list[int] = []
    seen: set[int] = set()
    largest: dict[str, int] = {}
    parts, is_held_out = [], []

    def prepared(part: Batch) -> tuple[Batch, dict[str, Array]]:
        for row in range(len(part.places)):
            item = [np.ascontiguousarray(tensor[row]) for tensor in part.tensors.values()]
            is_held_out.append(bool(others_without) and digest_of(*item) not in others_without)
            for tensor in item:
                digest.update(tensor.data)
                if is_held_out[-1]:
                    held_out_digest.update(tensor.data)
        feed = dataset.feed(part)
        return own_sizes.cut(part, feed) if own_sizes else (part, feed)

    waited = 0.0
    started = asked = time.perf_counter()
    # Stacking, hashing and running each have a thread, so that the slowest alone sets the pace.
    with (
        closing(ahead_of_use(dataset.batches(batch, skipped, without=without))) as batches,
        closing(ahead_of_use(map(prepared, batches))) as feeds,
    ):
        for part, feed in feeds:
            waited += time.perf_counter() - asked
            outputs = runner.infer(feed) if runner else {}
            if own_sizes:
                outputs = own_sizes.with_padding(part, outputs)
                dataset.still_padded.update(part.still_padded)
                largest |= {n: max(size, largest.get(n, 0)) for n, size in own_sizes.sizes_of(part).items()}
            parts.append(_answers(task, part, outputs) if runner else np.empty((len(part.places), 0)))
            places += part.places
            if keep:
                keep([dataset.items[place].name for place in part.places], outputs)
            seen.update(part.places)
            progress(len(seen), len(dataset.places))
            asked = time.perf_counter()
    seconds = time.perf_counter() - started
    pace = Pace(batch, round(seconds, 3), round(waited / seconds, 3))
    if not places and len(skipped) < len(dataset.places):
        raise NothingLeft(
            f"{dataset.path}: all its items were calibrated on, so none is left to score. "
            "Give --calibration other items, or leave it out to split --data."
        )
    if not places:
        raise BenchError(f"{dataset.path}: its items can no longer be read. Check that it is still there.")
    scored, rows, rest = np.array(places), np.concatenate(parts), np.array(is_held_out)
    rest = ~np.isin(scored, scored[~rest])  # an item of several rows is held out only whole
    held_out = Answers(scored[rest], rows[rest], skipped, held_out_digest.hexdigest())
    answers = Answers(
        scored, rows, skipped, digest.hexdigest(), without=without, pace=pace, largest_sizes=largest
    )
    return replace(answers, held_out=held_out) if rest.any() and not rest.all() else answers


def _answers(task: Task, part: Batch, outputs: dict[str, Array]) -> Array:
    batch = len(part.tensor)
    try:
        rows = task.answers_to(part, outputs)
    except (KeyError, ValueError) as error:
        raise BenchError(
            f'The task "{task.name}" cannot read the outputs ({error!r}). Check --output and --task.'
        ) from None
    if len(rows) not in (batch, len(part.places)):
        raise BenchError(
            f'The task "{task.name}" finds {len(rows)} answers for {batch} items. Check --output and --task.'
        )
    return rows[: len(part.places)]


def reference_answers(
    references: References,
    workload: Workload,
    task: Task,
    engine: Answers,
    progress: Progress,
    keeper: Callable[[int], Keep | None] = lambda batch: None,
    own_sizes: OwnSizes | None = None,
) -> tuple[str | None, Array | None, Notice | None]:
    """Returns the reference's name, its answers for the same tensors as the engine, and any warning.

    `keeper` is called with the reference's batch size, and may return a function that saves its outputs.
    """
    batch = engine.pace.batch if engine.pace else workload.default_batch()
    # The size at which an item runs depends on its batch, so the reference then needs the engine's batches.
    own_sizes = own_sizes if own_sizes and own_sizes.cuts_items else None
    if batch > _MAX_REFERENCE_BATCH and not own_sizes:
        batch = workload.nearest_batch(_MAX_REFERENCE_BATCH)
    keep, outside = keeper(batch), workload.outside if isinstance(workload.outside, Original) else None

    def path(source: str) -> Path:
        key = f"{workload.sha256} {task.cache_key} {engine.tensors_sha256} {source}"
        key += outside.sha256 if outside else ""
        key += f"{batch} {sorted(own_sizes.ranges.items())}" if own_sizes else ""
        return user_cache_path("bench") / "answers" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"

    def stored(source: str) -> Array | None:
        if keep or not task.cache_key or not (outside or workload).frontend.is_identified_by_its_hash:
            return None
        with suppress(Exception), np.load(path(source)) as file:  # a damaged file is a cache miss
            return np.reshape(file["best"], engine.rows.shape)
        return None

    def ask(runner: Runner, source: str) -> Array:
        if (rows := stored(source)) is not None:
            return rows
        answers = answer_all(
            runner, task, batch, progress, without=engine.without, keep=keep, own_sizes=own_sizes
        )
        if answers.tensors_sha256 != engine.tensors_sha256:
            raise BenchError(f"{task.dataset.path}: it changed while it was being read. Run this again.")
        if task.cache_key:
            # A failed write only costs a later run some time.
            with suppress(BenchError), replacing(path(source)) as file:
                np.savez(file, best=answers.rows)
        return answers.rows

    best = outside.name if outside else workload.frontend.reference_name
    if (rows := stored(best)) is not None:
        return best, rows, None
    return references.consult_on_outputs(workload, batch, ask, own_sizes.open_graph if own_sizes else None)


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
