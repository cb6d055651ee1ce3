"""What every backend offers."""

import importlib
import time
from statistics import median
from typing import Any, Callable, List, Optional, Tuple, Union

from .. import timing
from ..errors import Failure
from ..wire import Arrays, Fields, Message

MAX_NAME = 4000  # a fused layer's name joins those of all its parts
_MAX_PROFILED_RUNS = 50


def import_runtime(module: str, title: str, remedy: Union[str, Callable[[], str]]) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a missing driver or library raises all sorts
        advice = remedy() if callable(remedy) else remedy
        raise Failure("{} cannot be imported ({}). {}".format(title, error, advice)) from None


class Engine:
    """One net, built and ready to run."""

    facts: Fields
    exercised_ms: Optional[List[float]] = None  # an inference's time in each call of `exercise`

    def infer(self, inputs: Arrays) -> Arrays:
        """The inputs stay in place for `time`."""
        raise NotImplementedError

    def time(self, seconds: float) -> Tuple[Fields, Arrays]:
        """The figures, and the outputs that the timed runs left."""
        raise NotImplementedError

    def exercise(self) -> int:
        """Keeps the device busy for a moment, and gives how many inferences that was."""
        raise NotImplementedError

    def profile(self, seconds: float) -> List[Tuple[str, float]]:
        """Each layer's median time in milliseconds, in the order that they run."""
        raise NotImplementedError

    def time_streams(self, count: int, seconds: float) -> Tuple[Fields, Arrays]:
        """The figures with that many streams at once, and each one's outputs as `stream/name`."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Backend:
    gpu_address: Optional[str] = None  # tells one GPU of a machine from another

    def describe(self) -> Fields:
        raise NotImplementedError

    def load(self, recipe: Fields) -> Optional[Engine]:
        """An engine that was built earlier from the same recipe."""
        return None

    def build(self, request: Message) -> Engine:
        raise NotImplementedError


def layer_medians(run: Callable[[], List[Tuple[str, float]]], seconds: float) -> List[Tuple[str, float]]:
    """`run` gives the layers' times in one inference. The first only warms up."""
    run()
    start, runs = time.perf_counter(), [run()]
    while len(runs) < _MAX_PROFILED_RUNS and time.perf_counter() - start < seconds:
        runs.append(run())
    return [(same[0][0][:MAX_NAME], median(ms for _, ms in same)) for same in zip(*runs)]


def latency_fields(series: timing.Series, started: Optional[float] = None) -> Fields:
    return {
        "seconds": started and time.perf_counter() - started,
        "median_ms": series.median,
        "samples_ms": series.samples,
        "interval_ms": series.interval,
        "converged": series.converged,
        "hit_the_sample_cap": len(series.samples) >= timing.MAX_SAMPLES,
    }


class CpuEngine(Engine):
    """Timed by the wall clock, one inference after another."""

    _inputs: Arrays
    _outputs: Arrays

    def run(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def infer(self, inputs: Arrays) -> Arrays:
        self._inputs = inputs
        return self.run(inputs)

    def time(self, seconds: float) -> Tuple[Fields, Arrays]:
        started = time.perf_counter()
        typical = timing.warm_up(self._sample, seconds / 4)
        series = timing.measure(self._sample, timing.block_size(typical), seconds)
        mean = sum(series.samples) / len(series.samples)
        return dict(latency_fields(series, started), method="wall-clock", sustained_ms=mean), self._outputs

    def exercise(self) -> int:
        self.run(self._inputs)
        return 1

    def _sample(self, count: int) -> List[float]:
        samples = []
        for _ in range(count):
            start = time.perf_counter()
            self._outputs = self.run(self._inputs)
            samples.append((time.perf_counter() - start) * 1000)
        return samples
