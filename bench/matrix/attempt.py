"""A cell under way: its stage, its result so far, and its turns on the machine."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from bench.devices.connection import Connection
from bench.matrix import outcome
from bench.matrix.host import Host
from bench.matrix.machines import Activity
from bench.matrix.plan import Cell

Announce = Callable[[str], None]
Advance = Callable[[int, int], None]  # within the stage that was last announced


class Attempt:
    """Keeps the result so far, so that a failure loses nothing that was learned before it."""

    def __init__(
        self, cell: Cell, connection: Connection, host: Host, announce: Announce, advance: Advance
    ) -> None:
        self.cell, self.connection, self.host = cell, connection, host
        self._announce, self.advance = announce, advance
        self.is_gpu = connection.description.kind == "gpu"
        self.load = Activity.LIGHT if self.is_gpu else Activity.HEAVY
        self.result = outcome.blank_result(cell, connection.description)
        self.stage = "starting"

    def enter(self, stage: str) -> None:
        self.stage = stage
        self._announce(stage)

    def warn(self, *warnings: str | None) -> None:
        self.result = outcome.warned(self.result, *warnings)

    def computing(self) -> AbstractContextManager[None]:
        return self.host.machines.doing(self.connection.description.boot, self.load)

    def timing(self, stage: str) -> AbstractContextManager[None]:
        self.enter(stage)
        activity = Activity.GPU_TIMING if self.is_gpu else Activity.CPU_TIMING
        return self.host.machines.doing(self.connection.description.boot, activity)
