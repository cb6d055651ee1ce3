"""Tracks a cell while it is measured: its stage, its result so far, and its use of the machine."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from bench.core.errors import BenchError
from bench.devices.connection import Connection
from bench.results.schema import Result
from bench.running import outcome
from bench.running.host import Host
from bench.running.machines import Activity
from bench.running.plan import Cell

Announce = Callable[[str], None]
Advance = Callable[[int, int], None]  # reports progress within the stage that was last announced


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise BenchError(f'{name} is "{text}". Set it to a number above 0, or unset it to get {default:g}.')


@dataclass(frozen=True)
class Pacing:
    """How long a cell is measured for. A search shortens this for its trials."""

    # The longest time for the first process, and the usual number of processes on a CPU.
    seconds: float = field(default_factory=lambda: _setting("BENCH_TIME_CAP", 2))
    processes: int = field(default_factory=lambda: math.ceil(_setting("BENCH_CPU_PROCESSES", 7)))
    patience_seconds: float | None = None  # how long to go on adding processes on a busy machine
    # Is asked once the first process has been timed. If it says no, nothing more is measured.
    has_a_chance: Callable[[Result], bool] = lambda result: True
    builder: Callable[[], Connection | None] = lambda: None  # gives another agent to build in
    needs_real_items: bool = True  # if not, the verdict is that of the check on seeded inputs alone


class Attempt:
    """Keeps the result so far, so that a failure loses nothing that was learned before it."""

    def __init__(
        self, cell: Cell, connection: Connection, host: Host, announce: Announce, advance: Advance
    ) -> None:
        self.cell, self.connection, self.host = cell, connection, host
        self._announce, self.advance = announce, advance
        self.found = connection.description
        self.load = Activity.LIGHT if self.found.is_accelerator else Activity.HEAVY
        self.result = outcome.blank_result(cell, connection.description)
        self.stage = "starting"
        self.pacing = Pacing()

    def enter(self, stage: str) -> None:
        self.stage = stage
        self._announce(stage)

    def warn(self, *warnings: str | None) -> None:
        self.result = outcome.warned(self.result, *warnings)

    def computing(self) -> AbstractContextManager[None]:
        return self.host.machines.doing(self.found.boot, self.load)

    def timing(self, stage: str) -> AbstractContextManager[None]:
        self.enter(stage)
        activity = Activity.GPU_TIMING if self.found.is_accelerator else Activity.CPU_TIMING
        return self.host.machines.doing(self.found.boot, activity)
