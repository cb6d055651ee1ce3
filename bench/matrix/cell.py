"""Carries out one cell: build, check, time, and check what the timed runs left."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from bench import __version__
from bench.accuracy.reference import Reference, References
from bench.accuracy.verdict import TOLERANCES, judge
from bench.agent.wire import Fields
from bench.devices.connection import Connection, Description
from bench.devices.link import AgentError
from bench.errors import BenchError
from bench.frontends.base import NotInCaffe
from bench.graph import Array
from bench.matrix.plan import Cell
from bench.precision import at_precision
from bench.precision.half import has_half_nodes
from bench.results.schema import (
    Accuracy,
    BackendFacts,
    DeviceFacts,
    EngineFacts,
    Result,
    Timing,
    WorkloadFacts,
)
from bench.workloads.workload import Workload

TIME_CAP_SECONDS = 2.0
Announce = Callable[[str], None]


def run_cell(cell: Cell, connection: Connection, references: References, announce: Announce) -> Result:
    found = connection.description
    result = _blank_result(cell, found)
    if cell.precision not in found.precisions:
        reason = f"{found.backend} has no fast {cell.precision} on this {found.kind.upper()}"
        return replace(result, status="unsupported", reason=reason)
    try:
        result = _build(result, cell, connection, announce)
        announce("checking")
        reference = references.get(cell.workload, cell.batch)
        result = _warned(result, reference.warning)
        result = _checked(result, cell, connection.infer(cell.workload.inputs(cell.batch)), reference)
        if result.status == "ok":
            announce("timing")
            figures, outputs = connection.time(TIME_CAP_SECONDS)
            result = _checked(result, cell, outputs, reference)
            result = _timed(result, figures) if result.status == "ok" else result
        connection.release()
    except NotInCaffe as error:
        return replace(result, status="unsupported", reason=str(error))
    except (AgentError, BenchError, MemoryError) as error:
        return replace(
            result, status="failed", reason=str(error) or "the host ran out of memory", timing=Timing()
        )
    return result


def _blank_result(cell: Cell, found: Description) -> Result:
    workload, summary = cell.workload, cell.summary
    return Result(
        status="ok",
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        command=cell.command,
        bench_version=__version__,
        workload=WorkloadFacts(
            name=workload.name,
            format=workload.frontend.format,
            weights=_weights_label(workload),
            parameters=summary.parameters,
            macs=summary.macs,
            inputs={name: list(spec.shape) for name, spec in summary.inputs.items()},
            outputs={name: list(shape) for name, shape in summary.outputs.items()},
        ),
        device=DeviceFacts(cell.device.name, found.hardware, found.kind, found.machine),
        backend=BackendFacts(found.backend, found.version, found.details),
        precision=cell.precision,
        batch=cell.batch,
        effort=cell.effort,
        warnings=[*found.notes, *summary.warnings],
    )


def _weights_label(workload: Workload) -> str:
    if workload.weights:
        return workload.weights.name
    return "seeded" if workload.is_seeded else "embedded"


def _warned(result: Result, warning: str | None) -> Result:
    return replace(result, warnings=list(dict.fromkeys(filter(None, [*result.warnings, warning]))))


def _build(result: Result, cell: Cell, connection: Connection, announce: Announce) -> Result:
    announce("importing")
    frontend, found = cell.workload.frontend, connection.description
    if found.opset is None:
        facts = connection.build_caffe(frontend.caffe_program(cell.batch))
    else:
        graph = at_precision(frontend.graph(cell.batch, found.opset, logits=True), cell.precision)
        if cell.precision == "fp16" and not has_half_nodes(graph):
            result = _warned(
                result, "The fp16 pass leaves every layer of this net as it is. Compare with fp32."
            )
        digest = graph.sha256()
        result = replace(result, workload=replace(result.workload, graph_sha256=digest))
        recipe = {"graph_sha256": digest, "precision": cell.precision, "effort": cell.effort}
        announce("building")
        facts = connection.load(**recipe) or connection.build(graph, **recipe)
    if cell.effort != "default" and found.details.get("has_builder_levels") is False:
        result = _warned(
            result, f"TensorRT {found.version} has no builder levels, so --effort changed nothing."
        )
    result = _warned(result, facts.pop("warning", None))
    if "build_seconds" in facts:
        facts["build_seconds"] = round(facts["build_seconds"], 2)
    return replace(result, engine=EngineFacts(**facts))


def _checked(result: Result, cell: Cell, outputs: dict[str, Array], reference: Reference) -> Result:
    if reference.source is None:
        return result
    indices = cell.summary.index_outputs
    judgement = judge(outputs, reference.outputs, result.precision, reference.ignores_input, indices)
    tolerance = TOLERANCES[result.precision]
    accuracy = Accuracy(judgement.verdict, reference.source, judgement.error, tolerance, judgement.errors)
    result = replace(result, accuracy=accuracy)
    if judgement.verdict == "fail":
        return replace(
            result, status="failed", reason=f"the check against {reference.source} failed: {judgement.reason}"
        )
    if judgement.verdict == "vacuous":
        return _warned(
            result, f"The check proves nothing: {judgement.reason}. Use trained or seeded weights."
        )
    return result


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _timed(result: Result, figures: Fields) -> Result:
    interval, end_to_end = figures["interval_ms"], figures.get("end_to_end_ms")
    timing = Timing(
        median_ms=_rounded(figures["median_ms"]),
        throughput=_rounded(1000 * result.batch / figures["sustained_ms"]),
        end_to_end_ms=end_to_end and _rounded(end_to_end),
        interval_ms=interval and list(map(_rounded, interval)),
        stopped="converged" if figures["converged"] else "cap",
        method=figures["method"],
        samples_ms=list(map(_rounded, figures["samples_ms"])),
    )
    if not figures["converged"]:
        result = _warned(
            result, "The median was not within ±0.5% at the time cap. Stop other work and pin the clocks."
        )
    if figures.get("launch_bound"):
        remedy = (
            "Use a larger batch" if "graph" in figures["method"] else "Use a larger batch, or cuda-bindings"
        )
        result = _warned(result, f"The GPU waits for the host to launch its kernels. {remedy}.")
    return replace(result, timing=timing)
