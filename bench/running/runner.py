"""Runs every combination of the requested workloads, precisions, batch sizes and devices."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bench.core.declaring import accepting
from bench.core.errors import BenchError
from bench.core.files import StrPath
from bench.core.given import InputValues
from bench.data.recipe import Changes
from bench.devices.config import Device, find_device
from bench.frontends.base import InputShapes
from bench.results.schema import Result
from bench.running.fleet import Fleet, Lane
from bench.running.observer import Observer as Observer
from bench.running.plan import Cell, plan_cells
from bench.running.request import GROUPS, Request
from bench.running.resume import Earlier
from bench.workloads.catalog import DEFAULT_SET
from bench.workloads.loading import is_trained, load_workload
from bench.workloads.naming import renamed, told_apart
from bench.workloads.tags import split_tags, tagged
from bench.workloads.workload import Workload, checked_batch

Workloads = StrPath | Workload | Iterable[StrPath | Workload]


@accepting(*GROUPS)
def run(
    workloads: Workloads = (),
    *,
    precisions: str | Iterable[str] = (),
    observer: Observer | None = None,
    weights: StrPath | None = None,
    input_shapes: InputShapes = (),
    outputs: Iterable[str] = (),
    stages: Iterable[str] = (),
    preprocessing: Changes | None = None,
    name: str | None = None,
    inputs: InputValues = (),
    **keywords: Any,
) -> list[Result]:
    """Measures the workloads as `bench run` does, and returns the results.

    Bad input raises an error before any cell runs. A cell that fails gives a result with the status "failed".
    """
    loading = {
        "weights": weights,
        "input_shapes": input_shapes,
        "outputs": outputs,
        "stages": stages,
        "preprocessing": preprocessing,
        "name": name,
        "inputs": inputs,
    }
    return carry_out(Request.of(precisions, loading, keywords), workloads, observer or Observer())


def carry_out(request: Request, workloads: Workloads, observer: Observer) -> list[Result]:
    for batch in request.batches:
        checked_batch(batch)
    found = map(find_device, request.devices or ["local"])
    devices = [replace(device, **request.device_settings) for device in dict.fromkeys(found)]
    cells = (
        cell
        for each in told_apart(_loaded(request, workloads))
        for cell in plan_cells(each, devices, request)
    )
    earlier = Earlier.in_folder(request.out) if request.resume else Earlier()
    results, lanes = _divide(cells, earlier)
    if request.resume:
        observer.resumed(len(results))
    fleet = Fleet(request.out, observer, earlier)
    results |= fleet.run(lanes)
    return [
        result
        for place in sorted(results)
        for result in sorted([results[place], *fleet.swept.get(place, ())], key=lambda result: result.batch)
    ]


def _loaded(request: Request, workloads: Workloads) -> list[Workload]:
    wanted = [workloads] if isinstance(workloads, str | os.PathLike | Workload) else list(workloads)
    if tags := split_tags(request.tags):
        wanted += [found for found in tagged(tags) if found not in wanted]
    loading = dict(request.loading)
    name, weights = loading.pop("name", None), loading.get("weights")
    is_loaded = any(isinstance(item, Workload) for item in wanted)
    for keyword in ("preprocessing", "inputs"):
        if is_loaded and loading.get(keyword):
            raise BenchError(f"This workload is already loaded. Give the {keyword} to load_workload.")
    if weights is not None and (is_loaded or (len(wanted) != 1 and not is_trained(weights))):
        raise BenchError("--weights belongs to one workload. Give exactly one, by name or path.")
    if name is not None and len(wanted) != 1:
        raise BenchError("--name belongs to one workload. Give exactly one.")
    loaded = (
        one if isinstance(one, Workload) else load_workload(one, **loading) for one in wanted or DEFAULT_SET
    )
    return [one if name is None else renamed(one, name) for one in loaded]


def _divide(cells: Iterable[Cell], earlier: Earlier) -> tuple[dict[int, Result], dict[Device, Lane]]:
    """Splits the cells into results that an earlier run finished, and a queue of work for each device."""
    finished = {}
    lanes: dict[Device, Lane] = defaultdict(deque)
    for place, cell in enumerate(cells):
        # A batch sweep continues from its first cell, so that cell is queued even if it is finished.
        if not cell.extras.max_latency_ms and (result := earlier.finished(cell)):
            finished[place] = result
        else:
            lanes[cell.device].append((place, cell))
    return finished, lanes
