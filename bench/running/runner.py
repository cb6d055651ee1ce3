"""Runs every combination of the requested workloads, precisions, batch sizes and devices."""

import inspect
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.core.declaring import accepting, declared
from bench.core.errors import BenchError
from bench.core.files import StrPath
from bench.core.given import InputValues
from bench.core.sizes import NamedSizes, combinations_of
from bench.data.named import shapes_in
from bench.data.recipe import Changes
from bench.devices.config import Device, find_device
from bench.frontends.base import InputShapes
from bench.frontends.torch.naming import is_module
from bench.results.schema import Result
from bench.results.store import prepare_folder
from bench.running.fleet import Fleet, Lane
from bench.running.observer import Observer
from bench.running.plan import Cell, plan_cells
from bench.running.request import GROUPS, Request
from bench.running.resume import Earlier
from bench.runtimes.settings import configured
from bench.workloads.catalog import DEFAULT_SET
from bench.workloads.loading import Asked, Loadable, load, require_sizes
from bench.workloads.locating import is_seeded, is_trained
from bench.workloads.naming import renamed, told_apart
from bench.workloads.tags import split_tags, tagged
from bench.workloads.workload import Workload, checked_batch

Workloads = Any  # a Workload, whatever `load_workload` takes, or several of these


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
    dims: NamedSizes = (),
    preprocess: StrPath | None = None,
    reference: Loadable = None,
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
        "dims": dims,
        "preprocess": preprocess,
        "reference": reference,
    }
    return carry_out(Request.of(precisions, loading, keywords), workloads, observer or Observer())


def carry_out(request: Request, workloads: Workloads, observer: Observer) -> list[Result]:
    request, cells = planned_cells(request, workloads)
    earlier = Earlier.in_folder(request.out) if request.resume else Earlier()
    results, lanes = _divide(cells, earlier)
    if request.resume:
        observer.resumed(len(results))
    if request.extras.save_outputs:
        prepare_folder(request.extras.save_outputs, "--save-outputs")
    fleet = Fleet(request.out, observer, earlier, request.label)
    results |= fleet.run(lanes)
    return [
        result
        for place in sorted(results)
        for result in sorted([results[place], *fleet.swept.get(place, ())], key=lambda result: result.batch)
    ]


def request_of(precisions: Iterable[str], **keywords: Any) -> Request:
    """Returns the request that `run` would make of these keywords."""
    inspect.signature(run).bind(**keywords)
    declared_keywords = {keyword for group in GROUPS for keyword, _, _ in declared(group)}
    loading = {keyword: value for keyword, value in keywords.items() if keyword not in declared_keywords}
    return Request.of(precisions, loading, keywords)


def planned_cells(request: Request, workloads: Workloads) -> tuple[Request, Iterator[Cell]]:
    """Returns the request with its settings checked against its devices, and its cells."""
    for batch in request.batches:
        checked_batch(batch)
    found = map(find_device, request.devices or ["local"])
    devices = [replace(device, **request.device_settings) for device in dict.fromkeys(found)]
    devices, build = configured(devices, request.build)
    request = replace(request, build=build)
    return request, (
        cell for each in _loaded(request, workloads) for cell in plan_cells(each, devices, request)
    )


def _loaded(request: Request, workloads: Workloads) -> list[Workload]:
    is_one = isinstance(workloads, str | os.PathLike | Workload) or is_module(workloads)
    wanted = [workloads] if is_one else list(workloads)
    if tags := split_tags(request.tags):
        wanted += [found for found in tagged(tags) if found not in wanted]
    loading = dict(request.loading)
    name, weights = loading.pop("name", None), loading.get("weights")
    combinations = combinations_of(loading.pop("dims", ()))
    is_loaded = any(isinstance(item, Workload) for item in wanted)
    for keyword in ("preprocessing", "inputs", "preprocess", "reference"):
        if is_loaded and loading.get(keyword):
            raise BenchError(f"This workload is already loaded. Give the {keyword} to load_workload.")
    is_a_keyword = is_trained(weights) or is_seeded(weights)
    if weights is not None and (is_loaded or (len(wanted) != 1 and not is_a_keyword)):
        raise BenchError("--weights belongs to one workload. Give exactly one, by name or path.")
    if name is not None and len(wanted) != 1:
        raise BenchError("--name belongs to one workload. Give exactly one.")
    asked = Asked(**loading, name=name, task=request.task)
    with suppress(BenchError):  # a plugin's task may read the file, and any other task says what is wrong
        asked = replace(asked, data_shapes=shapes_in(request.data or Path()))
    loaded = [
        one if isinstance(one, Workload) else load(one, asked, combinations[0])
        for one in wanted or DEFAULT_SET
    ]
    require_sizes(combinations[0], loaded)
    sized: list[Workload] = []
    for one in told_apart([renamed(one, name) if is_loaded and name is not None else one for one in loaded]):
        # A workload that lacks a size is measured once, whatever the values of that size.
        own = (
            {key: size for key, size in dims.items() if key in one.frontend.size_names}
            for dims in combinations
        )
        sized += (one.with_dims(dict(dims)) for dims in dict.fromkeys(tuple(dims.items()) for dims in own))
    return sized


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
    return finished, {device: _largest_first(lane) for device, lane in lanes.items()}


def _largest_first(lane: Lane) -> Lane:
    """Puts first the largest batch size of each workload whose other batch sizes take its scores."""
    ordered: Lane = deque()
    for _, own in groupby(lane, key=lambda entry: id(entry[1].workload)):
        ordered += sorted(own, key=lambda entry: -entry[1].batch * entry[1].shares_scores)
    return ordered
