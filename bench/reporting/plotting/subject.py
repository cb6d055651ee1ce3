"""Holds what a figure is to show."""

from collections.abc import Sequence, Sized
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
        if not (found := [cell for cell in self.cells if cell.is_sound]):
            raise BenchError("No engine here passed its check, so none is drawn. `bench report` says why.")
        return found

    @property
    def footnote(self) -> str:
        """Says what is left out, and which of the networks that are drawn have seeded weights."""
        count = sum(not cell.is_sound for cell in self.cells)
        left_out = f"This leaves out {counted(count, 'configuration')} that did not pass." if count else ""
        return f"{left_out} {seeded_note([cell for cell in self.cells if cell.is_sound])}".strip()


def seeded_note(cells: Sequence[Cell]) -> str:
    seeded = list(dict.fromkeys(cell.workload for cell in cells if cell.is_seeded))
    trained = list(dict.fromkeys(cell.workload for cell in cells if not cell.is_seeded))
    if not seeded:
        return ""
    if not trained:
        return "The weights are seeded."
    return (
        f"The weights are seeded, except for {', '.join(trained)}."
        if len(trained) < len(seeded)
        else f"The weights are seeded for {', '.join(seeded)}."
    )


def require_drawable(things: Sized, if_none: str) -> None:
    if not len(things):
        raise BenchError(if_none)
    if len(things) > MOST_CONFIGURATIONS:
        raise BenchError(
            f"A figure holds at most {MOST_CONFIGURATIONS} configurations, and this one would have "
            f"{len(things):,}. Narrow it with --workload, --device, --precision or --batch."
        )
