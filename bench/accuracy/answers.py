"""The reference's answers on labelled data, kept so that it reads each set once."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from bench.accuracy.reference import References, Source
from bench.accuracy.scoring import Answers, Progress, Task, classify
from bench.devices.connection import Connection
from bench.errors import BenchError
from bench.files import write_atomically
from bench.graph import Array
from bench.workloads.workload import Workload


def reference_answers(
    references: References, workload: Workload, task: Task, engine: Answers, progress: Progress
) -> tuple[Source | None, Array | None, str | None]:
    """The source, its best classes for the very tensors that the engine had, and any warning."""
    batch = workload.default_batch()

    def path(source: Source) -> Path:
        key = f"{workload.sha256} {task.output} {engine.tensors_sha256} {source}"
        return user_cache_path("bench") / "answers" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"

    def stored(source: Source) -> Array | None:
        with suppress(Exception), np.load(path(source)) as file:  # a damaged one counts as absent
            return np.reshape(file["best"], engine.best.shape)
        return None

    def ask(connection: Connection, source: Source) -> Array:
        if (best := stored(source)) is not None:
            return best
        answers = classify(connection, task, batch, progress)
        if answers.tensors_sha256 != engine.tensors_sha256:
            raise BenchError(f"{task.dataset.path}: it changed while it was being read. Run this again.")
        np.savez(content := io.BytesIO(), best=answers.best)
        with suppress(BenchError):  # which only costs a later run some time
            write_atomically(path(source), [content.getvalue()])
        return answers.best

    if (best := stored("caffe")) is not None:
        return "caffe", best, None
    return references.consult_on_outputs(workload, batch, ask)
