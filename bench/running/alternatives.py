"""Records which other flags a cell could have obeyed, so that `bench explain` needs no device or network."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bench.core.errors import BenchError
from bench.core.options import GELU, PIXELS, QUANTIZED, TOP_K
from bench.core.sizes import larger_batch
from bench.data.picture_steps import with_fast_resize
from bench.devices.link import AgentError
from bench.devices.replies import Lacking
from bench.frontends.onnx.probe import ProbeError
from bench.precision.targets import ONNX
from bench.results.schema import Result
from bench.running.planned_cell import Cell
from bench.running.testbed import Testbed

_MOST_ITEMS = 128  # a batch beyond this seldom gains, and may not fit


def with_alternatives(results: list[Result], cell: Cell, bed: Testbed) -> list[Result]:
    if any(result.status != "ok" for result in results):
        return results
    found = [*_of_the_device(cell, bed)]
    if not cell.workload.engine:
        found += _precisions(cell, bed)
    if not (cell.workload.engine or cell.workload.generates):
        found += _settings(cell, bed, results[0])
        found += _of_the_steps(cell, bed)
        with suppress(BenchError, MemoryError, ProbeError):  # advice is never worth a finished result
            found += _of_the_graph(cell, bed)
    return [replace(result, alternatives=found) for result in results]


def _of_the_device(cell: Cell, bed: Testbed) -> Iterator[str]:
    device, is_one_pass = bed.device, not cell.workload.generates
    flags = {
        "--profile": device.has_profiler and is_one_pass,
        "--streams": device.has_streams and is_one_pass,
        "--effort": "effort" in device.options and not cell.workload.engine,
    }
    return (flag for flag, is_obeyed in flags.items() if is_obeyed)


def _precisions(cell: Cell, bed: Testbed) -> Iterator[str]:
    device, generates = bed.device, cell.workload.generates
    for precision in device.generation_precisions if generates else device.precisions:
        needs_a_graph = precision in QUANTIZED and not generates
        if precision == cell.precision or (needs_a_graph and not cell.workload.has_graph):
            continue
        other = replace(cell, options=cell.options.at(precision))
        if not (cell.summary.stored_precision or other.why_unsupported(device)):
            yield f"--{precision}"


def _settings(cell: Cell, bed: Testbed, result: Result) -> Iterator[str]:
    entries = dict.fromkeys(entry for tuning in bed.device.tunings for entry in tuning.split())
    if not any(spec.dtype == "float32" for spec in cell.summary.inputs.values()):
        entries.pop("input_type=fp16", None)
    first = next((layer for layer in result.layers or () if layer.computes), None)
    if not (first and first.precision == "int8" and len(cell.summary.inputs) == 1):
        entries.pop("input_type=int8", None)
    for entry in entries:
        key, _, value = entry.partition("=")
        other = replace(cell, options=cell.options.with_settings(cell.options.chosen | {key: value}))
        if key not in (*cell.options.chosen, *bed.device.refusals) and not other.why_unsupported(bed.device):
            yield f"--option {entry}"


def _of_the_steps(cell: Cell, bed: Testbed) -> Iterator[str]:
    if not cell.steps:
        return
    for step in (PIXELS, TOP_K):
        other = replace(cell, options=replace(cell.options, in_engine=(step,)))
        if step not in cell.options.in_engine and not other.why_unsupported(bed.device):
            yield f"--in-engine {step}"
    with suppress(AgentError, BenchError):  # its steps may have no resize of Pillow's
        plan = with_fast_resize(cell.steps, cell.workload.name)
        if not bed.connection.ask(Lacking, "find_lacking", plan=plan.to_json()).needed:
            yield "--fast-resize"


def _of_the_graph(cell: Cell, bed: Testbed) -> Iterator[str]:
    workload = cell.workload
    if cell.ranges:
        return
    larger = larger_batch(cell.batch)
    may_gain = bed.device.is_accelerator and larger <= _MOST_ITEMS and not workload.given
    if may_gain and (workload.frontend.takes_any_batch or workload.nearest_batch(larger) == larger):
        yield f"--batch {larger}"
    # Trying each rewrite takes a moment, which only a run that asks why it is slow should spend.
    if cell.extras.profile:
        with bed.host.working():
            names = cell.possible_rewrites(bed.device)
        left_out = set(cell.options.rewrites_beside(bed.device.rewrites))
        if bed.device.graph == ONNX and GELU not in bed.device.rewrites:
            left_out.add(GELU)  # an approximation is offered only to a runtime that is known to gain from it
        yield from (f"--rewrite {name}" for name in names if name not in left_out)
