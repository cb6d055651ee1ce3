"""Defines the measures that the gate can compare: latency, throughput, energy and memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from bench.core.errors import BenchError
from bench.results.schema import Result

Verdict = Literal["faster", "slower", "better", "worse", "same", "cannot tell"]


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    # Functions that read the value from a result. The first that works for both results is used.
    readers: tuple[Callable[[Result], float | None], ...]
    regression: str  # the message for a regression, with {} for the percentage
    # The relative variation between processes, which the interval of a single run does not include.
    between_gpu_runs: float
    between_cpu_runs: float
    is_higher_better: bool = False
    is_of_speed: bool = True

    def verdict(self, has_risen: bool) -> Verdict:
        if has_risen == self.is_higher_better:
            return "faster" if self.is_of_speed else "better"
        return "slower" if self.is_of_speed else "worse"

    def between_runs(self, is_on_a_cpu: bool) -> float:
        return self.between_cpu_runs if is_on_a_cpu else self.between_gpu_runs

    def shown(self, result: Result) -> float | None:
        """Returns the figure that tables show: the median of a speed, and the engine's own memory."""
        return self.readers[-1 if self.is_of_speed else 0](result)

    def reader(self, *results: Result) -> Callable[[Result], float | None]:
        return next((read for read in self.readers if all(map(read, results))), self.readers[0])


def undisturbed_ms(result: Result) -> float | None:
    """Returns the time of the quickest samples, or None unless the result was timed in several processes.

    Other work on a CPU only adds time. It can double the median for minutes, but a moment of quiet is enough
    to put this low percentile right.
    """
    timing = result.timing
    if not (timing.process_medians_ms and timing.samples_ms):
        return None
    return sorted(timing.samples_ms)[len(timing.samples_ms) // 100]


def _undisturbed_throughput(result: Result) -> float | None:
    return 1000 * result.batch / ms if (ms := undisturbed_ms(result)) else None


def _megabytes(count: int | None) -> float | None:
    return count / 1e6 if count else None


# On an H100, latency and throughput differ by up to 0.33% between processes, and energy by 2.5%.
# A shared CPU drifts by 8% from one minute to the next.
LATENCY = Measure(
    "latency", "ms", (undisturbed_ms, lambda r: r.timing.median_ms), "it takes {}% longer", 0.005, 0.1
)
MEASURES = (
    LATENCY,
    Measure(
        "throughput",
        "items/s",
        (_undisturbed_throughput, lambda r: r.timing.throughput),
        "its throughput is {}% lower",
        0.005,
        0.1,
        True,
    ),
    Measure(
        "energy",
        "mJ/item",
        (lambda r: r.energy_per_item_mj,),
        "it takes {}% more energy",
        0.03,
        0.1,
        is_of_speed=False,
    ),
    Measure(
        "memory",
        "MB",
        (
            lambda r: _megabytes(r.engine.memory_bytes),
            lambda r: _megabytes(r.telemetry.memory_used_bytes if r.telemetry else None),
        ),
        "it takes {}% more memory",
        0.0,
        0.05,
        is_of_speed=False,
    ),
)


def find_measure(name: str) -> Measure:
    known = {measure.name: measure for measure in MEASURES}
    if name.lower() not in known:
        raise BenchError(f'--on is "{name}". Choose from {", ".join(known)}.')
    return known[name.lower()]
