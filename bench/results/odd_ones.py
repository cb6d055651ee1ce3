"""Says which cells of a table or chart were measured under other conditions than the rest."""

from collections import Counter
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


def usual_conditions(cells: Sequence[Cell]) -> dict[str, str]:
    """Returns the commonest value of each condition that affects a measurement."""
    counts = {
        name: Counter(cell.conditions[name] for cell in cells if name in cell.conditions) for name in UNLIKE
    }
    return {name: own.most_common(1)[0][0] for name, own in counts.items() if own}


def odd_conditions(cells: Sequence[Cell]) -> dict[Cell, list[str]]:
    """Returns the conditions in which each timed cell differs from most others of its device, if any."""
    found = {}
    for own in grouped((cell for cell in cells if cell.latency), lambda cell: cell.device).values():
        usual = usual_conditions(own)
        for cell in own:
            pairs = ((name, cell.conditions.get(name, value)) for name, value in usual.items())
            if odd := [f"{name}: {value}" for name, value in pairs if value != usual[name]]:
                found[cell] = odd
    return found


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
