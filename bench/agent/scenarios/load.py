"""Runs an engine under the load of a deployment: several streams, an MLPerf scenario or a camera."""

import math
import time
from statistics import median
from typing import Callable, List, Sequence, Tuple

from .. import telemetry, timing
from ..backends.base import Engine
from ..telemetry.sensors import Sensors
from ..wire import Arrays, Fields
from . import loadgen
from .drivers import burst_length, latencies, round_trips
from .loadgen import PERCENTILES

_TRIAL_RUNS = 5
PACED = "paced"
_TRIAL_SECONDS = 0.5


def time_streams(engine: Engine, count: int, seconds: float) -> Tuple[Fields, Arrays]:
    """Returns the timing figures, and each stream's outputs under the key `<stream index>/<output name>`."""
    runs = burst_length(median(latencies(engine, _TRIAL_RUNS)))
    streams = [engine]
    try:
        while len(streams) < count:
            streams.append(streams[-1].twin())
        for stream in streams:
            stream.forget_outputs()
        each_ms: List[float] = []

        def sample(rounds: int) -> List[float]:
            return [_round(streams, runs, each_ms) for _ in range(rounds)]

        timing.warm_up(sample, seconds / 4)
        del each_ms[:]
        figures = {"sustained_ms": timing.measure(sample, 1, seconds).median, "median_ms": median(each_ms)}
        return figures, {
            f"{index}/{name}": values
            for index, stream in enumerate(streams)
            for name, values in stream.outputs().items()
        }
    finally:
        for stream in streams[1:]:
            stream.close()


def _round(streams: List[Engine], runs: int, each_ms: List[float]) -> float:
    """Enqueues `runs` inferences on every stream, and returns the wall-clock milliseconds per inference.

    Each stream's own time per inference is appended to `each_ms`.
    """
    marked = [(stream, stream.marks(2)) for stream in streams]
    began = time.perf_counter()
    for stream, (start, _) in marked:
        stream.record(start)
    for _ in range(runs):
        for stream in streams:
            stream.enqueue()
    for stream, (_, end) in marked:
        stream.record(end)
    for stream in streams:
        stream.wait()
    elapsed = (time.perf_counter() - began) * 1000
    each_ms.extend(stream.elapsed_ms(start, end) / runs for stream, (start, end) in marked)
    return elapsed / (runs * len(streams))


def percentile(ordered: Sequence[float], rank: float) -> float:
    """Returns the smallest value that at least `rank` percent of the values do not exceed."""
    return ordered[max(0, math.ceil(len(ordered) * rank / 100) - 1)]


class Camera:
    def __init__(
        self,
        engine: Engine,
        rate: float,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._engine, self._rate, self._clock, self._sleep = engine, rate, clock, sleep
        self._start = clock()
        self._next = self._missed = 0
        self._latencies_ms: List[float] = []

    def serve(self) -> int:
        """Runs the newest frame, waits until there is another, and returns 1, the number of inferences."""
        if not self._latencies_ms:
            self._start = self._clock()
        newest = max(self._next, int((self._clock() - self._start) * self._rate))
        self._missed += newest - self._next
        self._engine.round_trip()
        self._latencies_ms.append(1000 * (self._clock() - self._arrival(newest)))
        self._next = newest + 1
        self._sleep(max(0.0, self._arrival(self._next) - self._clock()))
        return 1

    def figures(self, deadline_ms: float) -> Fields:
        ordered, seconds = sorted(self._latencies_ms), self._clock() - self._start
        return {
            "seconds": seconds,
            "inferences": len(ordered),
            "per_second": len(ordered) / seconds,
            "rate": self._rate,
            "deadline_ms": deadline_ms,
            "percentiles_ms": {f"p{rank}": percentile(ordered, rank) for rank in PERCENTILES},
            "missed": self._missed,
            "late": sum(ms > deadline_ms for ms in ordered),
        }

    def _arrival(self, frame: int) -> float:
        return self._start + frame / self._rate


def under_load(
    engine: Engine, load: Fields, sensors: Sensors, agents: Callable[[], int]
) -> Tuple[Fields, Arrays]:
    """Returns the scenario's figures, and the outputs of its last inference."""
    name, seconds, rate, deadline_ms = (load[key] for key in ("scenario", "seconds", "rate", "deadline_ms"))
    typical_ms = timing.warm_up(lambda count: round_trips(engine, count), _TRIAL_SECONDS)
    if name != PACED:
        trials = max(3, min(1000, int(1000 * _TRIAL_SECONDS / typical_ms)))
        typical_ms = median(round_trips(engine, trials))
        engine.forget_outputs()
        return loadgen.run(engine, name, typical_ms, seconds, rate, deadline_ms), engine.outputs()
    engine.forget_outputs()
    camera, start = Camera(engine, rate), time.perf_counter()
    measured = telemetry.watch(sensors, camera.serve, seconds, agents)
    while time.perf_counter() - start < seconds:
        camera.serve()
    figures = camera.figures(deadline_ms or 1000 / rate)
    figures.update(power_w=measured.get("power_w"), energy_mj=measured.get("energy_mj"))
    return figures, engine.outputs()
