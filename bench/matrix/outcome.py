"""Writes what is learned about a cell into its result."""

from dataclasses import replace
from datetime import UTC, datetime

from bench import __version__
from bench.accuracy.reference import Reference
from bench.accuracy.verdict import TOLERANCES, judge
from bench.agent.wire import Fields
from bench.devices.advice import advice
from bench.devices.connection import Description
from bench.graph import Array
from bench.matrix.plan import Cell
from bench.results.schema import (
    Accuracy,
    BackendFacts,
    DeviceFacts,
    EngineFacts,
    Result,
    Telemetry,
    Timing,
    WorkloadFacts,
)
from bench.workloads.workload import Workload

_UNKNOWN = "unknown"
_DIAGNOSE = "`bench diagnose`, with the same options, finds the layer."


def blank_result(cell: Cell, found: Description | None) -> Result:
    """`found` is None for a device that never answered."""
    workload, summary = cell.workload, cell.summary
    device, backend = DeviceFacts(cell.device.name, _UNKNOWN), BackendFacts(cell.device.backend, _UNKNOWN)
    if found:
        device = DeviceFacts(cell.device.name, found.hardware, found.kind, found.machine)
        backend = BackendFacts(found.backend, found.version, found.details)
    return Result(
        status="ok",
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        command=cell.command,
        bench_version=__version__,
        cell_sha256=cell.sha256,
        workload=WorkloadFacts(
            name=workload.name,
            format=workload.frontend.format,
            weights=_weights_label(workload),
            parameters=summary.parameters,
            macs=summary.macs,
            inputs={name: list(spec.shape) for name, spec in summary.inputs.items()},
            outputs={name: list(shape) for name, shape in summary.outputs.items()},
            preprocessing=cell.preprocessing,
        ),
        device=device,
        backend=backend,
        precision=cell.precision,
        batch=cell.batch,
        effort=cell.effort,
        keep_fp32=list(cell.keep_fp32) or None,
        warnings=[*(found.notes if found else ()), *summary.warnings],
        telemetry=Telemetry(),
    )


def _weights_label(workload: Workload) -> str:
    if workload.weights:
        return workload.weights.name
    return "seeded" if workload.is_seeded else "embedded"


def failed(result: Result, reason: str) -> Result:
    return replace(result, status="failed", reason=reason, timing=Timing(), telemetry=Telemetry())


def warned(result: Result, *warnings: str | None) -> Result:
    return replace(result, warnings=list(dict.fromkeys(filter(None, [*result.warnings, *warnings]))))


def built(result: Result, facts: Fields, sent_bytes: int) -> Result:
    backend, seconds, dla = result.backend, facts.get("build_seconds"), facts.get("dla_layers")
    result = warned(result, facts.get("warning"))
    if result.effort != "default" and backend.details.get("has_builder_levels") is False:
        result = warned(
            result, f"TensorRT {backend.version} has no builder levels, so --effort changed nothing."
        )
    if dla and dla[0] < dla[1]:
        result = warned(result, f"The DLA can take {dla[0]} of {dla[1]} layers. The rest ran on the GPU.")
    engine = EngineFacts(
        bytes=facts["bytes"],
        sha256=facts.get("sha256"),
        build_seconds=seconds and round(seconds, 2),
        cached=facts["cached"],
        sent_bytes=sent_bytes,
        dla_layers=dla and list(dla),
    )
    return replace(result, engine=engine)


def checked(result: Result, cell: Cell, outputs: dict[str, Array], reference: Reference) -> Result:
    if reference.source is None:
        return result
    indices = cell.summary.index_outputs
    judgement = judge(outputs, reference.outputs, result.precision, reference.ignores_input, indices)
    tolerance = TOLERANCES[result.precision]
    accuracy = Accuracy(judgement.verdict, reference.source, judgement.error, tolerance, judgement.errors)
    result = replace(result, accuracy=accuracy)
    if judgement.verdict == "fail":
        return failed(result, f"the check against {reference.source} failed: {judgement.reason}. {_DIAGNOSE}")
    if judgement.verdict == "vacuous":
        return warned(result, f"The check proves nothing: {judgement.reason}. Use trained or seeded weights.")
    return result


def _rounded(value: float, digits: int = 6) -> float:
    return float(f"{value:.{digits}g}")


def timed(result: Result, figures: Fields) -> Result:
    interval, end_to_end = figures["interval_ms"], figures["end_to_end_ms"]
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
        result = warned(
            result, "The median was not within ±0.5% at the time cap. Stop other work and pin the clocks."
        )
    if figures["launch_bound"]:
        remedy = (
            "Use a larger batch" if "graph" in figures["method"] else "Use a larger batch, or cuda-bindings"
        )
        result = warned(result, f"The GPU waits for the host to launch its kernels. {remedy}.")
    readings: Fields = {
        name: _rounded(value, 5) if isinstance(value, float) else value
        for name, value in figures["telemetry"].items()
    }
    telemetry = Telemetry(**readings)
    result = warned(result, *advice(telemetry, result.device.kind or "").values())
    return replace(result, timing=timing, telemetry=telemetry)
