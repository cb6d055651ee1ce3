"""The life of a cell: it is converted, built, checked, measured and scored."""

from contextlib import suppress
from dataclasses import replace

from bench.converters.base import Converted, NotConvertible
from bench.core.errors import BenchError
from bench.devices.link import AgentError, AgentLost, UnsupportedNetwork
from bench.devices.pipe import Cancelled
from bench.frontends.base import NoProgram
from bench.frontends.onnx.probe import ProbeError
from bench.precision.targets import Target
from bench.results.schema import Result
from bench.running.alternatives import with_alternatives
from bench.running.building import build_engines, with_engines
from bench.running.checking import run_reference, start_reference, unless_unproven
from bench.running.generating import GENERATION_STAGES, start_trial
from bench.running.keeping import check_and_keep, keep_decoder_test
from bench.running.measuring import MEASUREMENTS, time_more_builds
from bench.running.observer import Stage
from bench.running.outcome import blank_result, failed, warned
from bench.running.pipeline import require_libraries, steps_to_keep
from bench.running.planned_cell import Cell
from bench.running.ranges import are_ok, check_between, each_size, score_once, time_switches
from bench.running.roofline import with_rooflines
from bench.running.scoring import reference_scored_meanwhile
from bench.running.testbed import Testbed
from bench.workloads.companions import keep_companions


def run_cell(cell: Cell, bed: Testbed, following: Cell | None = None) -> list[Result]:
    """Takes a cell through its stages. The host may convert `following` while the device builds.

    It gives one result, or one for each timed size if the cell has ranges. Only this function holds the
    results, so a failure keeps all that the earlier stages found.
    """
    results = [blank_result(sized, bed.device) for sized in cell.at_each_size()]
    try:
        if reason := cell.why_unsupported(bed.device):
            return [replace(result, status="unsupported", reason=reason) for result in results]
        results = [require_libraries(result, cell, bed) for result in results]
        converted = _convert(cell, bed)
        results = _with_conversion(results, cell, converted, bed)
        if cell.workload.generates:
            build = build_engines(cell, converted, bed)
            results = [with_engines(results[0], build)]
            trial = start_trial(cell, bed)
            for stage in (*GENERATION_STAGES, keep_decoder_test):
                if are_ok(results):
                    results = [stage(results[0], build, trial)]
            return with_alternatives(results, cell, bed)

        wait_for_reference = start_reference(cell, converted, bed, following)
        with reference_scored_meanwhile(cell, bed):
            build = build_engines(cell, converted, bed)
        results = [with_engines(result, build) for result in results]

        bed.enter(Stage.CHECKING)
        sizes, between = wait_for_reference()
        for place, inputs in each_size(sizes, bed):
            checked = check_and_keep(results[place], build, inputs)
            if checked.status != "ok" and inputs.reference.is_from_few_rows:
                # A network may compute something else for a large batch, so it fails only on all its rows.
                sizes[place] = run_reference(inputs.cell, converted, bed)
                checked = check_and_keep(results[place], build, sizes[place])
            results[place] = checked

        for place, inputs in each_size(sizes, bed):
            for measure in MEASUREMENTS:
                if are_ok(results):
                    results[place] = measure(results[place], build, inputs)
        results = time_switches(results, build, sizes)
        results = check_between(results, build, between)

        results = score_once(results, cell, build)
        results = time_more_builds(results, build, sizes)
        if bed.pacing.needs_real_items:
            results = [unless_unproven(result, cell, Target.of(bed.device)) for result in results]
        results = with_rooflines(results, build)
        return with_alternatives(results, cell, bed)
    except (NoProgram, NotConvertible, UnsupportedNetwork) as error:
        return [replace(result, status="unsupported", reason=str(error)) for result in results]
    except (AgentError, BenchError, MemoryError, ProbeError) as error:
        return [failed(result, bed.at_sizes + _reason(error, cell, bed.stage)) for result in results]
    finally:
        with suppress(AgentError, Cancelled):  # a failure to release must not lose the result
            bed.connection.release()


def _convert(cell: Cell, bed: Testbed) -> Converted:
    bed.connection.revive()  # so that a device which is gone fails before a long calibration
    if not cell.calibration:
        bed.enter("converting" if cell.workload.generates else "importing")
    elif cell.calibration.options.has_budget:
        bed.enter("calibrating and choosing layers to keep")
    else:
        bed.enter("calibrating")
    return bed.host.convert(cell, Target.of(bed.device), bed.advance)


def _with_conversion(results: list[Result], cell: Cell, converted: Converted, bed: Testbed) -> list[Result]:
    with bed.host.working():
        companions = keep_companions(cell.workload, steps_to_keep(cell))
    graph_sha256 = converted.main.unpacked_sha256 or converted.main.sha256
    return [
        replace(
            warned(result, *converted.warnings),
            workload=replace(result.workload, graph_sha256=graph_sha256),
            engine=replace(result.engine, companions=companions or None),
            quantization=converted.quantization,
        )
        for result in results
    ]


def _reason(error: Exception, cell: Cell, stage: str) -> str:
    if isinstance(error, AgentLost):
        return f"while {stage}, {error}"
    if isinstance(error, ProbeError):
        return f"ONNX Runtime cannot work out its rounding: {error}"
    if isinstance(error, AgentError) and cell.calibration and stage is Stage.BUILDING:
        return f"{error} If that names a layer, exclude it from quantisation with --keep-fp16."
    return str(error) or "the host ran out of memory"
