"""Runs the matrix of workloads, precisions, batch sizes and devices."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from bench.accuracy.reference import References
from bench.devices.config import find_device
from bench.devices.connection import Connection
from bench.errors import BenchError
from bench.files import StrPath
from bench.frontends.base import InputShapes
from bench.matrix.cell import run_cell
from bench.matrix.plan import Cell, check_choices, plan_cells
from bench.results.schema import Result
from bench.results.store import DEFAULT_FOLDER, prepare_folder, save_result
from bench.workloads.catalog import DEFAULT_SET
from bench.workloads.loading import load_workload
from bench.workloads.workload import Workload

T = TypeVar("T")


class Observer:
    """Is told how a run goes. This one ignores it."""

    def planned(self, cells: int) -> None:
        pass

    def stage(self, title: str, stage: str) -> None:
        pass

    def finished(self, result: Result) -> None:
        pass


def run(
    workloads: StrPath | Workload | Iterable[StrPath | Workload] = (),
    *,
    devices: str | Iterable[str] = (),
    precisions: str | Iterable[str] = (),
    batches: int | Iterable[int] = (),
    weights: StrPath | None = None,
    effort: str = "default",
    out: StrPath = DEFAULT_FOLDER,
    input_shapes: InputShapes = (),
    outputs: Iterable[str] = (),
    stages: Iterable[str] = (),
    observer: Observer | None = None,
) -> list[Result]:
    """Does what `bench run` does. Bad input raises before any cell runs; a failed cell is a result."""
    observer = observer or Observer()
    wanted = [workloads] if isinstance(workloads, str | os.PathLike | Workload) else list(workloads)
    precisions = _distinct([precisions] if isinstance(precisions, str) else precisions) or ["fp32"]
    batches = _distinct([batches] if isinstance(batches, int) else batches)
    check_choices(precisions, batches, effort)
    if weights is not None and (len(wanted) != 1 or isinstance(wanted[0], Workload)):
        raise BenchError("--weights belongs to one workload. Give exactly one, by name or path.")
    targets = _distinct(
        map(find_device, [devices] if isinstance(devices, str) else list(devices) or ["local"])
    )

    cells: deque[Cell] = deque()
    for item in wanted or DEFAULT_SET:
        if not isinstance(item, Workload):
            item = load_workload(item, weights, input_shapes=input_shapes, outputs=outputs, stages=stages)
        cells += plan_cells(item, targets, precisions, batches, effort)

    results = []
    with ExitStack() as stack:
        connections = {device: stack.enter_context(Connection(device)) for device in targets}
        references = stack.enter_context(closing(References()))
        prepare_folder(Path(out))
        observer.planned(len(cells))
        while cells:
            cell = cells.popleft()  # a workload's weights are freed with its last cell
            result = run_cell(cell, connections[cell.device], references, partial(observer.stage, cell.title))
            save_result(result, Path(out))
            observer.finished(result)
            results.append(result)
    return results


def _distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))
