"""Runs the devices in parallel, measuring one cell at a time on each."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from bench.check.reference import References
from bench.core.errors import BenchError
from bench.devices.config import Device
from bench.devices.connection import Connection
from bench.devices.pipe import Cancelled
from bench.results.batches import is_within_limit
from bench.results.schema import Result
from bench.results.store import prepare_folder, save_result
from bench.running import outcome
from bench.running.batches import next_batch
from bench.running.cell import run_cell
from bench.running.host import Host
from bench.running.observer import Observer
from bench.running.origin import Origin
from bench.running.plan import Cell
from bench.running.resume import Earlier

# A device's queue of cells, each with its index in the run. A workload's weights are freed once its last cell
# is done.
Lane = deque[tuple[int, Cell]]


class Fleet:
    def __init__(self, out: Path, observer: Observer, earlier: Earlier, label: str | None = None) -> None:
        self._out, self._observer, self._earlier = out, observer, earlier
        self._origin = Origin.here(label or None)
        self._cancel = threading.Event()
        self._host, self._references = Host(self._cancel), References(self._cancel)
        self._news: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._results: dict[int, Result] = {}
        self._unreachable: dict[Device, str] = {}
        self._errors: list[BaseException] = []
        # The results of each batch sweep's later cells, keyed by the index of its first cell.
        self.swept: dict[int, list[Result]] = {}
        self._planned = 0

    def run(self, lanes: dict[Device, Lane]) -> dict[int, Result]:
        """Measures every queued cell, and returns the results keyed by each cell's index in the run.

        However the run ends, finished results are on disk and no agent is left running.
        """
        with ExitStack() as stack:
            stack.enter_context(closing(self._references))
            # Connect to local devices first, since a problem with one is a usage error and is quick to find.
            here = {d: stack.enter_context(Connection(d, self._cancel)) for d in lanes if d.is_here}
            prepare_folder(self._out)
            self._plan(sum(map(len, lanes.values())))
            stack.enter_context(closing(self._host))
            stack.callback(self._stop, threads := [])
            for device, lane in lanes.items():
                thread = threading.Thread(
                    target=self._drive, args=[device, lane, here.get(device)], daemon=True
                )
                thread.start()
                threads.append(thread)
            for _ in threads:
                for tell in iter(self._news.get, None):
                    tell()
        if self._errors:
            raise self._errors[0]
        self._record_the_unreachable(lanes)
        return self._results

    def _stop(self, threads: list[threading.Thread]) -> None:
        self._cancel.set()
        for thread in threads:
            thread.join()

    def _drive(self, device: Device, lane: Lane, connection: Connection | None) -> None:
        try:
            if connection := connection or self._connect(device):
                with connection:
                    self._fit(lane, connection)
                    while lane:
                        self._finish(*lane.popleft(), connection, lane[0][1] if lane else None)
        except Cancelled:
            pass
        except BaseException as error:  # such as a full disk on the host, which must stop every device
            self._errors.append(error)
            self._cancel.set()
        finally:
            self._news.put(partial(self._observer.device_done, device.name, self._unreachable.get(device)))
            self._news.put(None)

    def _connect(self, device: Device) -> Connection | None:
        self._tell_stage(device.name, device.name, "connecting")
        try:
            return Connection(device, self._cancel)
        except BenchError as error:
            self._unreachable[device] = str(error)
            return None

    def _fit(self, lane: Lane, connection: Connection) -> None:
        """Drops the settings that the device ignores, and then the cells that differed only in those."""
        count, seen = len(lane), set[object]()
        for _ in range(count):
            place, planned = lane.popleft()
            cell = planned.fitted_to(connection.description)
            if (key := (id(cell.workload), cell.batch, cell.options)) not in seen or cell is planned:
                lane.append((place, cell))
            seen.add(key)
        if len(lane) < count:
            self._news.put(partial(self._plan, len(lane) - count))

    def _finish(self, place: int, cell: Cell, connection: Connection, following: Cell | None) -> None:
        is_sweep = cell.extras.max_latency_ms is not None
        self._results[place] = result = self._measure(cell, connection, None if is_sweep else following)
        fits = {cell.batch: is_within_limit(result)}
        while (
            is_sweep
            and (batch := next_batch(fits, cell.swept))
            and cell.workload.nearest_batch(batch) == batch
        ):
            self._news.put(partial(self._plan, 1))
            result = self._measure(cell.at_batch(batch), connection, None)
            self.swept.setdefault(place, []).append(result)
            fits[batch] = is_within_limit(result)

    def _measure(self, cell: Cell, connection: Connection, following: Cell | None) -> Result:
        announce = partial(self._tell_stage, cell.device.name, cell.title)
        advance = partial(self._tell_progress, cell.device.name)
        result = self._earlier.finished(cell) or self._keep(
            run_cell(cell, connection, self._references, announce, self._host, advance, following)
        )
        self._news.put(partial(self._observer.finished, result))
        if names := cell.names_left_out:
            self._news.put(partial(self._observer.left_out, names))
        return result

    def _keep(self, result: Result) -> Result:
        result = self._origin.stamped(result)
        if same := self._earlier.same_refusal(result):
            return same
        save_result(result, self._out)
        return result

    def _plan(self, cells: int) -> None:
        self._planned += cells
        self._observer.planned(self._planned)

    def _tell_stage(self, device: str, title: str, stage: str) -> None:
        self._news.put(partial(self._observer.device_stage, device, title, stage))

    def _tell_progress(self, device: str, done: int, total: int) -> None:
        self._news.put(partial(self._observer.device_progress, device, done, total))

    def _record_the_unreachable(self, lanes: dict[Device, Lane]) -> None:
        if self._unreachable and len(self._unreachable) == len(lanes):
            raise BenchError("\n".join(self._unreachable[device] for device in lanes))
        for device, problem in self._unreachable.items():
            for place, cell in lanes[device]:
                self._results[place] = self._keep(outcome.failed(outcome.blank_result(cell, None), problem))
                self._observer.finished(self._results[place])
