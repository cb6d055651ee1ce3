"""Lays out cells in tables that have a row for each workload and batch size, and a column for each device."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.results.cells import Cell, grouped
from bench.results.conditions import UNLIKE
from bench.results.odd_ones import odd_conditions, odd_ones, usual_conditions

_MOST_COLUMNS = 5  # as many as fit on a printed page


@dataclass(frozen=True)
class Row:
    workload: str
    batch: int
    columns: list[list[Cell]]
    fastest: Cell | None  # across all devices; None if fewer than two cells are ranked


@dataclass(frozen=True)
class Matrix:
    devices: list[str]
    rows: list[Row]
    unlike: list[str]
    odd: dict[Cell, list[str]]  # how each marked cell's conditions differ from its device's usual ones
    usual: list[
        list[str]
    ]  # for each device, its usual conditions that differ from another's or from a cell's
    mixes_processors: bool


def matrices(cells: Sequence[Cell]) -> list[Matrix]:
    devices = list(dict.fromkeys(cell.device for cell in cells))
    rows = sorted(
        grouped(cells, lambda cell: (cell.net, cell.result.batch)).items(), key=lambda pair: pair[0]
    )
    found = []
    for start in range(0, len(devices), _MOST_COLUMNS):
        shown = devices[start : start + _MOST_COLUMNS]
        filled = [row for row in (_row(group, shown) for _, group in rows) if any(row.columns)]
        timed = [cell for cell in cells if cell.latency and cell.device in shown]
        differing = [
            name for name in UNLIKE if len({cell.conditions.get(name) for cell in timed} - {None}) > 1
        ]
        usual = (usual_conditions([cell for cell in timed if cell.device == device]) for device in shown)
        phrases = [[f"{name}: {own[name]}" for name in differing if name in own] for own in usual]
        found.append(
            Matrix(shown, filled, odd_ones(timed), odd_conditions(timed), phrases, "Processor" in differing)
        )
    return found


def _row(cells: list[Cell], devices: list[str]) -> Row:
    ranked = [cell for cell in cells if cell.is_ranked]
    return Row(
        cells[0].marked_workload,
        cells[0].result.batch,
        [[cell for cell in cells if cell.device == device] for device in devices],
        min(ranked, key=lambda cell: cell.latency) if len(ranked) > 1 else None,
    )
