"""Implements `bench calibrate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.calibration.planning import Calibration, plan_calibration
from bench.calibration.samples import CalibrationInputs
from bench.calibration.scales import SUFFIX, Scales
from bench.calibration.simulation import Simulation
from bench.check.validity import with_valid_inputs
from bench.core import formats
from bench.core.errors import BenchError
from bench.core.files import StrPath, require_no_input
from bench.core.keywords import accepting
from bench.core.notices import Warn
from bench.core.options import LoadOptions, QuantizationOptions
from bench.core.progress import Progress
from bench.data.sets import spread
from bench.frontends.onnx.probe import Probe
from bench.precision import at_precision
from bench.precision.quantize import QuantizedAs, quantized
from bench.precision.targets import Target
from bench.results.evidence import is_sure_loss, poor_agreements
from bench.results.schema import DataScores
from bench.tasks.table import calibration_task
from bench.workloads.loading import loaded_with
from bench.workloads.workload import Workload

_MOST_JUDGED = 100


@accepting(QuantizationOptions.declared("calibration", "calibrator"), LoadOptions.declared())
def calibrate(
    workload: StrPath | Workload,
    path: StrPath,
    *,
    progress: Progress = lambda done, total: None,
    **keywords: Any,
) -> tuple[Scales, str | None]:
    """Calibrates a workload, as `bench calibrate` does. Returns the saved scales and any warning."""
    if Path(path).suffix.lower() != SUFFIX:
        raise BenchError(
            f"{path}: --calibration recognises a scales file by its extension. Name it *{SUFFIX}."
        )
    loaded = with_valid_inputs(loaded_with(workload, keywords), must_run_here=True)
    if (stored := loaded.summary().stored_precision) is not None:
        raise BenchError(f"{loaded.definition}: the file is already in {stored}. Calibrate its fp32 export.")
    options = QuantizationOptions.of(keywords)
    require_no_input(Path(path), [options.calibration, *loaded.files])
    planned = plan_calibration(loaded, options, holds_out=False)
    scales = planned.scales("int8", progress)
    if not scales.fault:
        scales = _with_faults(scales, planned, progress)
    scales.save(Path(path))
    if scales.fault:
        return scales, Warn.SCALES_ARE_FAULTY(fault=scales.fault)
    if scales.gpu_fault:
        return scales, Warn.SCALES_ARE_FAULTY_ON_A_GPU(fault=scales.gpu_fault)
    if scales.fault_in_7_bits:
        return scales, Warn.SCALES_ARE_FAULTY_IN_7_BITS(fault=scales.fault_in_7_bits)
    return scales, planned.warning


def _with_faults(scales: Scales, planned: Calibration, progress: Progress) -> Scales:
    """Tries the scales on their own items, since the machine that uses them may have no data."""
    workload, samples = planned.workload, planned.source
    if not (isinstance(samples, CalibrationInputs) and samples.dataset):
        return scales
    places = [samples.places[index] for index in spread(samples.count, min(samples.count, _MOST_JUDGED))]
    task = calibration_task(workload, samples.dataset, None).only(places)
    exact = at_precision(workload.frontend.graph(samples.batch, logits=True), "int8")
    simulation = Simulation(exact, task, samples.batch, lambda: None)

    def fault_in(form: QuantizedAs, weight_bits: int = 8) -> str | None:
        target = Target(quantized_as=form, weight_bits=weight_bits)
        scheme, _ = planned.scheme("int8", target, scales, keep_fp32=(), progress=progress)
        scores, fault = simulation.scores(Probe(quantized(exact, scheme)), "int8")
        return fault.reason if fault else _loss_in(scores)

    if fault := fault_in("cpu"):
        return replace(scales, fault=fault, was_tried=True)
    return replace(scales, fault_in_7_bits=fault_in("cpu", 7), gpu_fault=fault_in("flags"), was_tried=True)


def _loss_in(scores: DataScores) -> str | None:
    """A loss that would stop an engine which was calibrated on the items must stop one from the file too."""
    if is_sure_loss(scores, "int8"):
        return f"it is {scores.drop or 0:.3g}% worse than the reference"
    if agreements := poor_agreements(scores):
        return f"only {formats.percent(agreements[0].value)}% of its answers are the reference's"
    return None
