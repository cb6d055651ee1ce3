"""Whether a change in latency is more than chance."""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from bench.agent.timing import median_interval
from bench.results.cells import Cell
from bench.results.schema import Result

Verdict = Literal["faster", "slower", "same", "cannot tell"]

# One run's interval does not cover how a fresh process differs. On an H100 that is up to 0.33%.
BETWEEN_GPU_RUNS = 0.005
BETWEEN_CPU_RUNS = 0.05
# For engines whose rebuilds were not measured. Three builds spread by 2.3% on an H100, 3.8% on an H200.
BETWEEN_BUILDS = 0.04


@dataclass(frozen=True)
class Speed:
    verdict: Verdict
    base_ms: float | None = None
    new_ms: float | None = None
    # In percent.
    change: float | None = None
    uncertainty: float | None = None
    builds: Literal["measured", "assumed"] | None = None  # the spread in it, if the engines differ


def judge_speed(base: Cell, new: Cell, threshold: float) -> Speed:
    """`threshold` is the share of change that does not matter."""
    if not (base.latency and new.latency):
        return Speed("cannot tell", base.latency or None, new.latency or None)
    sides = base.result, new.result
    if base.result == new.result:
        return Speed("same", base.latency, new.latency, 0, 0)
    before, after = base.latency, new.latency
    known, assumed = sum(map(_half_interval, sides)) + _between_runs(base, new), 0.0
    builds: Literal["measured", "assumed"] | None = None
    if base.result.engine.sha256 != new.result.engine.sha256:
        if spreads := [side.builds.spread for side in sides if side.builds]:
            before, after = map(_typical_build, sides)
            builds, known = "measured", known + max(spreads)
        else:
            builds, assumed = "assumed", BETWEEN_BUILDS
    size = max(after / before, before / after) - 1
    verdict: Verdict = "same" if max(size, known) <= threshold else "cannot tell"
    if size > max(threshold, known + assumed):
        verdict = "slower" if after > before else "faster"
    return Speed(verdict, before, after, 100 * (after / before - 1), 100 * (known + assumed), builds)


def _half_interval(result: Result) -> float:
    timing = result.timing
    samples = timing.samples_ms or [0]
    low, high = timing.interval_ms or median_interval(samples) or (min(samples), max(samples))
    return abs(high - low) / 2 / (timing.median_ms or 1)


def _between_runs(base: Cell, new: Cell) -> float:
    """Only BASE's repeats count. Among NEW's, the change itself would pass for noise."""
    least = BETWEEN_CPU_RUNS if base.setup.is_cpu or new.setup.is_cpu else BETWEEN_GPU_RUNS
    built = base.result.engine.sha256, base.result.workload.graph_sha256
    repeats = [
        run.timing.median_ms
        for run in base.history
        if run.timing.median_ms and (run.engine.sha256, run.workload.graph_sha256) == built
    ]
    return max(least, max(repeats) / min(repeats) - 1)


def _typical_build(result: Result) -> float:
    medians = [engine.median_ms for engine in result.builds.engines] if result.builds else []
    return median(list(filter(None, medians)) or [result.timing.median_ms or 1])
