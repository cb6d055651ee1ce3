"""Decides whether a change in latency, or in another measure, is more than chance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from bench.analysis.measures import LATENCY, Measure, Verdict, undisturbed_ms
from bench.results.cells import Cell
from bench.results.quickest import gap_among_the_quickest
from bench.results.schema import Z_95, Result

# The spread between builds that is assumed when none was measured. Three builds differed by 2.3% on an H100,
# and by 3.8% on an H200.
BETWEEN_BUILDS = 0.04
_DEVIATIONS_IN_A_MAD = 1.4826
_STRAY = 0.25  # with only two runs, a larger relative difference is treated as an outlier


@dataclass(frozen=True)
class Speed:
    verdict: Verdict
    base_ms: float | None = None
    new_ms: float | None = None
    # In percent.
    change: float | None = None
    uncertainty: float | None = None
    # If the engines differ, whether the spread between builds in `uncertainty` was measured or assumed.
    builds: Literal["measured", "assumed"] | None = None
    # The values that were compared, in the measure's unit.
    base_value: float | None = None
    new_value: float | None = None
    is_of_quickest_samples: bool = False


def judge_speed(base: Cell, new: Cell, threshold: float, measure: Measure = LATENCY) -> Speed:
    """Compares two cells on `measure`. `threshold` is the largest relative change that does not matter."""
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
    least = measure.between_runs(base.setup.is_cpu or new.setup.is_cpu)
    within = (
        math.hypot(*(gap_among_the_quickest(side.timing.samples_ms) for side in sides))
        if is_pooled
        else sum(within_a_run(side, measure) for side in sides)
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


def within_a_run(result: Result, measure: Measure) -> float:
    """Returns half the width of the median's interval, as a fraction of the median."""
    if measure.name == "memory":
        return 0
    timing = result.timing
    samples = timing.samples_ms or [0]
    low, high = timing.interval_ms or _round_the_median(sorted(samples))
    spread = abs(high - low) / 2
    return spread / (timing.median_ms or 1)


def _round_the_median(ordered: list[float]) -> tuple[float, float]:
    """Returns the median's 95% confidence interval, for a result that was stored without one."""
    skipped = max(0, int((len(ordered) - Z_95 * math.sqrt(len(ordered)) - 1) / 2))
    return ordered[skipped], ordered[-1 - skipped]


def _between_runs(base: Cell, read: Callable[[Result], float | None]) -> float:
    """Returns the relative spread of BASE's repeated runs, in a way that one outlier does not widen.

    NEW's repeats are not used, because the change itself could look like noise among them.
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
