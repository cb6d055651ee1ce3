"""Pairs each cell in NEW with its counterpart in BASE."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product

from bench.results.cells import Cell, grouped

Key = Callable[[Cell], Hashable]

# Each list of keys runs from the strictest match to the loosest.
_NETS: list[Key] = [
    lambda cell: (cell.net.name, cell.net.content),
    lambda cell: (cell.net.content or cell.net.name, cell.net.outputs),
    lambda cell: cell.net.name,
]
_PLACES: list[Key] = [
    lambda cell: cell.setup,
    lambda cell: (cell.setup.name, cell.setup.hardware),
    lambda cell: cell.setup.name,
    lambda cell: cell.setup.hardware,
]
_BUILDS: list[Key] = [
    lambda cell: (cell.net, cell.build, cell.result.thread_count, cell.result.workload.graph_sha256),
    lambda cell: (cell.net, cell.build, cell.result.thread_count),
    lambda cell: (cell.net, cell.variant, cell.result.workload.graph_sha256),
    lambda cell: (cell.net, cell.variant),
    lambda cell: cell.variant,
    lambda cell: None,
]


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[Cell, Cell]]
    only_in_base: list[Cell]
    only_in_new: list[Cell]


def match(base: Sequence[Cell], new: Sequence[Cell]) -> Matches:
    """Pairs cells that have the same network (by content or name), input, precision and batch size.

    If several cells match equally well, the newest are paired first.
    """
    places = list(_PLACES)
    if all(len({cell.setup.name for cell in side}) == 1 for side in (base, new)):
        places.append(lambda cell: None)
    partners: dict[Cell, Cell] = {}
    for keys in product(places, _NETS, _BUILDS):
        taken = {*partners, *partners.values()}
        olds, news = (_candidates(side, taken, keys) for side in (base, new))
        for key, cells in news.items():
            partners.update(zip(cells, olds.get(key, ()), strict=False))
    taken = {*partners, *partners.values()}
    return Matches(
        [(partners[cell], cell) for cell in new if cell in partners],
        [cell for cell in base if cell not in taken],
        [cell for cell in new if cell not in taken],
    )


def _candidates(side: Sequence[Cell], taken: set[Cell], keys: Sequence[Key]) -> dict[Hashable, list[Cell]]:
    free = sorted((cell for cell in side if cell not in taken), key=lambda c: c.result.created, reverse=True)
    return grouped(
        free,
        lambda c: (c.net.item, c.net.values, c.result.precision, c.result.batch, *(key(c) for key in keys)),
    )
