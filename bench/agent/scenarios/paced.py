"""Paces inferences as a camera does: frames come at a fixed rate, and only the newest one is kept."""

import math
import time
from typing import Callable, List, Sequence

from ..backends.base import Engine
from ..wire import Fields

PERCENTILES = (50, 90, 95, 99)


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
