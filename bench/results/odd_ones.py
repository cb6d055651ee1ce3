"""Says which cells of a table or chart were measured under other conditions than the rest."""

from collections.abc import Sequence

from bench.results.cells import Cell, grouped
from bench.results.conditions import UNLIKE

_MOST_NAMED = 2


def odd_ones(cells: Sequence[Cell]) -> list[str]:
    """Returns a phrase for each condition that differs, which names the cells that have each value."""
    phrases = []
    for name in UNLIKE:
        known = [cell for cell in cells if name in cell.conditions]
        groups: dict[str, list[Cell]] = {}
        for cell in known:
            groups.setdefault(cell.conditions[name], []).append(cell)
        if len(groups) < 2:
            continue
        usual = max(groups, key=lambda value: len(groups[value]))
        parts = [f"{value} for {_named(own, cells)}" for value, own in groups.items() if value != usual]
        rest = "the rest" if len(known) == len(cells) else "the others that record it"
        subject = "CPU against GPU" if name == "Processor" else name
        phrases.append(f"{subject}: {', '.join(parts)}, and {usual} for {rest}")
    return phrases


def _named(own: Sequence[Cell], cells: Sequence[Cell]) -> str:
    """Names whole devices where it can, and else single cells."""
    totals = {device: len(alike) for device, alike in grouped(cells, lambda cell: cell.device).items()}
    names = []
    for device, alike in grouped(own, lambda cell: cell.device).items():
        place = f" on {device}" * (len(totals) > 1)
        names += [device] if len(alike) == totals[device] else [f"{cell.title}{place}" for cell in alike]
    if names[_MOST_NAMED + 1 :]:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(names)
