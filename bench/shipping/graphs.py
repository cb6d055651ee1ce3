"""Implements `bench export`, which writes the graph that `bench run` would build an engine from."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.agent.backends.tensorrt_settings import REWRITES
from bench.calibration.simulation import REFERENCE, Simulation
from bench.check.answers import NothingLeft
from bench.core.declaring import accepting
from bench.core.errors import BenchError
from bench.core.files import StrPath
from bench.core.graph import Graph
from bench.core.net import DEFAULT_OPSET, Summary
from bench.core.options import QUANTIZED, BuildOptions, QuantizationOptions, require_choice
from bench.core.ownership import require_no_input
from bench.core.progress import Progress
from bench.devices.config import Device, find_device
from bench.devices.connection import Connection
from bench.frontends.onnx.probe import Probe
from bench.precision.ports import halved_sides
from bench.precision.quantize import Target
from bench.results.evidence import Records, evidence_for
from bench.results.objections import overruled
from bench.results.schema import Accuracy, DataScores, Quantization, Result
from bench.results.store import Sources, results_beside
from bench.running import outcome
from bench.running.data_pass import why_unproven
from bench.running.plan import Cell, plan_cells
from bench.running.request import Request
from bench.running.scoring import scored
from bench.running.shipment import NothingToQuantize, Quantized, Wanted, prepare_graph, simulated_pair
from bench.runtimes.settings import configured
from bench.runtimes.support import why_unsupported
from bench.workloads.loading import Loadable, load_workload, loaded_with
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
    scores: DataScores | None = None  # of a quantised graph, in exact arithmetic on the host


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
    weights: StrPath | None = None,
    force: bool = False,
    results: Sources | None = None,
    **keywords: Any,
) -> Exported:
    """Writes a workload as an ONNX file, in the form that `device` takes or that `target` names.

    A quantised graph is scored on the host first. That score and `results` are the evidence, and any
    objection raises an error unless `force` is set.
    """
    if weights is not None and isinstance(workload, Workload):
        raise BenchError("This workload is already loaded. Give the weights to load_workload.")
    net = loaded_with(workload if weights is None else load_workload(workload, weights), ())
    file, warnings = Path(path), list[str]()
    if device and target:
        raise BenchError("--device and --target both say which runtime the graph is for. Keep one.")
    if target:
        require_choice("target", target := target.lower(), tuple(TARGETS))
    summary = net.summary(batch)
    given = keywords | {"batches": summary.batch, "data": data, "task": task, "limit": limit}
    request = Request.of(precision, {}, given)
    # With no device, the keys of --option are TensorRT's, the only ones that change a graph.
    (chosen,), build = configured([find_device(device) if device else Device("export")], request.build)
    _require_no_input(file, net, request)
    others, unread = results_beside(None, results)
    records = Records(others)

    def require_no_objection(result: Result) -> None:
        objections = evidence_for(result, records).objections_to_shipping(request.quantization.max_drop)
        warnings.extend(overruled(f"{net.name}: its graph", objections, unread, force))

    plain = Cell(net, chosen, build.at(summary.stored_precision or precision), summary.batch, summary)
    if precision == "fp32" and not (device or build.rewrites or halved_sides(build.chosen)):
        require_no_objection(_unmeasured(plain))
        net.export(file, batch, opset)
        return Exported(file, plain.precision, None, None, [*summary.warnings, *warnings])
    (cell,) = plan_cells(net, [chosen], replace(request, build=build))
    wanted = _wanted(cell.built_as, chosen if device else None, target, opset)
    if net.is_seeded and not force:  # before a calibration that may take minutes
        require_no_objection(_unmeasured(plain))
    try:
        graph, shipment = prepare_graph(cell, wanted, progress)
    except NothingToQuantize as error:
        raise BenchError(f"{net.name}: {error}. Export it in another precision.") from None
    rounding = shipment.quantized
    result = _simulated(cell, rounding) if rounding else _unmeasured(cell)
    require_no_objection(result)
    net.save(_with_own_outputs(graph, cell.summary), file)
    form = next(name for name, own in TARGETS.items() if own == wanted.target) if rounding else None
    warnings += [*summary.warnings, *cell.warnings, *filter(None, [shipment.warning])]
    for name, scale in shipment.input_scales.items():
        warnings.append(f'The input "{name}" is INT8. Divide its values by {scale:.9g} and round them.')
    if wanted.rounds_itself and precision in ("fp16", "bf16"):
        warnings.append(f"The graph is in fp32, because that runtime rounds to {precision} itself.")
    return Exported(file, cell.precision, form, result.quantization, warnings, result.real_scores)


def _require_no_input(file: Path, net: Workload, request: Request) -> None:
    sets = [path for path in (request.data, request.quantization.calibration) if path]
    # Any file in a set's folder may be one of its items, lists or labels, unless it is a graph.
    folders = (path if path.is_dir() else path.parent for path in sets)
    is_among_items = any(file.resolve().is_relative_to(folder.resolve()) for folder in folders)
    require_no_input(
        file, [*net.files, *sets, file if is_among_items and file.suffix.lower() != ".onnx" else None]
    )


def _unmeasured(cell: Cell) -> Result:
    """Stands for the graph in the evidence. It is never stored, and it makes up for no failure."""
    return replace(outcome.blank_result(cell, None), accuracy=Accuracy("pass"))


def _simulated(cell: Cell, rounding: Quantized) -> Result:
    result = replace(_unmeasured(cell), quantization=rounding.facts)
    if (task := cell.task or cell.held_out) and not cell.workload.is_seeded:
        batch = cell.workload.default_batch()
        exact, rounded = simulated_pair(cell, rounding, batch)
        with suppress(NothingLeft):
            simulation = Simulation(exact, task, batch, lambda: None, rounding.digests)
            answers = simulation.answers(Probe(rounded))
            result = scored(result, task, answers, REFERENCE, simulation.reference, is_held_out=not cell.task)
    return outcome.unchecked(result, why) if (why := why_unproven(cell, result)) else result


def _wanted(precision: str, device: Device | None, target: str | None, opset: int) -> Wanted:
    if target == "cpu":  # which may be one whose sums of full 8-bit products saturate
        return Wanted(opset=opset, target="cpu", weight_bits=7 if precision == "int8" else 8)
    if target:
        return Wanted(opset=opset, target=TARGETS[target], rewrites=REWRITES)
    if not (device or precision in QUANTIZED):
        return Wanted(opset=opset)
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
