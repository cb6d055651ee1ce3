"""Stops devices that share a machine from disturbing each other's timings during a run."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum, auto

from bench.devices.pipe import Cancelled


class Activity(Enum):
    LIGHT = auto()  # uses about one core, such as an upload or a build for a GPU
    HEAVY = auto()  # may use every core
    GPU_TIMING = auto()
    CPU_TIMING = auto()


def _clash(one: Activity, other: Activity) -> bool:
    return Activity.CPU_TIMING in (one, other) or {one, other} == {Activity.GPU_TIMING, Activity.HEAVY}


@dataclass(eq=False)
class _Ticket:
    needs: list[tuple[str, Activity]]

    def clashes_with(self, other: "_Ticket") -> bool:
        return any(here == there and _clash(a, b) for here, a in self.needs for there, b in other.needs)


class Machines:
    """Schedules activities in order of arrival. Each waits for the earlier ones that it conflicts with."""

    def __init__(self, cancel: threading.Event) -> None:
        self._cancel = cancel
        self._tickets: list[_Ticket] = []
        self._change = threading.Condition()

    def doing(self, machine: str, activity: Activity) -> AbstractContextManager[None]:
        return self.doing_all([(machine, activity)])

    @contextmanager
    def doing_all(self, needs: list[tuple[str, Activity]]) -> Iterator[None]:
        """Waits to start several activities together, since acquiring them one by one could deadlock."""
        ticket = _Ticket(needs)
        with self._change:
            ahead = list(filter(ticket.clashes_with, self._tickets))
            self._tickets.append(ticket)
            self._change.wait_for(lambda: not any(earlier in self._tickets for earlier in ahead))
        try:
            if self._cancel.is_set():
                raise Cancelled
            yield
        finally:
            with self._change:
                self._tickets.remove(ticket)
                self._change.notify_all()
