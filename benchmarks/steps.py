"""How often `bench history` finds a step that is there, and how often one that is not.

    python -m benchmarks.steps

Each series is one real result, copied 30 times with seeded noise. No latency here is a measurement.
"""

import random
from dataclasses import replace
from pathlib import Path

import bench
from bench.results.schema import Result, Timing

_RUNS, _NOISE, _STEP = 30, 0.01, 0.05


def trial(model: Result, count: int) -> tuple[int, int]:
    """Returns how many of `count` steps were found within one run, and how many flat series got a step."""
    found = false = 0
    for seed in range(count):
        chance = random.Random(seed)
        at, factor = chance.randrange(1, _RUNS), 1 + chance.choice((_STEP, -_STEP))
        stepped = [chance.gauss(1, _NOISE) * (factor if run >= at else 1) for run in range(_RUNS)]
        found += any(abs(index - at) <= 1 for index in _steps_in(model, stepped))
        false += bool(_steps_in(model, [chance.gauss(1, _NOISE) for _ in range(_RUNS)]))
    return found, false


def _steps_in(model: Result, latencies: list[float]) -> list[int]:
    (series,) = bench.history(
        replace(model, created=f"2026-01-{day:02}", timing=Timing(ms)) for day, ms in enumerate(latencies, 1)
    )
    return [step.index for step in series.steps]


def main() -> None:
    model = bench.load_results(Path(__file__).with_name("results") / "h100/repeats")[0]
    print("| Series | Steps found within one run | Flat series with a step |\n|---:|---:|---:|")
    for count in (200, 2000):
        print("| {:,} | {:,} | {:,} |".format(count, *trial(model, count)), flush=True)


if __name__ == "__main__":
    main()
