"""Measures the cells of a search one by one on its devices, and stores each result."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from bench.core.notices import Warn
from bench.devices.config import Device
from bench.devices.connection import Connection
from bench.devices.link import AgentError
from bench.devices.pipe import Cancelled
from bench.results.schema import Result
from bench.running.cell import run_cell
from bench.running.host import Host
from bench.running.observer import Observer, Stage
from bench.running.outcome import warned
from bench.running.planned_cell import Cell
from bench.running.storing import Store
from bench.running.testbed import Builder, Pacing, Testbed
from bench.study.model import Study

_TRIAL_SECONDS = 1.0
_TRIAL_PROCESSES = 3


class Lab:
    """What the searches of all devices share: the host, the clock and the results so far."""

    def __init__(self, stack: ExitStack, study: Study, observer: Observer, max_drop: float | None) -> None:
        self.stack, self.observer = stack, observer
        self.cancel = threading.Event()
        self.host = stack.enter_context(closing(Host(self.cancel)))
        self.results: list[Result] = []
        self._store, self._max_drop = Store(study), max_drop

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Ends its block once the time is up, even in the middle of a build."""
        timer = threading.Timer(seconds, self.cancel.set)
        timer.start()
        try:
            with suppress(Cancelled):
                yield
        finally:
            timer.cancel()
            timer.join()
        self.cancel.clear()

    def keep(self, result: Result) -> Result:
        if result.drop_limit is None:  # so that `bench engine` accepts the loss that the search accepted
            result = replace(result, drop_limit=self._max_drop)
        result = self._store.keep(result)
        self.results.append(result)
        self.observer.finished(result)
        return result


class Trials:
    """Measures cells on one device."""

    def __init__(self, lab: Lab, device: Device) -> None:
        self._lab = lab
        self._connection = lab.stack.enter_context(Connection(device, lab.cancel))
        self._builder = lab.stack.enter_context(closing(Builder(self._connection, lab.cancel)))
        self._is_resting = False
        self.found = self._connection.description
        self.timing_seconds: dict[str, float] = {}  # what each cell took, apart from calibrating and building

    def rest(self) -> None:
        """Stops the device's agents, which frees their memory. The next cell starts one again."""
        self._builder.close()
        self._connection.close()
        self._is_resting = True

    def briefly(self, cell: Cell, has_a_chance: Callable[[Result], bool]) -> Result:
        usual = Pacing()
        pacing = Pacing(
            seconds=min(usual.seconds, _TRIAL_SECONDS),
            processes=min(usual.processes, _TRIAL_PROCESSES),
            patience_seconds=0,
            has_a_chance=has_a_chance,
            builder=self._builder.connection,
        )
        # With no hash of its cell, --resume does not take it for a finished run.
        return self._lab.keep(replace(warned(self._run(cell, pacing), Warn.BRIEF_TRIAL()), cell_sha256=None))

    def fully(self, cell: Cell) -> Result:
        if not self._is_resting:
            with suppress(AgentError):  # the cell's result says so if the device is gone
                self._connection.renew()
        return self._lab.keep(self._run(cell, Pacing(patience_seconds=0)))

    def _run(self, cell: Cell, pacing: Pacing) -> Result:
        lab, name = self._lab, cell.device.name
        if lab.cancel.is_set():
            raise Cancelled
        built, self._is_resting = time.monotonic(), False

        def announce(stage: str) -> None:
            nonlocal built
            if stage is Stage.CHECKING:
                built = time.monotonic()
            lab.observer.device_stage(name, cell.title, stage)

        advance = partial(lab.observer.device_progress, name)
        try:
            (result,) = run_cell(cell, Testbed(self._connection, lab.host, announce, advance, pacing))
        finally:
            lab.observer.device_done(name, None)
        self.timing_seconds[cell.sha256] = time.monotonic() - built
        return result
