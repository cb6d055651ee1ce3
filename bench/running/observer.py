"""Defines the interface through which a run reports its progress."""

from collections.abc import Sequence
from enum import StrEnum

from bench.results.schema import Result


class Stage(StrEnum):
    """The stages of a cell that other code acts on. Any other text may be announced as a stage too."""

    WAITING = "waiting for another run on this GPU"
    BUILDING = "building"
    CHECKING = "checking"


class Observer:
    """Receives a run's progress, on the thread that started the run. This base class ignores it."""

    def resumed(self, cells: int) -> None:
        """Reports how many cells an earlier run finished. They are not counted in `planned`."""

    def planned(self, cells: int) -> None:
        """Reports the total number of cells to measure. A batch search calls it again for each new cell."""

    def stage(self, title: str, stage: str) -> None:
        """Reports that a cell has entered a stage, for an observer that does not care about devices."""

    def device_stage(self, device: str, title: str, stage: str) -> None:
        self.stage(title, stage)

    def device_progress(self, device: str, done: int, total: int) -> None:
        """Reports a device's progress within its current stage."""

    def device_done(self, device: str, problem: str | None) -> None:
        """Reports that a device has finished. If it never started, `problem` says why."""

    def finished(self, result: Result) -> None:
        pass

    def left_out(self, items: Sequence[str]) -> None:
        """Names the data items that could not be read, which a result only numbers."""
