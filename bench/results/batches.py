"""Finds the best batch size among the results of a batch search."""

from collections.abc import Iterable

from bench.results.cells import grouped
from bench.results.schema import Result


def is_within_limit(result: Result) -> bool:
    latency, limit = result.timing.median_ms, result.max_latency_ms
    return latency is not None and limit is not None and latency <= limit


def best_batches(results: Iterable[Result]) -> list[tuple[Result, Result | None]]:
    """Returns the first result of each batch search, and its result with the highest throughput.

    Only results within the latency limit count, so the second value is None if there are none.
    """
    limited = (result for result in results if result.max_latency_ms is not None)
    searches = grouped(
        limited, lambda r: (r.workload.title, r.device.name, r.precision, r.threads, r.max_latency_ms)
    )
    return [
        (own[0], max(filter(is_within_limit, own), key=lambda r: r.timing.throughput or 0, default=None))
        for own in searches.values()
    ]
