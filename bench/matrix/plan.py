"""Turns a request into cells, refusing bad input before anything is built."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.agent.backends.tensorrt_builder import BUILDER_LEVELS
from bench.devices.config import Device
from bench.errors import BenchError
from bench.frontends.base import Summary
from bench.precision import PRECISIONS
from bench.workloads.workload import Workload, checked_batch

_WHAT_A_DEVICE_IS = ("name", "backend", "gpu", "dla", "cuda", "tensorrt_api", "tensorrt_module")


@dataclass(frozen=True)
class Cell:
    workload: Workload
    device: Device
    precision: str
    batch: int
    effort: str
    summary: Summary  # of the workload at this batch size

    @property
    def title(self) -> str:
        return cell_title(self.workload.name, self.precision, self.batch, self.device.name)

    @property
    def command(self) -> str:
        flags = ("--device", self.device.name, f"--{self.precision}", "--batch", str(self.batch))
        dla = () if self.device.dla is None else ("--dla", str(self.device.dla))
        return shlex.join(("bench", "run", *self.workload.arguments, *flags, *dla, "--effort", self.effort))

    @cached_property
    def sha256(self) -> str:
        """Of what is asked for. The way to the device is left out: a board may come back at a new address."""
        device = [getattr(self.device, key) for key in _WHAT_A_DEVICE_IS]
        parts = (self.workload.name, self.workload.sha256, device, self.precision, self.batch, self.effort)
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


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


def plan_cells(
    workload: Workload,
    devices: Sequence[Device],
    precisions: Sequence[str],
    batches: Sequence[int],
    effort: str,
) -> list[Cell]:
    summaries = {batch: workload.summary(batch) for batch in batches or [workload.default_batch()]}
    return [
        Cell(workload, device, precision, batch, effort, summary)
        for batch, summary in summaries.items()
        for device in devices
        for precision in precisions
    ]
