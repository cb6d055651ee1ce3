"""Runs an engine or a reference over a task's data, and keeps the reference's answers for later runs."""

import hashlib
import io
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from bench.check.reference import References, Runner
from bench.core.errors import BenchError
from bench.core.files import write_atomically
from bench.core.graph import Array
from bench.core.progress import Progress
from bench.data.sets import digest_of
from bench.tasks.base import Task
from bench.workloads.workload import Workload


@dataclass(frozen=True)
class Answers:
    places: Array  # the data set indices of the items that were answered
    rows: Array  # one answer for each index in `places`
    skipped: dict[int, str]  # why each unreadable item could not be read, by index
    tensors_sha256: str
    without: Collection[str] = ()  # the digests of items that the engine was calibrated on
    held_out: "Answers | None" = None  # the subset on which the run's 8-bit cells are scored


def answer_all(
    runner: Runner,
    task: Task,
    batch: int,
    progress: Progress,
    without: Collection[str] = (),
    others_without: Collection[str] = (),
) -> Answers:
    """Runs an engine or a reference on the task's data set, and collects an answer for each item.

    Items whose digests are in `without` are left out. `others_without` has the digests of the items that the
    run's 8-bit cells were calibrated on, and the answers for the remaining items also go into `held_out`.
    """
    dataset, digest, held_out_digest = task.dataset, hashlib.sha256(), hashlib.sha256()
    skipped: dict[int, str] = {}
    places: list[int] = []
    parts, is_held_out = [], []
    for part in dataset.batches(batch, skipped, without=without):
        for row in range(len(part.places)):
            item = [tensor[row] for tensor in part.tensors.values()]
            is_held_out.append(bool(others_without) and digest_of(*item) not in others_without)
            for own in (digest, held_out_digest) if is_held_out[-1] else (digest,):
                own.update(b"".join(tensor.tobytes() for tensor in item))
        parts.append(_answers(task, runner.infer(dataset.feed(part)), batch)[: len(part.places)])
        places += part.places
        progress(places[-1] + 1, len(dataset.items))
    if not places and len(skipped) < len(dataset.items):
        raise BenchError(
            f"{dataset.path}: all its items were calibrated on, so none is left to score. "
            "Give --calibration other items, or leave it out to split --data."
        )
    if not places:
        raise BenchError(f"{dataset.path}: its items can no longer be read. Check that it is still there.")
    scored, rows, rest = np.array(places), np.concatenate(parts), np.array(is_held_out)
    held_out = Answers(scored[rest], rows[rest], skipped, held_out_digest.hexdigest())
    is_split = rest.any() and not rest.all()
    return Answers(scored, rows, skipped, digest.hexdigest(), without, held_out if is_split else None)


def _answers(task: Task, outputs: dict[str, Array], batch: int) -> Array:
    try:
        rows = task.answers(outputs)
    except (KeyError, ValueError) as error:
        raise BenchError(
            f'The task "{task.name}" cannot read the outputs ({error!r}). Check --output and --task.'
        ) from None
    if len(rows) != batch:
        raise BenchError(
            f'The task "{task.name}" finds {len(rows)} answers for {batch} items. Check --output and --task.'
        )
    return rows


def reference_answers(
    references: References, workload: Workload, task: Task, engine: Answers, progress: Progress
) -> tuple[str | None, Array | None, str | None]:
    """Returns the reference's name, its answers for the same tensors as the engine, and any warning."""
    batch = workload.default_batch()

    def path(source: str) -> Path:
        key = f"{workload.sha256} {task.cache_key} {engine.tensors_sha256} {source}"
        return user_cache_path("bench") / "answers" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"

    def stored(source: str) -> Array | None:
        with suppress(Exception), np.load(path(source)) as file:  # a damaged file is a cache miss
            return np.reshape(file["best"], engine.rows.shape)
        return None

    def ask(runner: Runner, source: str) -> Array:
        if (rows := stored(source)) is not None:
            return rows
        answers = answer_all(runner, task, batch, progress, engine.without)
        if answers.tensors_sha256 != engine.tensors_sha256:
            raise BenchError(f"{task.dataset.path}: it changed while it was being read. Run this again.")
        if task.cache_key:
            np.savez(content := io.BytesIO(), best=answers.rows)
            with suppress(BenchError):  # a failed write only costs a later run some time
                write_atomically(path(source), [content.getvalue()])
        return answers.rows

    if (rows := stored(best := workload.frontend.reference_name)) is not None:
        return best, rows, None
    return references.consult_on_outputs(workload, batch, ask)
