"""Does the host's part of the work on each cell. All the devices of a run share one `Host`."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

from bench.agent.hardware import boot_id
from bench.core.external import release_mapped
from bench.core.progress import Progress
from bench.devices.pipe import Cancelled
from bench.precision.ports import halved_sides, takes_int8
from bench.results.schema import Accuracy
from bench.running.machines import Activity, Machines
from bench.running.plan import Cell
from bench.running.shipment import Shipment, Wanted, prepare

T = TypeVar("T")


class Host:
    def __init__(self, cancel: threading.Event | None = None) -> None:
        self._cancel = cancel or threading.Event()
        self.machines = Machines(self._cancel)
        self.boot = boot_id()
        self._lock = threading.Lock()
        self._shipments: WeakValueDictionary[tuple[object, ...], Shipment] = WeakValueDictionary()
        self._latest: Shipment | None = None
        self._helper = ThreadPoolExecutor(1)
        self._next: dict[str, Future[Shipment]] = {}  # by device
        # The first scores of each configuration with their warnings, for its smaller batch sizes.
        self.scored: dict[object, tuple[Accuracy, list[str]]] = {}

    def close(self) -> None:
        self._helper.shutdown(cancel_futures=True)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Allows one heavy job at a time, since each may hold two copies of a network's weights."""
        with self._lock, self.machines.doing(self.boot, Activity.HEAVY):
            yield
            release_mapped()

    def sending(self) -> AbstractContextManager[None]:
        return self.machines.doing(self.boot, Activity.LIGHT)

    def feeding(self, machine: str, activity: Activity) -> AbstractContextManager[None]:
        """Reserves the host for decoding data, and `machine` for running the engine on that data."""
        return self.machines.doing_all([(self.boot, Activity.HEAVY), (machine, activity)])

    def meanwhile(self, job: Callable[[], T]) -> Future[T]:
        return self._helper.submit(job)

    def shipment(self, cell: Cell, wanted: Wanted, progress: Progress = lambda done, total: None) -> Shipment:
        """Returns the cell's shipment. Devices that need one graph at about the same time share a copy."""

        def advance(done: int, total: int) -> None:
            if self._cancel.is_set():
                raise Cancelled
            if total:
                progress(done, total)

        graph_options = (
            cell.precision,
            cell.options.keep_fp32,
            halved_sides(cell.options.chosen),
            takes_int8(cell.options.chosen),
            cell.options.rewrites,
            cell.calibration,
        )
        key = (
            cell.workload.frontend,
            cell.workload.engine,
            cell.batch,
            *graph_options,
            wanted if cell.calibration else wanted.unquantized,
        )
        with self.working():
            if not (shipment := self._shipments.get(key)):
                self._latest = None
                self._latest = self._shipments[key] = shipment = prepare(cell, wanted, advance)
        return shipment

    def expect(self, device: str, cell: Cell | None, wanted: Wanted) -> None:
        """Starts preparing a device's next graph in the background.

        An error is ignored here, because it happens again when the cell asks for its graph.
        """
        if earlier := self._next.pop(device, None):
            earlier.cancel()
        if cell:
            self._next[device] = self.meanwhile(lambda: self.shipment(cell, wanted))
