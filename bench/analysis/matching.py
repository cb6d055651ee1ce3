"""Pairs each cell in NEW with its counterpart in BASE, and finds how their networks and data differ."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product

from bench.core import formats
from bench.results.cells import StoredCell, grouped, scores_on_one_set
from bench.results.schema import WorkloadFacts

_FACTS: dict[str, Callable[[WorkloadFacts], str]] = {
    "Name": lambda net: net.name,
    "Net": lambda net: (net.net_sha256 or "")[:12],
    "Graph": lambda net: (net.graph_sha256 or "")[:12],
    "MACs": lambda net: formats.scaled(net.macs),
    "Parameters": lambda net: formats.scaled(net.parameters),
    "Outputs": lambda net: ", ".join(net.outputs),
}
Key = Callable[[StoredCell], Hashable]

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


def workload_changes(before: WorkloadFacts, after: WorkloadFacts) -> dict[str, list[str]]:
    pairs = {name: (read(before), read(after)) for name, read in _FACTS.items()}
    return {name: [old, now] for name, (old, now) in pairs.items() if old and now and old != now}


def data_changes(base: StoredCell, new: StoredCell) -> dict[str, list[str]]:
    sets = [cell.scored.accuracy.score_sets[0] for cell in (base, new) if cell.scored]
    if len(sets) < 2 or scores_on_one_set(base, new):
        return {}
    marks = [f"{s.items:,} items of {s.name} ({(s.items_sha256 or s.tensors_sha256)[:12]})" for s in sets]
    return {"Data, so accuracy is not compared": marks}


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[StoredCell, StoredCell]]
    only_in_base: list[StoredCell]
    only_in_new: list[StoredCell]


def match(base: Sequence[StoredCell], new: Sequence[StoredCell]) -> Matches:
    """Pairs cells that have the same network (by content or name), input, precision and batch size.

    If several cells match equally well, the newest are paired first.
    """
    places = list(_PLACES)
    if all(len({cell.setup.name for cell in side}) == 1 for side in (base, new)):
        places.append(lambda cell: None)
    partners: dict[StoredCell, StoredCell] = {}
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


def _candidates(
    side: Sequence[StoredCell], taken: set[StoredCell], keys: Sequence[Key]
) -> dict[Hashable, list[StoredCell]]:
    free = sorted((cell for cell in side if cell not in taken), key=lambda c: c.result.created, reverse=True)
    return grouped(
        free,
        lambda c: (c.net.item, c.net.values, c.result.precision, c.result.batch, *(key(c) for key in keys)),
    )
