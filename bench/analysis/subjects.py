"""Finds how two paired cells differ in their network and data, rather than in their conditions."""

from collections.abc import Callable

from bench.results import figures
from bench.results.cells import Cell, scores_on_one_set
from bench.results.schema import WorkloadFacts

_FACTS: dict[str, Callable[[WorkloadFacts], str | None]] = {
    "Name": lambda net: net.name,
    "Net": lambda net: net.net_sha256 and net.net_sha256[:12],
    "Graph": lambda net: net.graph_sha256 and net.graph_sha256[:12],
    "MACs": lambda net: figures.scaled(net.macs),
    "Parameters": lambda net: figures.scaled(net.parameters),
    "Outputs": lambda net: ", ".join(net.outputs),
}


def net_changes(base: Cell, new: Cell) -> dict[str, list[str]]:
    return workload_changes(base.result.workload, new.result.workload)


def workload_changes(before: WorkloadFacts, after: WorkloadFacts) -> dict[str, list[str]]:
    pairs = {name: (read(before), read(after)) for name, read in _FACTS.items()}
    return {name: [old, now] for name, (old, now) in pairs.items() if old and now and old != now}


def data_changes(base: Cell, new: Cell) -> dict[str, list[str]]:
    sets = [data for cell in (base, new) if cell.scored and (data := cell.scored.accuracy.data)]
    if len(sets) < 2 or scores_on_one_set(base, new):
        return {}
    marks = [f"{s.items:,} items of {s.name} ({(s.items_sha256 or s.tensors_sha256)[:12]})" for s in sets]
    return {"Data, so accuracy is not compared": marks}
