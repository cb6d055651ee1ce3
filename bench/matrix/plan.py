"""Turns a request into cells, refusing bad input before anything is built."""

import hashlib
import json
import math
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bench.accuracy.scoring import Task, plan_task
from bench.accuracy.verdict import STORED_ONLY
from bench.agent.backends.tensorrt_builder import BUILDER_LEVELS
from bench.calibration.request import Calibration, Request, plan_calibration
from bench.devices.config import Device
from bench.devices.connection import Description
from bench.errors import BenchError
from bench.files import StrPath
from bench.frontends.base import DEFAULT_OPSET, ImportOptions, Summary, require_fit
from bench.inputs.drawing import described
from bench.precision import PRECISIONS, QUANTIZED
from bench.workloads.recipe import recipe_facts
from bench.workloads.validity import with_valid_inputs
from bench.workloads.workload import Workload, checked_batch

_WHAT_A_DEVICE_IS = ("name", "backend", "gpu", "dla", "cuda", "tensorrt_api", "tensorrt_module")
_NEEDS = {
    "tf32": "Ampere or later",
    "bf16": "TensorRT 10, and Ampere or later",
    "fp8": "TensorRT 10, and Ada, Hopper or later",
}


_STORED = (
    "{0}: the file is already in {1}, so it is run once, as it is, whatever precisions were asked for. "
    "To compare precisions, export it in fp32."
)
MAX_BUILDS = 100
MAX_STREAMS = 64


@dataclass(frozen=True)
class Extras:
    """What is measured beyond one engine on one stream."""

    builds: int = 1
    streams: tuple[int, ...] = ()
    profile: bool = False
    max_latency_ms: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.builds <= MAX_BUILDS:
            raise BenchError(f"--builds is {self.builds}. Give a number from 1 to {MAX_BUILDS}.")
        for count in self.streams:
            if not 1 <= count <= MAX_STREAMS:
                raise BenchError(f"--streams is {count}. Give numbers from 1 to {MAX_STREAMS}.")
        if self.max_latency_ms is not None and not 0 < self.max_latency_ms < math.inf:
            raise BenchError(f"--max-latency is {self.max_latency_ms}. Give milliseconds, above 0.")

    @property
    def flags(self) -> list[str]:
        return [
            *(("--builds", str(self.builds)) if self.builds > 1 else ()),
            *(("--streams", ",".join(map(str, self.streams))) if self.streams else ()),
            *(("--profile",) if self.profile else ()),
            *(("--max-latency", str(self.max_latency_ms)) if self.max_latency_ms else ()),
        ]


@dataclass(frozen=True)
class Cell:
    workload: Workload
    device: Device
    precision: str
    batch: int
    effort: str
    summary: Summary  # of the workload at this batch size
    task: Task | None = None
    keep_fp32: tuple[str, ...] = ()
    calibration: Calibration | None = None
    extras: Extras = Extras()
    swept: tuple[int, ...] = ()  # the sizes that a batch sweep is to keep to
    others_calibration: Calibration | None = None  # that of the run's 8-bit cells
    warnings: tuple[str, ...] = ()

    @property
    def built_as(self) -> str:
        """The precision that the runtime is asked for."""
        return STORED_ONLY.get(self.precision, self.precision)

    def why_unsupported(self, found: Description) -> str | None:
        if not self.summary.stored_precision:
            return why_unsupported(self.precision, self.device, found)
        return why_unsupported(as_stored(self.precision, found), self.device, found)

    def at_batch(self, batch: int) -> "Cell":
        return replace(self, batch=batch, summary=self.workload.summary(batch))

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        recipe = self.workload.manifest.preprocessing
        if self.task:
            recipe = self.task.dataset.recipe if self.task.dataset.has_pictures else None
        return recipe_facts(recipe, self.workload.mean_image) if recipe else None

    @property
    def title(self) -> str:
        return cell_title(self.workload.name, self.precision, self.batch, self.device.name)

    @property
    def command(self) -> str:
        chosen = () if self.summary.stored_precision else (f"--{self.precision}",)
        flags = ("--device", self.device.name, *chosen, "--batch", str(self.batch))
        more = [word for layer in self.keep_fp32 for word in ("--keep-fp32", layer)]
        more += () if self.device.dla is None else ("--dla", str(self.device.dla))
        more += ("--data", str(self.task.dataset.path)) if self.task else ()
        more += [*(self.calibration.request.flags if self.calibration else ()), *self.extras.flags]
        return shlex.join(("bench", "run", *self.workload.arguments, *flags, *more, "--effort", self.effort))

    @cached_property
    def sha256(self) -> str:
        """Of what is asked for. The way to the device is left out: a board may come back at a new address."""
        device = [getattr(self.device, key) for key in _WHAT_A_DEVICE_IS]
        parts = (self.workload.name, self._net, device, self.precision, self.batch, self.effort)
        scoring = self.task and (self.task.dataset.sha256, self.preprocessing)
        calibration = self.calibration and (self.calibration.identity_in(self.precision), self.preprocessing)
        limit = self.extras.max_latency_ms
        extras = replace(
            self.extras, streams=tuple(sorted(self.extras.streams)), max_latency_ms=limit and float(limit)
        )
        optional = (scoring, sorted(set(self.keep_fp32)), calibration, extras.flags, self._values)
        return hashlib.sha256(json.dumps([*parts, *filter(None, optional)]).encode()).hexdigest()

    @property
    def _values(self) -> object:
        filled = {name: spec for name, spec in self.summary.inputs.items() if spec.fill}
        ours = {name: words for name, words in described(filled).items() if name not in self.workload.given}
        return filled and (self.workload.inputs_sha256, ours)

    @property
    def _net(self) -> object:
        """What the options come to, however they were written."""
        if self.workload.options == ImportOptions():
            return self.workload.sha256
        shapes = [spec.shape for spec in self.summary.inputs.values()]
        return self.workload.net_sha256, shapes, sorted(self.summary.outputs)


def cell_title(workload: str, precision: str, batch: int, device: str) -> str:
    return f"{workload} {precision} batch {batch} on {device}"


def check_choices(precisions: Iterable[str], batches: Iterable[int], effort: str) -> None:
    for precision in precisions:
        if precision not in PRECISIONS:
            raise BenchError(f'There is no precision "{precision}". Choose from {", ".join(PRECISIONS)}.')
    if effort not in BUILDER_LEVELS:
        raise BenchError(f'There is no effort "{effort}". Choose from {", ".join(BUILDER_LEVELS)}.')
    for batch in batches:
        checked_batch(batch)


def as_stored(precision: str, found: Description) -> str:
    """What a device must offer for a file in this precision. A CPU runs any as it is written."""
    if found.kind == "cpu":
        return "fp32"
    return precision if precision == "fp64" else STORED_ONLY.get(precision, precision)


def why_unsupported(precision: str, device: Device, found: Description) -> str | None:
    cores = found.details.get("dla_cores")
    if device.dla is not None and not (isinstance(cores, int) and device.dla < cores):
        return f"{found.backend} finds {f'no DLA core {device.dla}' if cores else 'no DLA'} on this device"
    if precision not in found.precisions:
        where = "DLA" if device.dla is not None else found.kind.upper()
        need = _NEEDS.get(precision) if where == "GPU" else None
        return (
            f"{found.backend} has no fast {precision} on this {where}{f' (it needs {need})' if need else ''}"
        )
    if precision in QUANTIZED and device.dla is not None:
        return f"the DLA does not take {precision} as Q/DQ nodes, which is how it is written here"
    if precision in QUANTIZED and (found.opset != DEFAULT_OPSET or not found.takes_qdq):
        return f"{precision} with a scale for each channel needs TensorRT 8, and this is {found.version}"
    return None


def require_support(precision: str, device: Device, found: Description) -> int:
    """For commands that run graphs against the reference. Gives the opset."""
    if found.opset is None:
        raise BenchError(f'"{device.name}" is the reference itself. Choose another --device.')
    if precision in QUANTIZED:
        raise BenchError(
            f"{precision} is calibrated and checked by `bench run` alone. Choose another precision."
        )
    if reason := why_unsupported(precision, device, found):
        raise BenchError(f'Device "{device.name}": {reason}. Choose another precision or device.')
    return found.opset


def plan_cells(
    workload: Workload,
    devices: Sequence[Device],
    precisions: Sequence[str],
    batches: Sequence[int],
    effort: str,
    data: StrPath | None = None,
    keep_fp32: Sequence[str] = (),
    request: Request | None = None,
    extras: Extras | None = None,
) -> list[Cell]:
    """Of a batch sweep, only the first cell."""
    extras = extras or Extras()
    task = None if data is None else plan_task(workload, data)
    if task and not workload.manifest.preprocessing and task.dataset.has_pictures:
        # So that the check's inputs are as large as the pictures will be.
        workload = replace(workload, manifest=replace(workload.manifest, preprocessing=task.dataset.recipe))
    if keep_fp32:
        workload.nodes_of(keep_fp32, workload.default_batch())
    if workload.is_seeded:
        require_fit(workload.definition, workload.summary().parameters)
    must_run_here = all(device.is_here and device.backend == "onnxruntime" for device in devices)
    workload = with_valid_inputs(workload, must_run_here, max(batches, default=1))
    stored = workload.summary().stored_precision
    warnings: tuple[str, ...] = ()
    if stored:
        precisions, keep_fp32, warnings = [stored], (), (_STORED.format(workload.definition, stored),)
    summaries = {batch: workload.summary(batch) for batch in batches or [workload.default_batch()]}
    if extras.max_latency_ms:
        summaries = {min(summaries): summaries[min(summaries)]}
    is_quantized = not stored and any(precision in QUANTIZED for precision in precisions)
    calibration = plan_calibration(workload, request or Request(), task) if is_quantized else None
    return [
        Cell(
            workload,
            device,
            precision,
            batch,
            effort,
            summary,
            task,
            () if precision in ("fp32", "tf32") else tuple(keep_fp32),
            calibration if precision in QUANTIZED else None,
            extras,
            tuple(batches),
            calibration,
            warnings,
        )
        for batch, summary in summaries.items()
        for device in devices
        for precision in precisions
    ]
