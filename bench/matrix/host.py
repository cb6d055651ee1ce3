"""The host's share of a cell, which all the devices of a run draw on."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

from bench.agent.hardware import boot_id
from bench.agent.wire import Payload
from bench.devices.connection import caffe_chunks
from bench.frontends.base import CaffeProgram
from bench.graph import sha256_of
from bench.matrix.machines import Activity, Machines
from bench.matrix.plan import Cell
from bench.precision import at_precision
from bench.precision.half import has_half_nodes
from bench.precision.keep import kept_tensors


@dataclass(frozen=True)
class Shipment:
    """What a device builds from."""

    chunks: Payload
    sha256: str
    program: CaffeProgram | None
    warning: str | None
    fp32_tensors: list[str]


class Host:
    def __init__(self, cancel: threading.Event | None = None) -> None:
        self.machines = Machines(cancel or threading.Event())
        self._boot = boot_id()
        self._lock = threading.Lock()
        self._shipments: WeakValueDictionary[tuple[object, ...], Shipment] = WeakValueDictionary()
        self._latest: Shipment | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        """One job at a time, since each may hold a net's weights twice over."""
        with self._lock, self.machines.doing(self._boot, Activity.HEAVY):
            yield

    def sending(self) -> AbstractContextManager[None]:
        return self.machines.doing(self._boot, Activity.LIGHT)

    def feeding(self, machine: str, activity: Activity) -> AbstractContextManager[None]:
        """Decoding here, for an engine there."""
        return self.machines.doing_all([(self._boot, Activity.HEAVY), (machine, activity)])

    def shipment(self, cell: Cell, opset: int | None) -> Shipment:
        """Devices that want the same graph at about the same time share one copy."""
        key = (cell.workload.frontend, cell.batch, cell.precision, opset, cell.keep_fp32)
        with self.working():
            if not (shipment := self._shipments.get(key)):
                self._latest = None
                self._latest = self._shipments[key] = shipment = _prepare(cell, opset)
        return shipment


def _prepare(cell: Cell, opset: int | None) -> Shipment:
    frontend, program, warning, fp32_tensors = cell.workload.frontend, None, None, []
    if opset is None:
        program = frontend.caffe_program(cell.batch)
        chunks = caffe_chunks(program)
    else:
        kept = cell.workload.nodes_of(cell.keep_fp32, cell.batch, opset) if cell.keep_fp32 else ()
        graph = at_precision(frontend.graph(cell.batch, opset, logits=True), cell.precision, kept)
        chunks, fp32_tensors = graph.chunks(), kept_tensors(graph)
        if cell.precision == "fp16" and not has_half_nodes(graph):
            warning = "The fp16 pass leaves every layer of this net as it is. Compare with fp32."
    return Shipment(chunks, sha256_of(chunks), program, warning, fp32_tensors)
