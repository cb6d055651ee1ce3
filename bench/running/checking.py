"""Checks a cell's outputs against its reference, and takes back a pass that no real item supports."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from bench.calibration.scales import Scales
from bench.check.allowances import Allowance, allowance_for, sample_batch
from bench.check.reference import Reference
from bench.check.verdict import TOLERANCES
from bench.converters.base import Converted
from bench.converters.graphs import simulated_pair
from bench.core.graph import Array
from bench.core.notices import Warn
from bench.core.options import TOP_K
from bench.inputs.seeding import SAMPLE_COUNT
from bench.precision.targets import Target
from bench.results.evidence import LARGE_ERROR
from bench.results.schema import FALLBACK, Accuracy, Result
from bench.running.building import Build
from bench.running.outcome import NARROW_DOWN, failed, unchecked, warned
from bench.running.planned_cell import Cell
from bench.running.scoring import output_files
from bench.running.testbed import Testbed

_MAX_MISMATCH = 2
_DIAGNOSE = "`bench diagnose`, with the same options, finds the layer."
_BUILT_ELSEWHERE = (
    "Check that --reference is what the engine was built from, and give its precision, such as --fp16. "
    "TensorRT's own default is --tf32."
)


@dataclass(frozen=True)
class CheckInputs:
    """The inputs on which a cell is checked and timed, with the right outputs and the allowed error."""

    cell: Cell
    values: dict[str, Array]
    reference: Reference
    allowance: Allowance
    optional: frozenset[str]  # tensors that are checked only if the engine has them
    doubt: str | None = None  # why the reference itself may be wrong at this size


def start_reference(
    cell: Cell, converted: Converted, bed: Testbed, following: Cell | None
) -> Callable[[], tuple[list[CheckInputs], CheckInputs | None]]:
    """Returns a function that gives the check's inputs at each timed size, and at any size between them.

    The reference runs when it is least in the way.
    """

    def run() -> tuple[list[CheckInputs], CheckInputs | None]:
        timed, between = cell.at_each_size(), cell.between
        at = partial(run_reference, converted=converted, bed=bed, may_copy_rows=not cell.ranges)
        return list(map(at, timed)), at(between) if between else None

    # Work in parallel with the build, unless the build is using the host's own CPU.
    if bed.leaves_the_host_free:
        job = bed.host.meanwhile(run)
        if following and not following.why_unsupported(bed.device):
            bed.host.expect(cell.device.name, following, Target.of(bed.device))
        return job.result
    if converted.main.files.weights:  # so that the reference and the engine are not in memory together
        bed.enter("running the reference")
        inputs = run()
        return lambda: inputs
    return run


def run_reference(cell: Cell, converted: Converted, bed: Testbed, may_copy_rows: bool = False) -> CheckInputs:
    with bed.host.working():
        scaled, moved = _within_calibration(cell, converted), cell.in_engine
        if moved.pixels:
            scaled = replace(scaled, workload=replace(scaled.workload, pixels=moved.pixels))
        reference = bed.host.references.get(scaled.workload, cell.batch, may_copy_rows)
        extras = reference.outputs.keys() - cell.summary.outputs
        return CheckInputs(
            cell,
            moved.fed(scaled.workload.inputs(cell.batch)),
            reference,
            allowance=_allowance(scaled, converted) if reference.source else Allowance(0),
            optional=frozenset(extras if converted.main.may_lack_extras else ()),
            doubt=cell.workload.doubt(cell.batch),
        )


def _within_calibration(cell: Cell, converted: Converted) -> Cell:
    """Returns the cell with its seeded inputs scaled to about the range of the calibration data.

    Much larger inputs would be clipped, and much smaller inputs would be rounded to zero.
    """
    workload, facts = cell.workload, converted.quantization
    if converted.ranges is None or not facts or facts.source in ("seeded", "inputs"):
        return cell
    name, values = next(iter(workload.inputs(workload.nearest_batch(SAMPLE_COUNT)).items()))
    limit, largest = converted.ranges.get(name), float(abs(values).max())
    if not limit or not largest or 1 / _MAX_MISMATCH <= limit / largest <= _MAX_MISMATCH:
        return cell
    return replace(cell, workload=replace(workload, loudness=limit / largest))


def _allowance(cell: Cell, converted: Converted) -> Allowance:
    if cell.has_unknown_scales:
        return Allowance(TOLERANCES[cell.built_as])
    pair = None
    if converted.scheme:
        pair = simulated_pair(cell, converted.scheme, sample_batch(cell.workload, cell.batch))
    run = converted.own_rounding.run if converted.own_rounding else None
    return allowance_for(cell.workload, cell.batch, cell.built_as, pair, run)


def check(result: Result, build: Build, inputs: CheckInputs) -> Result:
    """Runs the engine once, and returns the result with the verdict on its outputs."""
    return checked_outputs(result, build, inputs)[0]


def checked_outputs(result: Result, build: Build, inputs: CheckInputs) -> tuple[Result, dict[str, Array]]:
    with build.bed.computing():
        outputs = build.bed.connection.infer(inputs.values)
        return judged(warned(result, inputs.reference.warning), outputs, inputs), outputs


def judged(result: Result, outputs: dict[str, Array], inputs: CheckInputs, where: str = "") -> Result:
    """Returns the result with the verdict on these outputs. `where` starts the reason for a failure."""
    cell, reference, allowance = inputs.cell, inputs.reference, inputs.allowance
    absent = inputs.optional - outputs.keys()
    expected = {name: values for name, values in reference.outputs.items() if name not in absent}
    if absent:
        allowance = replace(allowance, selected=None)
    if cell.extras.save_outputs and not cell.is_scored:
        result = _saved(result, cell, outputs, expected)
    if reference.source is None:
        return result
    judgement = allowance.judge(
        outputs, expected, cell.built_as, reference.ignores_input, cell.summary.index_outputs
    )
    accuracy = Accuracy(
        judgement.verdict,
        reference.source,
        judgement.error,
        allowance.tolerance,
        judgement.errors,
        saved_outputs=result.accuracy.saved_outputs,
    )
    result = replace(result, accuracy=accuracy)
    if reference.source == result.backend.name == cell.workload.frontend.reference_name == FALLBACK:
        result = warned(result, Warn.AGAINST_ITSELF())
    if facts := result.quantization:
        result = replace(result, quantization=replace(facts, rounding_error=allowance.rounding_error))
    if judgement.verdict == "fail":
        remedy = _remedy(result, cell, allowance)
        return failed(
            result, f"{where}the check against {reference.source} failed: {judgement.reason}. {remedy}"
        )
    if fault := cell.in_engine.fault(outputs, cell.built_as):
        wrong = replace(result, accuracy=replace(accuracy, verdict="fail"))
        return failed(wrong, f"{where}{fault}. Leave out --in-engine {TOP_K}.")
    if judgement.verdict == "vacuous":
        return warned(result, Warn.VACUOUS(reason=judgement.reason))
    if inputs.doubt:
        return unchecked(result, inputs.doubt)
    if (judgement.error or 0) > LARGE_ERROR:
        result = warned(
            result,
            Warn.LARGE_ERROR(error=judgement.error),
        )
    if selected := allowance.selected:
        result = warned(
            result,
            Warn.CHECKED_BEFORE_SELECTION(node=selected.node),
        )
        if doubt := selected.doubt(outputs, cell.built_as, allowance.tolerance):
            return unchecked(
                result, f"after that step its outputs are not what those tensors lead to: {doubt}"
            )
    return result


def _saved(result: Result, cell: Cell, *sides: dict[str, Array]) -> Result:
    """Saves the engine's and the reference's outputs for the check's inputs."""
    with ExitStack() as files:
        result, openers = output_files(result, cell, files)
        for opener, outputs in zip(openers, sides, strict=True):
            if outputs and (keep := opener(cell.batch)):
                keep([f"row {row}" for row in range(cell.batch)], outputs)
    return result


def _remedy(result: Result, cell: Cell, allowance: Allowance) -> str:
    if cell.workload.engine:
        return _BUILT_ELSEWHERE
    error = allowance.rounding_error
    if cell.summary.stored_precision or error is None:
        return _DIAGNOSE
    if not allowance.rounding_explains(result.accuracy.error):
        return f"Rounding explains only {error:.2g} of it. {NARROW_DOWN}"
    if result.quantization and result.quantization.quantizer:
        return f"Rounding alone is off by {error:.2g}. {NARROW_DOWN}"
    return f"Rounding alone is off by {error:.2g}. Try another --calibrator, or --max-error 0.1."


def unless_unproven(result: Result, cell: Cell, target: Target) -> Result:
    why = why_unproven(cell, result, target)
    return unchecked(result, why) if why else result


def _why_scales_fall_short(scales: Scales, target: Target, is_usual: bool) -> str | None:
    """A file of scales vouches only for the forms that `bench calibrate` tried on real items."""
    is_for_a_gpu = target.quantized_as != "cpu"
    if fault := scales.fault or (is_for_a_gpu and scales.gpu_fault):
        return f"with these scales {fault} on the calibration items. Score it with --data"
    if target.weight_bits < 8 and (fault := scales.fault_in_7_bits):
        return f"with these scales and 7-bit weights {fault} on the calibration items. Score it with --data"
    if not is_usual:
        return "a file of scales is tried only in INT8, and with no step left out. Score it with --data"
    return None


def why_unproven(cell: Cell, result: Result, target: Target) -> str | None:
    """Says why a pass is not earned. Seeded inputs cannot show what 8 bits do to a trained network."""
    if cell.workload.is_seeded or result.real_scores:
        return None
    calibration = cell.calibration
    if calibration and not calibration.is_from_data:
        return "no real item has been through the engine. Give it --data or --calibration"
    if calibration and isinstance(calibration.source, Scales):
        is_usual = cell.built_as == "int8" and not calibration.options.without
        if why := _why_scales_fall_short(calibration.source, target, is_usual):
            return why
        if not (result.quantization and result.quantization.was_tried):
            return "these scales were never tried on real items. Run `bench calibrate` again, or add --data"
    if calibration and calibration.has_items:
        if cell.task:
            return "it was not scored on its data"
        return "no item was left to judge it on. Give --calibration more items that differ, or add --data"
    if cell.has_unknown_scales:
        return "its scales may come from no calibration at all. Score it with --data"
    if cell.summary.stored_precision == "int8" and target.weight_bits < 8:
        return (
            "sums of 8-bit products can saturate on this CPU, which seeded inputs may not show. Score it "
            "with --data, or give the fp32 file with --int8, which avoids that"
        )
    return None
