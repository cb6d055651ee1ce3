"""Arranges results for the page: one section for each device."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.results.schema import Result, WorkloadFacts


@dataclass(frozen=True)
class Section:
    """The same name on other hardware, or with another runtime, is another section."""

    device: str
    hardware: str
    backend: str
    rows: list[Result]

    @property
    def charted(self) -> list[Result]:
        """The newest result of each cell, if it has a figure."""
        newest = {_cell_of(row): row for row in sorted(self.rows, key=lambda row: row.created)}
        shown = {id(row) for row in newest.values()}
        return [r for r in self.rows if id(r) in shown and r.status == "ok" and r.timing.median_ms]


def _cell_of(result: Result) -> tuple[object, ...]:
    workload = result.workload
    inputs = repr(workload.inputs), repr(workload.outputs)
    return (
        workload.name,
        workload.weights,
        workload.macs,
        inputs,
        result.precision,
        result.batch,
        result.effort,
        repr(result.keep_fp32),
    )


def _by_work(workload: WorkloadFacts) -> tuple[int, str]:
    return workload.macs or 0, workload.name


def sections(results: Iterable[Result]) -> list[Section]:
    """GPUs first. Within a device, the lightest workload first."""
    grouped = defaultdict(list)
    for result in results:
        device, backend = result.device, f"{result.backend.name} {result.backend.version}"
        grouped[device.kind != "gpu", device.name, device.hardware, backend].append(result)
    return [
        Section(
            *key[1:],
            sorted(rows, key=lambda r: (_by_work(r.workload), r.batch, r.precision != "fp32", r.created)),
        )
        for key, rows in sorted(grouped.items())
    ]


def distinct_workloads(results: Sequence[Result]) -> list[WorkloadFacts]:
    return sorted(
        {(w.name, w.parameters, w.macs): w for w in (r.workload for r in results)}.values(), key=_by_work
    )
