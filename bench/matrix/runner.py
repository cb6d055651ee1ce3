"""Runs the matrix of workloads, precisions, batch sizes and devices."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bench.calibration.request import Request
from bench.devices.config import Device, find_device
from bench.errors import BenchError
from bench.files import StrPath
from bench.frontends.base import InputShapes
from bench.inputs.given import InputValues
from bench.matrix.fleet import Fleet, Lane
from bench.matrix.observer import Observer as Observer
from bench.matrix.plan import Cell, Extras, check_choices, plan_cells
from bench.matrix.resume import Earlier
from bench.precision import QUANTIZED
from bench.results.schema import Result
from bench.results.store import DEFAULT_FOLDER
from bench.workloads.catalog import DEFAULT_SET
from bench.workloads.loading import is_trained, load_workload
from bench.workloads.naming import renamed, told_apart
from bench.workloads.recipe import Changes
from bench.workloads.tags import Tags, split_tags, tagged
from bench.workloads.workload import Workload

T = TypeVar("T")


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
    resume: bool = False,
    timeout: float | None = None,
    dla: int | None = None,
    data: StrPath | None = None,
    preprocessing: Changes | None = None,
    keep_fp32: str | Iterable[str] = (),
    calibration: StrPath | None = None,
    calibrator: str | None = None,
    keep_fp16: str | Iterable[str] = (),
    max_error: float | None = None,
    max_drop: float | None = None,
    builds: int = 1,
    streams: int | Iterable[int] = (),
    profile: bool = False,
    max_latency: float | None = None,
    tags: Tags = (),
    name: str | None = None,
    inputs: InputValues = (),
) -> list[Result]:
    """Does what `bench run` does. Bad input raises before any cell runs; a failed cell is a result."""
    observer = observer or Observer()
    wanted = [workloads] if isinstance(workloads, str | os.PathLike | Workload) else list(workloads)
    if tags := split_tags(tags):
        wanted += [found for found in tagged(tags) if found not in wanted]
    precisions = _distinct([precisions] if isinstance(precisions, str) else precisions) or ["fp32"]
    batches = _distinct([batches] if isinstance(batches, int) else batches)
    check_choices(precisions, batches, effort)
    kept = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    if kept and set(precisions) <= {"fp32", "tf32"}:
        raise BenchError("--keep-fp32 changes nothing in fp32. Add --fp16.")
    unquantized = (keep_fp16,) if isinstance(keep_fp16, str) else tuple(keep_fp16)
    source = None if calibration is None else Path(calibration)
    request = Request(source, calibrator, unquantized, max_error, max_drop)
    if request.flags and not set(precisions).intersection(QUANTIZED):
        raise BenchError(f"{request.flags[0]} is for 8 bits. Add --int8.")
    counts = _distinct([streams] if isinstance(streams, int) else streams)
    extras = Extras(builds, tuple(counts), profile, max_latency)
    is_loaded = any(isinstance(item, Workload) for item in wanted)
    if (preprocessing or inputs) and is_loaded:
        what = "preprocessing" if preprocessing else "inputs"
        raise BenchError(f"This workload is already loaded. Give the {what} to load_workload.")
    if weights is not None and (is_loaded or (len(wanted) != 1 and not is_trained(weights))):
        raise BenchError("--weights belongs to one workload. Give exactly one, by name or path.")
    if name is not None and len(wanted) != 1:
        raise BenchError("--name belongs to one workload. Give exactly one.")
    targets = _distinct(
        map(find_device, [devices] if isinstance(devices, str) else list(devices) or ["local"])
    )
    targets = [replace(device, **_overrides(timeout, dla)) for device in targets]

    load = partial(
        load_workload,
        weights=weights,
        input_shapes=input_shapes,
        outputs=outputs,
        stages=stages,
        preprocessing=preprocessing,
        inputs=inputs,
    )
    loaded = (item if isinstance(item, Workload) else load(item) for item in wanted or DEFAULT_SET)
    cells = (
        cell
        for workload in told_apart([each if name is None else renamed(each, name) for each in loaded])
        for cell in plan_cells(
            workload,
            targets,
            precisions,
            batches,
            effort,
            data,
            kept,
            request,
            extras,
        )
    )
    earlier = Earlier.in_folder(Path(out)) if resume else Earlier()
    results, lanes = _divide(cells, earlier)
    if resume:
        observer.resumed(len(results))
    fleet = Fleet(Path(out), observer, earlier)
    results |= fleet.run(lanes)
    return [
        result
        for place in sorted(results)
        for result in sorted([results[place], *fleet.swept.get(place, ())], key=lambda result: result.batch)
    ]


def _divide(cells: Iterable[Cell], earlier: Earlier) -> tuple[dict[int, Result], dict[Device, Lane]]:
    """Into those that are finished, and each device's work."""
    finished = {}
    lanes: dict[Device, Lane] = defaultdict(deque)
    for place, cell in enumerate(cells):
        # A batch sweep goes on from its first cell, finished or not.
        if not cell.extras.max_latency_ms and (result := earlier.finished(cell)):
            finished[place] = result
        else:
            lanes[cell.device].append((place, cell))
    return finished, lanes


def _overrides(timeout: float | None, dla: int | None) -> dict[str, Any]:
    if timeout is not None and not timeout > 0:
        raise BenchError(f"--timeout is {timeout}. Give a number of seconds above 0.")
    if dla is not None and dla < 0:
        raise BenchError(f"--dla is {dla}. Give the number of a DLA core: 0 or 1.")
    return {name: value for name, value in (("timeout", timeout), ("dla", dla)) if value is not None}


def _distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))
