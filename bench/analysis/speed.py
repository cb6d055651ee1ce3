"""Whether a change in latency, or in another figure, is more than chance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from bench.analysis.measures import LATENCY, Measure, undisturbed_ms
from bench.analysis.measures import Verdict as Verdict
from bench.results.cells import Cell
from bench.results.schema import Z_95, Result

BETWEEN_GPU_RUNS = LATENCY.between_gpu_runs
BETWEEN_CPU_RUNS = LATENCY.between_cpu_runs
# For engines whose rebuilds were not measured. Three builds spread by 2.3% on an H100, 3.8% on an H200.
BETWEEN_BUILDS = 0.04
_DEVIATIONS_IN_A_MAD = 1.4826
_STRAY = 0.25  # of only two runs, one that is this far from the other


@dataclass(frozen=True)
class Speed:
    verdict: Verdict
    base_ms: float | None = None
    new_ms: float | None = None
    # In percent.
    change: float | None = None
    uncertainty: float | None = None
    builds: Literal["measured", "assumed"] | None = None  # the spread in it, if the engines differ
    # What was judged, in the measure's unit.
    base_value: float | None = None
    new_value: float | None = None
    is_of_quickest_samples: bool = False


def judge_speed(base: Cell, new: Cell, threshold: float, measure: Measure = LATENCY) -> Speed:
    """`threshold` is the share of change that does not matter."""
    sides = base.result, new.result
    read = measure.reader(*sides)
    before, after = (read(side) if side.status == "ok" else None for side in sides)
    is_pooled = measure.is_of_speed and all(map(undisturbed_ms, sides))
    blank = Speed("cannot tell", base.latency or None, new.latency or None, is_of_quickest_samples=is_pooled)
    blank = replace(blank, base_value=before, new_value=after)
    if not (before and after):
        return blank
    if base.result == new.result:
        return replace(blank, verdict="same", change=0, uncertainty=0)
    is_on_a_cpu = base.setup.is_cpu or new.setup.is_cpu
    least = measure.between_cpu_runs if is_on_a_cpu else measure.between_gpu_runs
    within = (
        math.hypot(*map(_among_the_quickest, sides))
        if is_pooled
        else sum(_within_a_run(side, measure) for side in sides)
    )
    known = within + max(least, _between_runs(base, read))
    assumed = 0.0
    if base.result.engine.sha256 != new.result.engine.sha256:
        spreads = [side.builds.spread for side in sides if side.builds]
        if spreads and measure.is_of_speed and not is_pooled:
            before, after = (_typical_build(side, measure) for side in sides)
            blank, known = replace(blank, builds="measured"), known + max(spreads)
        else:
            blank, assumed = replace(blank, builds="assumed"), BETWEEN_BUILDS
    size = max(after / before, before / after) - 1
    verdict: Verdict = "same" if max(size, known) <= threshold else "cannot tell"
    if size > max(threshold, known + assumed):
        verdict = measure.verdict(after > before)
    if measure is LATENCY and not is_pooled:
        blank = replace(blank, base_ms=before, new_ms=after)
    change, uncertainty = 100 * (after / before - 1), 100 * (known + assumed)
    return replace(
        blank, verdict=verdict, change=change, uncertainty=uncertainty, base_value=before, new_value=after
    )


def _among_the_quickest(result: Result) -> float:
    """From the 1st percentile to the 5th. It is wide where the machine was hardly ever quiet."""
    return (undisturbed_ms(result, 0.05) or 1) / (undisturbed_ms(result) or 1) - 1


def _within_a_run(result: Result, measure: Measure) -> float:
    if measure.name == "memory":
        return 0
    timing = result.timing
    samples = timing.samples_ms or [0]
    low, high = timing.interval_ms or _round_the_median(sorted(samples))
    spread = abs(high - low) / 2
    return spread / (timing.median_ms or 1)


def _round_the_median(ordered: list[float]) -> tuple[float, float]:
    """The median's 95% interval, for a result that was stored without one."""
    skipped = max(0, int((len(ordered) - Z_95 * math.sqrt(len(ordered)) - 1) / 2))
    return ordered[skipped], ordered[-1 - skipped]


def _between_runs(base: Cell, read: Callable[[Result], float | None]) -> float:
    """The spread of BASE's repeats, which one stray run does not widen.

    NEW's repeats do not count, since among them the change itself would pass for noise.
    """
    built = base.result.engine.sha256, base.result.workload.graph_sha256
    runs = (run for run in base.history if (run.engine.sha256, run.workload.graph_sha256) == built)
    repeats = list(filter(None, map(read, runs)))
    whole = max(repeats) / min(repeats) - 1
    if len(repeats) < 3:
        return whole if whole <= _STRAY else 0
    centre = median(repeats)
    deviation = _DEVIATIONS_IN_A_MAD * median(abs(value - centre) for value in repeats) / centre
    return min(whole, 2 * Z_95 * deviation)


def _typical_build(result: Result, measure: Measure) -> float:
    engines = result.builds.engines if result.builds else []
    values = [engine.median_ms if measure is LATENCY else engine.throughput for engine in engines]
    return median(list(filter(None, values)) or [measure.readers[-1](result) or 1])
