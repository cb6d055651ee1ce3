"""Groups results into a section for each device, and lists the distinct workloads in them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.results.cells import cells_of, grouped
from bench.results.schema import Result, WorkloadFacts


@dataclass(frozen=True)
class Section:
    """The results of one device. The same device name with other hardware or runtime gets its own section."""

    device: str
    hardware: str
    backend: str
    rows: list[Result]

    @property
    def charted(self) -> list[Result]:
        """Returns the newest result of each cell, if that result has a latency."""
        return [cell.result for cell in cells_of(self.rows) if cell.latency]


def _by_work(workload: WorkloadFacts) -> tuple[int, str]:
    return workload.macs or 0, workload.name


def sections(results: Iterable[Result]) -> list[Section]:
    """Returns a section for each device, GPUs first. Within a section, workloads are in order of MACs."""
    return [
        Section(*setup[1:], [result for cell in cells for result in cell.history])
        for setup, cells in grouped(cells_of(results), lambda cell: cell.setup).items()
    ]


def distinct_workloads(results: Sequence[Result]) -> list[WorkloadFacts]:
    return sorted(
        {(w.name, w.parameters, w.macs): w for w in (r.workload for r in results)}.values(), key=_by_work
    )
