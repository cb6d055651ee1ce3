"""Tracks a cell while it is measured: its stage, its result so far, and its use of the machine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from bench.devices.connection import Connection
from bench.results.schema import Result
from bench.running import outcome
from bench.running.host import Host
from bench.running.machines import Activity
from bench.running.plan import Cell

Announce = Callable[[str], None]
Advance = Callable[[int, int], None]  # reports progress within the stage that was last announced


@dataclass(frozen=True)
class Pacing:
    """How a search shortens the measurement of a cell. None leaves a limit as it is in a run."""

    seconds: float | None = None  # the longest time for the first process
    processes: int | None = None  # on a CPU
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
