"""Implements `bench export`, which writes the graph that `bench run` would build an engine from."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from bench.agent.backends.tensorrt_settings import REWRITES
from bench.calibration.simulation import REFERENCE, Simulation
from bench.check.answers import NothingLeft
from bench.converters.base import Converted, NotConvertible
from bench.converters.graphs import simulated_pair, with_its_graph
from bench.core.errors import BenchError
from bench.core.files import StrPath, require_no_input
from bench.core.graph import Graph
from bench.core.keywords import accepting, require_choice
from bench.core.net import DEFAULT_OPSET, Summary
from bench.core.notices import Warn
from bench.core.options import (
    NO_REWRITES,
    QUANTIZED,
    REWRITES_BY_FORMAT,
    BuildOptions,
    LoadOptions,
    QuantizationOptions,
)
from bench.core.progress import Progress
from bench.core.sizes import is_a_range, range_in
from bench.devices.config import Device, find_device
from bench.devices.connection import Connection
from bench.frontends.onnx.probe import Probe
from bench.precision.edges import TOP_CLASSES, TOP_SCORES
from bench.precision.quantize import QuantizedAs
from bench.precision.targets import Target, halved_sides
from bench.results.evidence import Records, evidence_for
from bench.results.objections import overruled
from bench.results.schema import Accuracy, DataScores, Quantization, Result
from bench.results.store import Sources, results_beside
from bench.running.checking import unless_unproven
from bench.running.outcome import blank_result, unchecked
from bench.running.plan import plan_cells
from bench.running.planned_cell import Cell
from bench.running.scoring import scored
from bench.runtimes.support import configured, why_unsupported
from bench.study.model import Study
from bench.workloads.loading import Loadable, loaded_with
from bench.workloads.workload import Workload

# The forms of a quantised graph, for a runtime that is not at hand.
TARGETS: dict[str, QuantizedAs] = {"cpu": "cpu", "tensorrt": "flags", "tensorrt-11": "typed"}
_TARGET_NAMES = {form: name for name, form in TARGETS.items()}


@dataclass(frozen=True)
class Exported:
    path: Path
    precision: str
    target: str | None  # a key of TARGETS, if the graph is quantised
    quantization: Quantization | None
    warnings: list[str]
    scores: DataScores | None = None  # of a quantised graph, in exact arithmetic on the host
    is_seeded: bool = False


@accepting(
    Study.declared("data", "limit"),
    LoadOptions.declared(),
    BuildOptions.declared(),
    QuantizationOptions.declared(),
)
def export(
    workload: Loadable | Workload,
    path: StrPath,
    *,
    precision: str = "fp32",
    batch: int | str | None = None,
    opset: int = DEFAULT_OPSET,
    device: str | None = None,
    target: str | None = None,
    progress: Progress = lambda done, total: None,
    force: bool = False,
    results: Sources | None = None,
    **keywords: Any,
) -> Exported:
    """Writes a workload as an ONNX file, in the form that `device` takes or that `target` names.

    A range in `batch` or `dims` leaves that size open. A quantised graph is scored on the host first. That
    score and `results` are the evidence, and any objection raises an error unless `force` is set.
    """
    net = loaded_with(workload, keywords, takes_ranges=True)
    net.require_graph("exporting")
    file, warnings = Path(path), list[str]()
    if precision == "int4" and not net.summary().stored_precision:
        raise BenchError(
            "--int4 is for generating, and `bench export` writes one pass. To get a model that generates in "
            "4 bits, use `bench run --int4` and then `bench engine`."
        )
    if net.frontend.generator:
        warnings.append(Warn.EXPORTED_ONE_PASS())
    if device and target:
        raise BenchError("--device and --target both say which runtime the graph is for. Keep one.")
    if target:
        target = target.lower()
        require_choice("target", target, tuple(TARGETS))
    batches = range_in(batch, f'--batch "{batch}"') if isinstance(batch, str) and is_a_range(batch) else None
    size = batches.best if batches else cast(int | None, batch)
    summary = net.summary(size)
    study = Study.of(keywords | {"precisions": precision, "batches": str(batches or summary.batch)})
    # With no device, the keys of --option are TensorRT's, the only ones that change a graph.
    (chosen,), build = configured([find_device(device) if device else Device("export")], study.build)
    if unknown := set(build.rewrites) - {*REWRITES_BY_FORMAT["onnx"], NO_REWRITES}:
        raise BenchError(f"--rewrite {min(unknown)} is for PyTorch's programs, not for ONNX. Leave it out.")
    _require_no_input(file, net, study)
    others, unread = results_beside(None, results)
    records = Records(others)

    def require_no_objection(result: Result) -> None:
        objections = evidence_for(result, records).objections_to_shipping(study.quantization.max_drop)
        warnings.extend(overruled(f"{net.name}: its graph", objections, unread, force))

    plain = Cell(net, build.at(summary.stored_precision or precision), summary.batch, summary, device=chosen)
    if precision == "fp32" and not (
        device or study.range_flags or build.rewrites or build.in_engine or halved_sides(build.chosen)
    ):
        require_no_objection(_unmeasured(plain))
        net.export(file, size, opset)
        return Exported(
            file, plain.precision, None, None, [*summary.warnings, *warnings], is_seeded=net.is_seeded
        )
    (cell,) = plan_cells(net, [chosen], study.but(build=build))
    wanted = _target(cell.built_as, chosen if device else None, target, opset)
    if net.is_seeded and not force:  # before a calibration that may take minutes
        require_no_objection(_unmeasured(plain))
    try:
        converted, graph = with_its_graph(cell, wanted, progress)
    except NotConvertible as error:
        raise BenchError(f"{net.name}: {error}. Export it in another precision.") from None
    result = _simulated(cell, converted, wanted)
    require_no_objection(result)
    net.save(_with_own_outputs(graph, cell.summary), file)
    form = _TARGET_NAMES[wanted.quantized_as] if converted.scheme else None
    warnings += [*summary.warnings, *cell.warnings, *converted.warnings]
    for name, scale in converted.main.input_scales.items():
        warnings.append(Warn.INT8_INPUT(name=name, scale=scale))
    if wanted.rounds_itself and precision in ("fp16", "bf16"):
        warnings.append(Warn.ROUNDED_BY_THE_RUNTIME(precision=precision))
    return Exported(
        file, cell.precision, form, result.quantization, warnings, result.real_scores, net.is_seeded
    )


def _require_no_input(file: Path, net: Workload, study: Study) -> None:
    sets = [path for path in (study.data, study.quantization.calibration) if path]
    # Any file in a set's folder may be one of its items, lists or labels, unless it is a graph.
    folders = (path if path.is_dir() else path.parent for path in sets)
    is_among_items = any(file.resolve().is_relative_to(folder.resolve()) for folder in folders)
    require_no_input(
        file, [*net.files, *sets, file if is_among_items and file.suffix.lower() != ".onnx" else None]
    )


def _unmeasured(cell: Cell) -> Result:
    """Stands for the graph in the evidence. It is never stored, and it makes up for no failure."""
    result = replace(blank_result(cell, None), accuracy=Accuracy("pass"))
    doubts = (sized.workload.doubt(sized.batch) for sized in cell.at_each_size())
    return unchecked(result, doubt) if (doubt := next(filter(None, doubts), None)) else result


def _simulated(cell: Cell, converted: Converted, target: Target) -> Result:
    if not converted.scheme:
        return _unmeasured(cell)
    result = replace(_unmeasured(cell), quantization=converted.quantization)
    if (task := cell.task or cell.held_out) and not cell.workload.is_seeded:
        batch = cell.workload.default_batch()
        exact, rounded = simulated_pair(cell, converted.scheme, batch)
        with suppress(NothingLeft):
            simulation = Simulation(exact, task, batch, lambda: None, converted.calibrated_on)
            answers = simulation.answers(Probe(rounded))
            result = scored(result, task, answers, REFERENCE, simulation.reference, is_held_out=not cell.task)
    return unless_unproven(result, cell, target)


def _target(precision: str, device: Device | None, target: str | None, opset: int) -> Target:
    if target == "cpu":  # which may be one whose sums of full 8-bit products saturate
        return Target(opset=opset, quantized_as="cpu", weight_bits=7 if precision == "int8" else 8)
    if target:
        return Target(opset=opset, quantized_as=TARGETS[target], rewrites=REWRITES)
    if not (device or precision in QUANTIZED):
        return Target(opset=opset)
    asked = device or find_device("local")
    with Connection(asked) as connection:
        found = connection.description
    reason = "it takes no ONNX graph" if found.opset is None else why_unsupported(precision, asked, found)
    if reason:
        remedy = f"Choose another --device, or one of --target {', '.join(TARGETS)}"
        raise BenchError(f'Device "{asked.name}": {reason}. {remedy}.')
    # A file cannot tell a builder to hold layers in fp16, and attention is slower in fp32 than in INT8.
    return replace(Target.of(found), needs_fp16_tensors=False)


def _with_own_outputs(graph: Graph, summary: Summary) -> Graph:
    """Returns the graph without the outputs, such as logits, that bench adds for its check."""
    source = graph.skeleton.graph
    own = [value for value in source.output if value.name in (*summary.outputs, TOP_CLASSES, TOP_SCORES)]
    return graph.with_ports(source.input, own).rewritten(source.node, graph.weights)
