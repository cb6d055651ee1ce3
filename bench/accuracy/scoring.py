"""Top-1 and top-5 on labelled data."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bench.data.dataset import Dataset, digest_of
from bench.devices.connection import Connection
from bench.devices.link import not_understood
from bench.errors import BenchError, spell_shape
from bench.files import StrPath
from bench.frontends.base import SEVERAL_SCORES, Summary
from bench.graph import Array
from bench.results.schema import Z_95
from bench.workloads.workload import Workload

TOP = 5
NO_ANSWER = -1  # where the scores hold NaN or infinity
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Task:
    """A workload's classification of one set."""

    dataset: Dataset
    output: str
    classes: int
    without: frozenset[str] = frozenset()  # the digests of items that the engine was calibrated on
    others_without: frozenset[str] = frozenset()  # the same, for the 8-bit cells of the same run


@dataclass(frozen=True)
class Answers:
    places: Array  # of the items that could be read
    best: Array  # each one's five best classes
    skipped: dict[int, str]
    tensors_sha256: str
    held_out: "Answers | None" = None  # on the items that the run's 8-bit cells are scored on


def plan_task(workload: Workload, data: StrPath) -> Task:
    output, classes = class_output(workload.name, workload.summary())
    return Task(Dataset(data, workload, classes), output, classes)


def class_output(name: str, summary: Summary, flag: str = "--data") -> tuple[str, int]:
    """The output that has one score for each class, and how many there are."""
    if trap := next((warning for warning in summary.warnings if SEVERAL_SCORES in warning), None):
        raise BenchError(f"{trap} Until then, {flag} cannot score it.")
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
        f"{' of indices' if output in summary.index_outputs else ''}, but {flag} needs one score for each "
        "class. Name the blob that has them with --output, or check the pooling before it."
    )


def classify(connection: Connection, task: Task, batch: int, progress: Progress) -> Answers:
    """With the engine that the connection has ready."""
    dataset, digest = task.dataset, hashlib.sha256()
    skipped: dict[int, str] = {}
    best = np.full((len(dataset.items), min(TOP, task.classes)), NO_ANSWER, np.int32)
    is_scored, is_held_out = np.zeros((2, len(best)), bool)
    held_out_digest = hashlib.sha256()
    for part in dataset.batches(batch, skipped, without=task.without):
        is_scored[part.places] = True
        count = len(part.places)
        digest.update(np.ascontiguousarray(part.tensor[:count]).data)
        for place, tensor in zip(part.places, part.tensor, strict=False) if task.others_without else ():
            if digest_of(tensor) not in task.others_without:
                is_held_out[place] = True
                held_out_digest.update(np.ascontiguousarray(tensor).data)
        scores = connection.infer(dataset.feed(part)).get(task.output)
        if scores is None or scores.size != batch * task.classes:
            raise not_understood(f'"{task.output}" is missing, or of another size')
        best[part.places] = best_classes(scores.reshape(batch, -1)[:count])
        progress(part.places[-1] + 1, len(dataset.items))
    places = np.flatnonzero(is_scored)
    if not len(places) and len(skipped) < len(best):
        raise BenchError(
            f"{dataset.path}: all its items were calibrated on, so none is left to score. "
            "Give --calibration other items, or leave it out to split --data."
        )
    if not len(places):
        raise BenchError(f"{dataset.path}: its items can no longer be read. Check that it is still there.")
    rest = np.flatnonzero(is_held_out)
    held_out = Answers(rest, best[rest], skipped, held_out_digest.hexdigest())
    return Answers(
        places, best[places], skipped, digest.hexdigest(), held_out if 0 < len(rest) < len(places) else None
    )


def best_classes(scores: Array) -> Array:
    """Of equal scores the lower class wins, as with argmax."""
    best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :TOP]
    # Minus infinity is a fair log-probability.
    return np.where((scores < np.inf).all(axis=1, keepdims=True), best, NO_ANSWER)


def percent(hits: Array) -> tuple[float, list[float]]:
    """The share, and its 95% interval by Wilson's method, which holds near 0 and 100 too."""
    count, share = len(hits), float(hits.mean())
    centre = (share + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + (Z_95 / (2 * count)) ** 2) / (1 + Z_95**2 / count)
    return round(100 * share, 3), [round(100 * max(0, centre - reach), 2), round(100 * (centre + reach), 2)]


def paired_change(hits: Array, theirs: Array) -> tuple[float, list[float]]:
    """In points, on the same items, with its 95% interval by Agresti and Min's method."""
    gained, lost, count = (hits & ~theirs).sum() + 0.5, (theirs & ~hits).sum() + 0.5, len(hits) + 2
    centre = (gained - lost) / count
    reach = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    ends = [round(100 * float(np.clip(end, -1, 1)), 2) for end in (centre - reach, centre + reach)]
    return round(100 * float(hits.mean() - theirs.mean()), 3), ends
