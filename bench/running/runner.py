"""Implements `bench run`: plans the studies, and runs the devices in parallel, one cell at a time on each."""

import gc
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from bench.core.errors import BenchError
from bench.core.files import StrPath
from bench.core.keywords import accepting
from bench.devices.config import Device
from bench.devices.connection import Connection
from bench.devices.pipe import Cancelled
from bench.results.schema import Result
from bench.results.selection import is_within_limit
from bench.results.store import prepare_folder
from bench.running.application import run_application
from bench.running.application_plan import ApplicationCell, plan_run
from bench.running.cell import run_cell
from bench.running.host import Host
from bench.running.observer import Observer
from bench.running.outcome import blank_result, failed
from bench.running.plan import in_order_of_work, load_workloads, next_batch
from bench.running.planned_cell import Cell
from bench.running.storing import Store
from bench.running.testbed import Builder, Pacing, Testbed
from bench.study import files
from bench.study.model import Study

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_MEMORY_FOR_A_BUILDER = 20 * 10**9  # on a smaller GPU, an engine may need what an idle builder holds


@accepting(Study.declared())
def run(
    workloads: Any = (),
    *,
    observer: Observer | None = None,
    save_study: StrPath | None = None,
    **keywords: Any,
) -> list[Result]:
    """Measures workloads, or the runs of a study file, as `bench run` does, and returns the results.

    Bad input raises an error before any cell runs. A cell that fails gives a result with the status "failed".
    """
    return run_studies(files.studies_of(workloads, keywords), observer or Observer(), save_study)


def run_studies(
    studies: Sequence[Study], observer: Observer, save_study: StrPath | None = None
) -> list[Result]:
    fleet = _Fleet(observer)
    with _collecting_seldom():
        _plan(studies, fleet, save_study)
    return fleet.run()


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Importing PyTorch and exporting with it make millions of objects, which a collection goes through."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _plan(studies: Sequence[Study], fleet: "_Fleet", save_study: StrPath | None) -> None:
    """Leaves the cells to the fleet alone, so that a workload's weights are freed after its last cell."""
    runs = list(zip(studies, load_workloads(studies), strict=True))
    for study, workloads in runs:
        fleet.add(plan_run(study, workloads), Store(study))
    if save_study:
        files.save_study(save_study, runs)


@dataclass(frozen=True)
class _Job:
    place: int  # in the list of results
    cell: Cell
    store: Store

    @property
    def size(self) -> int:
        """How many results it gives. Each counts as a cell in the progress."""
        return len(self.cell.at_each_size())


class _Fleet:
    """Runs a thread for each device. However it ends, finished results are on disk and no agent is left."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._pacing = observer, Pacing()
        self._pacings: dict[Device, Pacing] = {}  # of the devices that build in a second agent
        self._cancel = threading.Event()
        self._host = Host(self._cancel)
        self._stores: list[Store] = []
        self._queues: dict[Device, deque[_Job]] = defaultdict(deque)
        self._results: list[tuple[int, Result]] = []
        self._unreachable: dict[Device, str] = {}
        self._errors: list[BaseException] = []
        # The observer is called on the thread that started the run. None says that a thread has ended.
        self._news: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._places = self._planned = 0

    def add(self, cells: Sequence[Cell], store: Store) -> None:
        self._stores.append(store)
        for index in in_order_of_work(cells):
            job = _Job(self._places + index, cells[index], store)
            # A batch search goes on from its first cell, so that cell is queued even if it is finished.
            if not job.cell.extras.max_latency and (results := store.finished(job.cell)):
                self._results += ((job.place, result) for result in results)
            else:
                self._queues[job.cell.device].append(job)
        self._places += len(cells)

    def run(self) -> list[Result]:
        studies = [store.study for store in self._stores]
        if any(study.resume for study in studies):
            self._observer.resumed(len(self._results))
        with ExitStack() as stack:
            # Connect to local devices first, since a problem with one is a usage error and is quick to find.
            here = {d: stack.enter_context(Connection(d, self._cancel)) for d in self._queues if d.is_here}
            for study in studies:
                if study.extras.save_outputs:
                    prepare_folder(study.extras.save_outputs, "--save-outputs")
                prepare_folder(study.out)
            self._count(sum(job.size for queue in self._queues.values() for job in queue))
            stack.enter_context(closing(self._host))
            threads: list[threading.Thread] = []
            stack.callback(self._stop, threads)
            for name in dict.fromkeys(device.name for device in self._queues):
                thread = threading.Thread(target=self._drive, args=[name, here], daemon=True)
                thread.start()
                threads.append(thread)
            for _ in threads:
                for tell in iter(self._news.get, None):
                    tell()
        if self._errors:
            raise self._errors[0]
        self._record_the_unreachable()
        return [result for _, result in sorted(self._results, key=lambda pair: (pair[0], pair[1].batch))]

    def _stop(self, threads: list[threading.Thread]) -> None:
        self._cancel.set()
        for thread in threads:
            thread.join()

    def _drive(self, name: str, here: dict[Device, Connection]) -> None:
        """Works through the queues of one device. It has several if the runs give it different settings."""
        problem = None
        try:
            for device in (device for device in self._queues if device.name == name):
                self._tell(self._observer.device_stage, name, name, "connecting")
                try:
                    connection = here.get(device) or Connection(device, self._cancel)
                except BenchError as error:
                    self._unreachable[device] = problem = str(error)
                    continue
                with connection, closing(Builder(connection, self._cancel)) as builder:
                    queue = self._fitted(self._queues[device], connection)
                    memory = (connection.description.gpu or {}).get("gpu_memory_bytes") or 0
                    if len(queue) > 1 and memory >= _MEMORY_FOR_A_BUILDER:
                        self._pacings[device] = replace(self._pacing, builder=builder.connection)
                    while queue:
                        self._finish(queue.popleft(), connection, queue[0].cell if queue else None)
        except Cancelled:
            pass
        except BaseException as error:  # such as a full disk on the host, which must stop every device
            self._errors.append(error)
            self._cancel.set()
        finally:
            self._tell(self._observer.device_done, name, problem)
            self._news.put(None)

    def _fitted(self, queue: deque[_Job], connection: Connection) -> deque[_Job]:
        """Drops the settings that the device ignores, and then the cells that differed only in those."""
        kept, seen = deque[_Job](), set()
        while queue:
            job = queue.popleft()
            cell = job.cell.fitted_to(connection.description)
            key = (job.store, id(cell.workload), cell.batch, cell.options)
            if key not in seen or cell is job.cell:
                kept.append(replace(job, cell=cell))
            else:
                self._tell(self._count, -job.size)
            seen.add(key)
        return kept

    def _finish(self, job: _Job, connection: Connection, following: Cell | None) -> None:
        cell = job.cell
        if not cell.extras.max_latency:
            self._measure(job, connection, following)
            return
        fits = {cell.batch: is_within_limit(*self._measure(job, connection))}
        while (batch := next_batch(fits, cell.batches)) and cell.workload.nearest_batch(batch) == batch:
            self._tell(self._count, 1)
            fits[batch] = is_within_limit(*self._measure(replace(job, cell=cell.at_batch(batch)), connection))

    def _measure(self, job: _Job, connection: Connection, following: Cell | None = None) -> list[Result]:
        cell, observer = job.cell, self._observer
        bed = Testbed(
            connection,
            self._host,
            announce=partial(self._tell, observer.device_stage, cell.device.name, cell.title),
            advance=partial(self._tell, observer.device_progress, cell.device.name),
            pacing=self._pacings.get(connection.device, self._pacing),
            is_alone=len({device.name for device in self._queues}) == 1,
        )
        results = job.store.finished(cell) or list(map(job.store.keep, self._run(cell, bed, following)))
        for result in results:
            self._results.append((job.place, result))
            self._tell(observer.finished, result)
        if names := cell.names_left_out:
            self._tell(observer.left_out, names)
        return results

    def _run(self, cell: Cell, bed: Testbed, following: Cell | None) -> list[Result]:
        if isinstance(cell, ApplicationCell):
            return [run_application(cell, bed, {result.cell_sha256: result for _, result in self._results})]
        return run_cell(cell, bed, None if isinstance(following, ApplicationCell) else following)

    def _tell(self, listener: Callable[..., None], *news: object) -> None:
        self._news.put(partial(listener, *news))

    def _count(self, cells: int) -> None:
        self._planned += cells
        self._observer.planned(self._planned)

    def _record_the_unreachable(self) -> None:
        if self._unreachable and len(self._unreachable) == len(self._queues):
            raise BenchError("\n".join(dict.fromkeys(self._unreachable[device] for device in self._queues)))
        for device, problem in self._unreachable.items():
            for job in self._queues[device]:
                for cell in job.cell.at_each_size():
                    result = job.store.keep(failed(blank_result(cell, None), problem))
                    self._results.append((job.place, result))
                    self._observer.finished(result)
