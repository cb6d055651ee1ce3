"""Lays out the report's tables: each device's best cells, workloads by device, and sweeps."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.reporting.legends import condition_notes, unusual_conditions, usual_conditions
from bench.results.cells import StoredCell, grouped
from bench.results.comparable import by_size, commonest, tasks_of
from bench.results.conditions import UNLIKE, differences, unlike
from bench.results.figures import LATENCY, TOKENS, Figure, figures_in, goals, speed_of
from bench.results.sweep import Outcome, Sweep

_MOST_COLUMNS = 5  # as many as fit on a printed page


@dataclass(frozen=True)
class Best:
    """The best cells on one device, at one task and size."""

    cells: list[StoredCell]  # all of the device's
    rivals: list[StoredCell]  # those that are ranked here
    task: str | None = None
    size: str | None = None

    def __getitem__(self, name: str) -> StoredCell | None:
        """Returns the best cell by the figure of this name. A template may write `best.latency`."""
        figure = goals()[name]
        having = (cell for cell in self.rivals if figure.value(cell.result))
        return min(having, key=lambda cell: figure.shortfall(figure.value(cell.result) or 0, 0), default=None)

    @property
    def unlike(self) -> list[str]:
        return unlike(cell.conditions for cell in self.rivals)

    @property
    def odd_ones(self) -> list[str]:
        """`unlike`, with the cells that it concerns."""
        return condition_notes(self.rivals)

    @property
    def passing(self) -> int:
        return sum(cell.is_ranked for cell in self.cells)

    @property
    def subject(self) -> str:
        return f"{self.task} at {self.size}" if self.size else self.task or ""


def best_by_device(cells: Sequence[StoredCell]) -> list[Best]:
    """Ranks each device's cells at each of its tasks, the commonest first, and at each size."""
    task_of = tasks_of(cells)
    tasks = commonest(task_of[cell] for cell in cells if cell.is_ranked)
    found = []
    for own in grouped(cells, lambda cell: cell.setup).values():
        by_task = grouped((cell for cell in own if cell.is_ranked), task_of.__getitem__)
        for task in sorted(by_task, key=tasks.index):
            found += [Best(own, rivals, task, size) for size, rivals in by_size(by_task[task]).items()]
        if not by_task:
            found.append(Best(own, []))
    return found


def columns_of(cells: Sequence[StoredCell]) -> list[Figure]:
    """Returns the figures in a table of these cells' results. A generation's latency is among its details."""
    results = [result for cell in cells for result in cell.history]
    hidden = LATENCY if speed_of(*results) is TOKENS else None
    return [figure for figure in figures_in(results) if not (figure.is_detail or figure is hidden)]


@dataclass(frozen=True)
class MatrixRow:
    workload: str
    batch: int
    columns: list[list[StoredCell]]
    fastest: StoredCell | None  # across all devices; None if fewer than two cells are ranked


@dataclass(frozen=True)
class Matrix:
    """Has a row for each workload and batch size, and a column for each device."""

    devices: list[str]
    rows: list[MatrixRow]
    unlike: list[str]  # a phrase for each condition that differs between any of its cells
    usual: list[list[str]]  # for each device, its usual values of those
    odd: dict[StoredCell, list[str]]  # how each marked cell's conditions differ from its device's
    mixes_processors: bool


def matrices(cells: Sequence[StoredCell]) -> Iterator[Matrix]:
    devices = list(dict.fromkeys(cell.device for cell in cells))
    rows = grouped(cells, lambda cell: (cell.net, cell.result.batch))
    for start in range(0, len(devices), _MOST_COLUMNS):
        shown = devices[start : start + _MOST_COLUMNS]
        timed = [cell for cell in cells if cell.latency and cell.device in shown]
        values = differences(cell.conditions for cell in timed)
        differing = [name for name in UNLIKE if name in values]
        usual = (usual_conditions([cell for cell in timed if cell.device == device]) for device in shown)
        yield Matrix(
            devices=shown,
            rows=[row for row in (_row(rows[key], shown) for key in sorted(rows)) if any(row.columns)],
            unlike=condition_notes(timed),
            usual=[[f"{name}: {own[name]}" for name in differing if name in own] for own in usual],
            odd=unusual_conditions(timed),
            mixes_processors="Processor" in differing,
        )


def _row(cells: list[StoredCell], devices: list[str]) -> MatrixRow:
    ranked = [cell for cell in cells if cell.is_ranked]
    return MatrixRow(
        cells[0].marked_workload,
        cells[0].result.batch,
        [[cell for cell in cells if cell.device == device] for device in devices],
        min(ranked, key=lambda cell: cell.slowness) if len(ranked) > 1 else None,
    )


@dataclass(frozen=True)
class Grid:
    """Has a sweep's last parameter across the columns, and the others down the rows."""

    sweep: Sweep
    down: list[str]
    across: str
    columns: list[str]
    rows: list[tuple[tuple[str, ...], list[Outcome | None]]]
    command: str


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
    flags = ["--device", sweep.device.name, f"--{sweep.precision}"]
    flags += sweep.flags or ["--effort", sweep.effort]
    return Grid(sweep, down, across, labels, rows, shlex.join(["bench", "sweep", sweep.suite, *flags]))
