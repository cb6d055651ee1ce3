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
from bench.running.building import build_engines, with_engines
from bench.running.checking import check, start_reference, unless_unproven
from bench.running.generating import GENERATION_STAGES, start_trial
from bench.running.measuring import MEASUREMENTS, time_more_builds
from bench.running.observer import Stage
from bench.running.outcome import blank_result, failed, warned
from bench.running.pipeline import require_libraries
from bench.running.plan import Cell
from bench.running.scoring import score
from bench.running.testbed import Testbed
from bench.workloads.companions import keep_companions


def run_cell(cell: Cell, bed: Testbed, following: Cell | None = None) -> Result:
    """Takes a cell through its stages. The host may convert `following` while the device builds.

    Only this function holds the result, so a failure keeps all that the earlier stages found.
    """
    result = blank_result(cell, bed.device)
    try:
        if reason := cell.why_unsupported(bed.device):
            return replace(result, status="unsupported", reason=reason)
        result = require_libraries(result, cell, bed)
        converted = _convert(cell, bed)
        result = _with_conversion(result, cell, converted, bed)
        if cell.workload.generates:
            build = build_engines(cell, converted, bed)
            result = with_engines(result, build)
            trial = start_trial(cell, bed)
            for stage in GENERATION_STAGES:
                if result.status == "ok":
                    result = stage(result, build, trial)
            return result

        wait_for_reference = start_reference(cell, converted, bed, following)
        build = build_engines(cell, converted, bed)
        result = with_engines(result, build)

        bed.enter(Stage.CHECKING)
        inputs = wait_for_reference()
        result = check(result, build, inputs)

        for measure in MEASUREMENTS:
            if result.status == "ok":
                result = measure(result, build, inputs)

        result = score(result, cell, build)
        result = time_more_builds(result, build, inputs)
        return (
            unless_unproven(result, cell, bed.device.weight_bits) if bed.pacing.needs_real_items else result
        )
    except (NoProgram, NotConvertible, UnsupportedNetwork) as error:
        return replace(result, status="unsupported", reason=str(error))
    except (AgentError, BenchError, MemoryError, ProbeError) as error:
        return failed(result, _reason(error, cell, bed.stage))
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


def _with_conversion(result: Result, cell: Cell, converted: Converted, bed: Testbed) -> Result:
    with bed.host.working():
        companions = keep_companions(cell.workload)
    return replace(
        warned(result, *converted.warnings),
        workload=replace(
            result.workload, graph_sha256=converted.main.unpacked_sha256 or converted.main.sha256
        ),
        engine=replace(result.engine, companions=companions or None),
        quantization=converted.quantization,
    )


def _reason(error: Exception, cell: Cell, stage: str) -> str:
    if isinstance(error, AgentLost):
        return f"while {stage}, {error}"
    if isinstance(error, ProbeError):
        return f"ONNX Runtime cannot work out its rounding: {error}"
    if isinstance(error, AgentError) and cell.calibration and stage is Stage.BUILDING:
        return f"{error} If that names a layer, exclude it from quantisation with --keep-fp16."
    return str(error) or "the host ran out of memory"
