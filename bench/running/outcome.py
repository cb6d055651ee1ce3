"""Writes what is learned about a cell into its result."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from statistics import median

from bench import __version__
from bench.agent.wire import Fields
from bench.check.reference import Reference
from bench.check.rounding import Allowance
from bench.check.selected import Selected
from bench.check.verdict import TOLERANCES
from bench.core.drawing import described
from bench.core.graph import Array
from bench.devices.advice import advice
from bench.devices.connection import Description
from bench.devices.replies import StreamFigures
from bench.results.evidence import LARGE_ERROR
from bench.results.schema import (
    FALLBACK,
    SEEDED,
    UNKNOWN,
    Accuracy,
    BackendFacts,
    Build,
    Builds,
    DeviceFacts,
    EngineFacts,
    PackageFacts,
    PublishedFacts,
    Result,
    Streams,
    Telemetry,
    Timing,
    WorkloadFacts,
)
from bench.running.noise import doubts
from bench.running.plan import Cell
from bench.workloads.workload import Workload

_DIAGNOSE = "`bench diagnose`, with the same options, finds the layer."
_BUILT_ELSEWHERE = (
    "Check that --reference is what the engine was built from, and give its precision, such as --fp16. "
    "TensorRT's own default is --tf32."
)
_AGAINST_ITSELF = (
    "This check is weak: it is ONNX Runtime against itself, so it cannot catch a wrong export. Give "
    "--reference the module that the file came from, or an .npz file of the outputs for --inputs."
)
NARROW_DOWN = (
    "To find the layer, leave some out with --keep-fp16 or --keep-fp32, or stop early with --output."
)


def blank_result(cell: Cell, found: Description | None) -> Result:
    """`found` is None for a device that never answered."""
    workload, summary, package = cell.workload, cell.summary, cell.workload.package
    device, backend = DeviceFacts(cell.device.name, UNKNOWN), BackendFacts(cell.device.backend, UNKNOWN)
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
            package=PackageFacts(package.manifest.version, package.sha256) if package else None,
            published=PublishedFacts(**vars(workload.published)) if workload.published else None,
            net_sha256=workload.net_sha256,
            input_values=described(summary.inputs) or None,
            inputs_sha256=workload.inputs_sha256,
            batch_axes={name: s.batch_axis for name, s in summary.inputs.items() if s.batch_axis != 0}
            or None,
            dims=dict(workload.options.dims) or None,
            task=workload.card.task,
            seeded_on_request=workload.is_seeded_on_request or None,
        ),
        device=device,
        backend=backend,
        precision=cell.precision,
        batch=cell.batch,
        effort=cell.options.effort,
        keep_fp32=list(cell.options.keep_fp32) or None,
        options=cell.options.further or None,
        max_latency_ms=cell.extras.max_latency_ms,
        warnings=[*(found.notes if found else ()), *workload.warnings(cell.batch), *cell.warnings],
        drop_limit=cell.drop_limit,
        telemetry=Telemetry(),
        engine=EngineFacts(built_elsewhere=workload.engine.path.name if workload.engine else None),
        threads=cell.options.threads or backend.details.get("threads"),
    )


def _weights_label(workload: Workload) -> str:
    if workload.weights:
        return workload.weights.name
    is_published = workload.source and workload.source.is_trained and workload.frontend.gets_its_own_weights
    return SEEDED if workload.is_seeded else "trained" if is_published else "embedded"


def failed(result: Result, reason: str) -> Result:
    """Returns the result marked as failed, with all of its timings and telemetry removed."""
    layers = result.layers and [replace(layer, ms=None) for layer in result.layers]
    return replace(
        result,
        status="failed",
        reason=reason,
        timing=Timing(),
        telemetry=Telemetry(),
        builds=None,
        streams=None,
        scenarios=None,
        layers=layers,
    )


def warned(result: Result, *warnings: str | None) -> Result:
    return replace(result, warnings=list(dict.fromkeys(filter(None, [*result.warnings, *warnings]))))


def unchecked(result: Result, why: str) -> Result:
    """Takes back a pass that the evidence does not support. The timing stays, and the cause leads."""
    if result.outcome != "pass":
        return result
    warnings = [f"This result is unchecked, because {why}.", *result.warnings]
    return replace(result, warnings=warnings, accuracy=replace(result.accuracy, verdict="unchecked"))


def built(result: Result, facts: Fields, sent_bytes: int) -> Result:
    seconds, dla = facts.get("build_seconds"), facts.get("dla_layers")
    result = warned(result, facts.get("warning"))
    if dla and dla[0] < dla[1]:
        result = warned(result, f"The DLA can take {dla[0]} of {dla[1]} layers. The rest ran on the GPU.")
    threads, cores = facts.get("threads", result.threads), result.device.details.get("cores")
    if result.threads and cores and result.threads > cores:
        taken = f", and the runtime took only {threads}" if threads != result.threads else ""
        result = warned(result, f"--threads {result.threads} is more than the device's {cores} cores{taken}.")
    engine = replace(
        result.engine,
        bytes=facts["bytes"],
        sha256=facts.get("sha256"),
        build_seconds=seconds and round(seconds, 2),
        cached=facts["cached"],
        sent_bytes=sent_bytes,
        dla_layers=dla and list(dla),
        file_type=facts.get("file_type"),
    )
    return replace(result, engine=engine, threads=threads)


def checked(
    result: Result,
    cell: Cell,
    outputs: dict[str, Array],
    reference: Reference,
    allowance: Allowance,
) -> Result:
    if reference.source is None:
        return result
    indices, tolerance = cell.summary.index_outputs, allowance.tolerance
    judgement = allowance.judge(outputs, reference.outputs, cell.built_as, reference.ignores_input, indices)
    accuracy = Accuracy(judgement.verdict, reference.source, judgement.error, tolerance, judgement.errors)
    result = replace(result, accuracy=replace(accuracy, saved_outputs=result.accuracy.saved_outputs))
    if reference.source == result.backend.name == cell.workload.frontend.reference_name == FALLBACK:
        result = warned(result, _AGAINST_ITSELF)
    if result.quantization:
        result = replace(
            result, quantization=replace(result.quantization, rounding_error=allowance.rounding_error)
        )
    if judgement.verdict == "fail":
        remedy = _DIAGNOSE if cell.summary.stored_precision else _remedy(allowance)
        remedy = _BUILT_ELSEWHERE if cell.workload.engine else remedy
        return failed(
            result,
            f"the check against {reference.source} failed: {judgement.reason}. {remedy}",
        )
    if judgement.verdict == "vacuous":
        return warned(result, f"The check proves nothing: {judgement.reason}. Use trained or seeded weights.")
    if (judgement.error or 0) > LARGE_ERROR:
        result = warned(
            result,
            f"Its outputs are off by {judgement.error:.2g}. Rounding explains that, but it can change "
            "answers. Score it with --data, or leave more layers unquantised with --max-error 0.1.",
        )
    return (
        _with_selected(result, cell, outputs, allowance.selected, tolerance) if allowance.selected else result
    )


def _with_selected(
    result: Result, cell: Cell, outputs: dict[str, Array], selected: Selected, tolerance: float
) -> Result:
    note = f"What {selected.node} selects depends on the data, so the check is of the tensors before it."
    if not (doubt := selected.doubt(outputs, cell.built_as, tolerance)):
        return warned(result, note)
    why = f"after that step its outputs are not what those tensors lead to: {doubt}"
    return unchecked(warned(result, note), why)


def _remedy(allowance: Allowance) -> str:
    if (error := allowance.rounding_error) is None:
        return _DIAGNOSE
    if allowance.tolerance < TOLERANCES["int8"]:
        return f"Rounding explains only {error:.2g} of it. {NARROW_DOWN}"
    return f"Rounding alone is off by {error:.2g}. Try another --calibrator, or --max-error 0.1."


def rounded(value: float, digits: int = 6) -> float:
    return float(f"{value:.{digits}g}")


def timed(result: Result, figures: Fields, telemetry_of: str | None = None) -> Result:
    interval, end_to_end = figures["interval_ms"], figures["end_to_end_ms"]
    timing = Timing(
        median_ms=rounded(figures["median_ms"]),
        throughput=rounded(1000 * result.batch / figures["sustained_ms"]),
        end_to_end_ms=end_to_end and rounded(end_to_end),
        interval_ms=interval and list(map(rounded, interval)),
        stopped="converged" if figures["converged"] else "cap",
        method=figures["method"],
        samples_ms=list(map(rounded, figures["samples_ms"])),
        settled_seconds=figures.get("seconds") and rounded(figures["seconds"], 3),
        process_medians_ms=list(map(rounded, figures.get("process_medians_ms", ()))) or None,
    )
    result = warned(result, *doubts(timing, figures, result.device.kind))
    result = _with_costs(result, figures)
    if remedy := figures["launch_remedy"]:
        result = warned(result, f"The GPU waits for the host to launch its kernels. {remedy}.")
    if figures.get("after_a_build"):
        result = warned(
            result,
            "The engine could not be read back from the device's cache, so it was timed in a process that "
            "had run the builder. That can make it 5% slower. See `bench doctor`.",
        )
    readings: Fields = {
        name: rounded(value, 5) if isinstance(value, float) else value
        for name, value in figures["telemetry"].items()
    }
    telemetry = Telemetry(**readings)
    result = warned(result, *advice(telemetry, telemetry_of).values())
    return replace(result, timing=timing, telemetry=telemetry)


def _with_costs(result: Result, figures: Fields) -> Result:
    load, first, fallen = (figures.get(name) for name in ("load_seconds", "first_inference_ms", "cpu_nodes"))
    engine = replace(
        result.engine,
        memory_bytes=figures.get("memory_bytes"),
        load_seconds=load and rounded(load, 4),
        first_inference_ms=first and rounded(first, 4),
        cpu_nodes=fallen and list(fallen),
    )
    if fallen and fallen[0]:
        provider = result.backend.details.get("provider", "the provider")
        result = warned(result, f"{fallen[0]:,} of {fallen[1]:,} nodes fell back from {provider} to the CPU.")
    return replace(result, engine=engine)


def rebuilt(results: Sequence[Result]) -> Result:
    """Returns the first build's result, with each build's figures and the spread of their latencies."""
    engines = [
        Build(
            r.engine.sha256,
            r.engine.build_seconds,
            r.timing.median_ms or 0,
            r.timing.throughput or 0,
            r.accuracy.error,
        )
        for r in results
    ]
    medians = [engine.median_ms for engine in engines]
    spread = (max(medians) - min(medians)) / (median(medians) or 1)
    return replace(results[0], builds=Builds(engines, rounded(spread, 3)))


def streamed(result: Result, count: int, figures: StreamFigures) -> Result:
    found = Streams(count, rounded(1000 * result.batch / figures.sustained_ms), rounded(figures.median_ms))
    return replace(result, streams=[*(result.streams or ()), found])
