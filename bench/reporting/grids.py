"""Lays out a sweep as a table, with its last parameter across the columns and the others down the rows."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from bench.results.cells import grouped
from bench.results.sweep import Outcome, Sweep


@dataclass(frozen=True)
class Grid:
    sweep: Sweep
    down: list[str]
    across: str
    columns: list[str]
    rows: list[tuple[tuple[str, ...], list[Outcome | None]]]

    @property
    def command(self) -> str:
        sweep = self.sweep
        options = (
            "--device",
            sweep.device.name,
            f"--{sweep.precision}",
            *(sweep.flags or ("--effort", sweep.effort)),
        )
        return shlex.join(["bench", "sweep", sweep.suite, *options])


def grids(sweeps: Sequence[Sweep]) -> list[Grid]:
    """Returns a grid for the newest sweep of each suite, device and precision, with failed sweeps first."""
    newest = {(s.suite, s.device.name, s.device.hardware, s.backend.version, s.precision): s for s in sweeps}
    return [_grid(sweep) for sweep in sorted(newest.values(), key=lambda s: (not s.has_failed, s.suite))]


def _grid(sweep: Sweep) -> Grid:
    *down, across = sweep.axes or [""]
    labels = sweep.axes.get(across, [""])
    rows = []
    for key, outcomes in grouped(sweep.outcomes, lambda o: tuple(o.point.get(x, "") for x in down)).items():
        by_label = {outcome.point.get(across, ""): outcome for outcome in outcomes}
        rows.append((key, [by_label.get(label) for label in labels]))
    return Grid(sweep, down, across, labels, rows)
