"""Draws a histogram of each cell's latency samples. All CPUs share one axis, and so do all GPUs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby, pairwise

from bench.reporting.charts import Bar, Chart, cell_bar, processors_of
from bench.results import figures
from bench.results.cells import Cell, grouped

_BINS = 25
_REACHES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def distributions(cells: Sequence[Cell]) -> list[Chart]:
    sampled = (cell for cell in cells if cell.latency and cell.result.timing.samples_ms)
    charts: list[Chart] = []
    for processors, alike in grouped(sampled, processors_of).items():
        reach = reach_of(alike)
        ticks = (f"−{reach:.0%}", "0", f"+{reach:.0%}")
        charts += (
            Chart(device, [_histogram(cell, reach) for cell in own], group=f"On {processors}", ticks=ticks)
            for device, own in grouped(alike, lambda cell: cell.device).items()
        )
    return charts


def reach_of(cells: Sequence[Cell]) -> float:
    """Returns how far an axis should reach on each side of the medians, as a fraction of each."""
    widest = max(_percentile(cell, 0.95) / cell.latency - 1 for cell in cells)
    return next((reach for reach in _REACHES if reach >= widest), _REACHES[-1])


def counts_of(cell: Cell, reach: float, bins: int) -> list[int]:
    ordered = cell.sorted_samples_ms
    edges = (cell.latency * (1 + reach * (2 * index / bins - 1)) for index in range(1, bins))
    return [b - a for a, b in pairwise([0, *(bisect_left(ordered, edge) for edge in edges), len(ordered)])]


def summary_of(cell: Cell) -> str:
    return f"{figures.significant(cell.latency)} / {figures.significant(_percentile(cell, 0.99))}"


def _percentile(cell: Cell, share: float) -> float:
    return cell.sorted_samples_ms[math.ceil(share * len(cell.sorted_samples_ms)) - 1]


def _histogram(cell: Cell, reach: float) -> Bar:
    counts = counts_of(cell, reach, _BINS)
    tallest, width = max(counts), 100 // _BINS
    # Heights are rounded up, so that a single outlier is visible.
    heights = (10 - math.ceil(10 * count / tallest) for count in counts)
    steps = (f"V{height}h{width * len(list(run))}" for height, run in groupby(heights))
    return cell_bar(cell, cell.latency, summary_of(cell), f"M0 10{''.join(steps)}V10")
