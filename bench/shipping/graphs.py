"""Implements `bench export`, which writes the graph that `bench run` would build an engine from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.agent.backends.tensorrt_settings import REWRITES
from bench.core.declaring import accepting
from bench.core.errors import BenchError
from bench.core.external import save_graph
from bench.core.files import StrPath
from bench.core.graph import Graph
from bench.core.net import DEFAULT_OPSET, Summary
from bench.core.options import QUANTIZED, BuildOptions, QuantizationOptions, require_choice
from bench.core.progress import Progress
from bench.devices.config import Device, find_device
from bench.devices.connection import Connection
from bench.precision.ports import halved_sides
from bench.precision.quantize import Target
from bench.results.schema import Quantization
from bench.running.plan import plan_cells
from bench.running.request import Request
from bench.running.shipment import NothingToQuantize, Wanted, prepare_graph
from bench.runtimes.settings import configured
from bench.runtimes.support import why_unsupported
from bench.workloads.loading import Loadable, loaded_with
from bench.workloads.workload import Workload

# The forms of a quantised graph, for a runtime that is not at hand.
TARGETS: dict[str, Target] = {"cpu": "cpu", "tensorrt": "flags", "tensorrt-11": "typed"}


@dataclass(frozen=True)
class Exported:
    path: Path
    precision: str
    target: str | None  # a key of TARGETS, if the graph is quantised
    quantization: Quantization | None
    warnings: list[str]


@accepting(BuildOptions, QuantizationOptions)
def export(
    workload: Loadable | Workload,
    path: StrPath,
    *,
    precision: str = "fp32",
    batch: int | None = None,
    opset: int = DEFAULT_OPSET,
    device: str | None = None,
    target: str | None = None,
    data: StrPath | None = None,
    task: str | None = None,
    limit: int | None = None,
    progress: Progress = lambda done, total: None,
    **keywords: Any,
) -> Exported:
    """Writes a workload as an ONNX file, in the form that `device` takes or that `target` names."""
    net, file = loaded_with(workload, ()), Path(path)
    if device and target:
        raise BenchError("--device and --target both say which runtime the graph is for. Keep one.")
    if target:
        require_choice("target", target := target.lower(), tuple(TARGETS))
    summary = net.summary(batch)
    given = keywords | {"batches": summary.batch, "data": data, "task": task, "limit": limit}
    request = Request.of(precision, {}, given)
    # With no device, the keys of --option are TensorRT's, the only ones that change a graph.
    (chosen,), build = configured([find_device(device) if device else Device("export")], request.build)
    if precision == "fp32" and not (device or build.rewrites or halved_sides(build.chosen)):
        net.export(file, batch, opset)
        return Exported(file, summary.stored_precision or precision, None, None, list(summary.warnings))
    net.require_other_file(file)
    (cell,) = plan_cells(net, [chosen], replace(request, build=build))
    wanted = _wanted(cell.built_as, chosen if device else None, target, opset)
    try:
        graph, shipment = prepare_graph(cell, wanted, progress)
    except NothingToQuantize as error:
        raise BenchError(f"{net.name}: {error}. Export it in another precision.") from None
    save_graph(_with_own_outputs(graph, cell.summary), file)
    rounding = shipment.quantized
    form = next(name for name, own in TARGETS.items() if own == wanted.target) if rounding else None
    warnings = [*summary.warnings, *cell.warnings, *filter(None, [shipment.warning])]
    for name, scale in shipment.input_scales.items():
        warnings.append(f'The input "{name}" is INT8. Divide its values by {scale:.9g} and round them.')
    if wanted.rounds_itself and precision in ("fp16", "bf16"):
        warnings.append(f"The graph is in fp32, because that runtime rounds to {precision} itself.")
    return Exported(file, cell.precision, form, rounding.facts if rounding else None, warnings)


def _wanted(precision: str, device: Device | None, target: str | None, opset: int) -> Wanted:
    if target or not (device or precision in QUANTIZED):
        rewrites = REWRITES if target and TARGETS[target] != "cpu" else ()
        return Wanted(opset=opset, target=TARGETS[target] if target else Wanted.target, rewrites=rewrites)
    with Connection(asked := device or find_device("local")) as connection:
        found = connection.description
    reason = "it takes no ONNX graph" if found.opset is None else why_unsupported(precision, asked, found)
    if reason:
        remedy = f"Choose another --device, or one of --target {', '.join(TARGETS)}"
        raise BenchError(f'Device "{asked.name}": {reason}. {remedy}.')
    return Wanted.by(found)


def _with_own_outputs(graph: Graph, summary: Summary) -> Graph:
    """Returns the graph without the outputs, such as logits, that bench adds for its check."""
    source = graph.skeleton.graph
    own = [value for value in source.output if value.name in summary.outputs]
    return graph.with_ports(source.input, own).rewritten(source.node, graph.weights)
