"""Gives the stages of a cell what they work with: a device, the host, a pace and a progress report."""

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from bench.core.environment import number_from
from bench.core.progress import Progress
from bench.devices.connection import Connection, Description, DidNotStart
from bench.results.schema import Result
from bench.running.host import Activity, Host

Announce = Callable[[str], None]


class Builder:
    """A second agent that only builds, and is started when it is first needed.

    TensorRT 8.6's builder takes ten seconds to start, and an engine is timed only in a process that has not
    built. So with one agent, every build would pay that again.
    """

    def __init__(self, beside: Connection, cancel: threading.Event) -> None:
        self._beside, self._cancel = beside, cancel
        self._connection: Connection | None = None

    def connection(self) -> Connection | None:
        """A board has too little memory for two agents, and a scheduler may not give both the same GPU."""
        device, found = self._beside.device, self._beside.description
        if (
            not self._connection
            and found.is_accelerator
            and device.is_here
            and not found.machine.get("board")
        ):
            with suppress(DidNotStart):  # a GPU in exclusive mode takes one process
                self._connection = Connection(device, self._cancel)
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()


@dataclass(frozen=True)
class Pacing:
    """How long a cell is measured for. A search shortens this for its trials."""

    # The longest time for the first process, and the usual number of processes on a CPU.
    seconds: float = field(default_factory=lambda: number_from("BENCH_TIME_CAP", 2))
    processes: int = field(default_factory=lambda: math.ceil(number_from("BENCH_CPU_PROCESSES", 7)))
    patience_seconds: float | None = None  # how long to go on adding processes on a busy machine
    # Is asked once the first process has been timed. If it says no, nothing more is measured.
    has_a_chance: Callable[[Result], bool] = lambda result: True
    builder: Callable[[], Connection | None] = lambda: None  # gives another agent to build in
    needs_real_items: bool = True  # if not, the verdict is that of the check on seeded inputs alone


@dataclass
class Testbed:
    connection: Connection
    host: Host
    announce: Announce
    advance: Progress = lambda done, total: None  # within the stage that was last announced
    pacing: Pacing = field(default_factory=Pacing)
    is_alone: bool = False  # whether no other device needs the host
    stage: str = "starting"
    sizes: str = ""  # where in its ranges the engine is being run, in words

    @property
    def at_sizes(self) -> str:
        """The start of the reason for a failure."""
        return f"at {self.sizes}, " if self.sizes else ""

    @property
    def device(self) -> Description:
        return self.connection.description

    @property
    def activity(self) -> Activity:
        """How much of its machine the device takes while it works."""
        return Activity.LIGHT if self.device.is_accelerator else Activity.HEAVY

    @property
    def leaves_the_host_free(self) -> bool:
        """Whether the device's work takes few of the host's cores."""
        return self.device.is_accelerator or self.device.boot != self.host.boot

    def enter(self, stage: str) -> None:
        self.stage = stage
        self.announce(stage)

    def computing(self) -> AbstractContextManager[None]:
        return self.host.machines.doing(self.device.boot, self.activity)

    def timing(self, stage: str) -> AbstractContextManager[None]:
        self.stage = stage
        self.announce(f"{stage}, at {self.sizes}" if self.sizes else stage)
        activity = Activity.GPU_TIMING if self.device.is_accelerator else Activity.CPU_TIMING
        return self.host.machines.doing(self.device.boot, activity)

    def renew(self) -> None:
        """Goes on in a fresh process, which holds no engine."""
        with self.computing():
            self.connection.renew()
