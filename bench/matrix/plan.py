"""Turns a request into cells, refusing bad input before anything is built."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.agent.backends.tensorrt_builder import BUILDER_LEVELS
from bench.devices.config import Device
from bench.errors import BenchError
from bench.frontends.base import Summary
from bench.precision import PASSES
from bench.workloads.workload import Workload, checked_batch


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
        return shlex.join(("bench", "run", *self.workload.arguments, *flags, "--effort", self.effort))


def cell_title(workload: str, precision: str, batch: int, device: str) -> str:
    return f"{workload} {precision} batch {batch} on {device}"


def check_choices(precisions: Iterable[str], batches: Iterable[int], effort: str) -> None:
    for precision in precisions:
        if precision not in PASSES:
            raise BenchError(f'There is no precision "{precision}". Choose from {", ".join(PASSES)}.')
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
