"""Draws a histogram of each cell's latency samples. All the cells of a device share one axis."""

import math
from collections import Counter
from collections.abc import Sequence

from bench.reporting.charts import Bar, Chart, cell_bar
from bench.results import figures
from bench.results.cells import Cell, grouped

_BINS = 25
_REACHES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def distributions(cells: Sequence[Cell]) -> list[Chart]:
    sampled = (cell for cell in cells if cell.latency and cell.result.timing.samples_ms)
    charts = []
    for device, own in grouped(sampled, lambda cell: cell.device).items():
        widest = max(_percentile(cell, 0.95) / cell.latency - 1 for cell in own)
        reach = next((reach for reach in _REACHES if reach >= widest), _REACHES[-1])
        note = (
            f"From −{reach:.0%} to +{reach:.0%} of each median. The end bins include all samples beyond that."
        )
        charts.append(Chart(device, [_histogram(cell, reach) for cell in own], note))
    return charts


def _percentile(cell: Cell, share: float) -> float:
    ordered = sorted(cell.result.timing.samples_ms)
    return ordered[math.ceil(share * len(ordered)) - 1]


def _histogram(cell: Cell, reach: float) -> Bar:
    median = cell.latency
    places = (((sample / median - 1) / reach + 1) / 2 * _BINS for sample in cell.result.timing.samples_ms)
    counts = Counter(int(min(max(place, 0), _BINS - 1)) for place in places)
    tallest, width = max(counts.values()), 100 // _BINS
    # Heights are rounded up, so that a single outlier is visible.
    steps = (f"V{10 - math.ceil(10 * counts[index] / tallest)}h{width}" for index in range(_BINS))
    text = f"{figures.significant(median)} / {figures.significant(_percentile(cell, 0.99))}"
    return cell_bar(cell, median, text, f"M0 10{''.join(steps)}V10")
