"""A task that scores a net's first output against the `targets` in an `.npz` file."""

from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from bench import BenchError
from bench.core.graph import Array
from bench.data.sets import ArraySet
from bench.results.schema import Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.metrics import average
from bench.workloads.workload import Workload


class Regression(Task):
    def __init__(self, workload: Workload, data: Path) -> None:
        try:
            with np.load(data) as file:
                inputs = dict(file)
            targets = inputs.pop("targets")
        except (OSError, ValueError, KeyError, TypeError, BadZipFile) as error:
            raise BenchError(
                f'{data}: it cannot be read ({error!r}). Give an .npz file with the inputs and "targets".'
            ) from None
        self.dataset = ArraySet(data, workload, inputs, targets)
        self._targets = targets.reshape(len(targets), -1)
        self._output = next(iter(workload.summary().outputs))

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        return outputs[self._output].reshape(-1, self._targets.shape[1])

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        def errors(answers: Array) -> Array:
            return np.asarray(abs(answers - self._targets[sheet.places]).mean(axis=1))

        theirs = None if sheet.reference is None else errors(sheet.reference)
        return {"mae": average(errors(sheet.engine), theirs, is_higher_better=False)}
