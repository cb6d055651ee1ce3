"""Holds what a figure is to show."""

from collections.abc import Sized
from dataclasses import dataclass

from bench.analysis.measures import Measure
from bench.core.errors import BenchError, counted
from bench.results.cells import Cell

MOST_CONFIGURATIONS = 150


@dataclass(frozen=True)
class Subject:
    cells: list[Cell]
    against: str | None = None
    measure: Measure | None = None
    task: str | None = None
    data: str | None = None

    @property
    def passing(self) -> list[Cell]:
        if not (found := [cell for cell in self.cells if cell.is_ranked]):
            raise BenchError("No engine here passed its check, so none is drawn. `bench report` says why.")
        return found

    @property
    def omission(self) -> str:
        count = sum(not cell.is_ranked for cell in self.cells)
        return f"This leaves out {counted(count, 'configuration')} that did not pass." if count else ""


def require_drawable(things: Sized, if_none: str) -> None:
    if not len(things):
        raise BenchError(if_none)
    if len(things) > MOST_CONFIGURATIONS:
        raise BenchError(
            f"A figure holds at most {MOST_CONFIGURATIONS} configurations, and this one would have "
            f"{len(things):,}. Narrow it with --workload, --device, --precision or --batch."
        )
