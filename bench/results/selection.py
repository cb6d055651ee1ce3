"""Narrows stored results to those that the user named, or to the best of a batch search."""

from collections.abc import Callable, Iterable, Sequence

from bench.core.errors import BenchError
from bench.core.keywords import distinct
from bench.results.cells import grouped
from bench.results.figures import THROUGHPUT
from bench.results.schema import Result

_NAMES: dict[str, Callable[[Result], str]] = {
    "workload": lambda result: result.workload.name,
    "device": lambda result: result.device.name,
    "precision": lambda result: result.precision,
    "batch": lambda result: str(result.batch),
}


def is_within_limit(result: Result) -> bool:
    latency, limit = result.timing.median_ms, result.max_latency_ms
    return latency is not None and limit is not None and latency <= limit


def _throughput(result: Result) -> float:
    return THROUGHPUT.for_result(result).value(result) or 0


def best_batches(results: Iterable[Result]) -> list[tuple[Result, Result | None]]:
    """Returns the first result of each batch search, and its result with the highest throughput.

    Only results within the latency limit count, so the second value is None if there are none.
    """
    limited = (result for result in results if result.max_latency_ms is not None)
    searches = grouped(
        limited,
        lambda r: (r.workload.title, r.device.name, r.precision, r.threads, r.max_latency_ms, r.is_pipeline),
    )
    return [
        (own[0], max(filter(is_within_limit, own), key=_throughput, default=None))
        for own in searches.values()
    ]


def select(results: Sequence[Result], **wanted: object) -> list[Result]:
    """Each keyword is one of workload, device, precision and batch, with one value, several or None."""
    chosen = list(results)
    for key, values in wanted.items():
        if values:
            names = named_among(f"--{key}", map(str, distinct(values)), map(_NAMES[key], chosen))
            chosen = [result for result in chosen if _NAMES[key](result) in names]
    return chosen


def named_among(flag: str, wanted: Iterable[str], known: Iterable[str]) -> list[str]:
    """Returns the known names that are wanted, in any letter case."""
    names, found = list(dict.fromkeys(known)), []
    for word in wanted:
        alike = [word] if word in names else [name for name in names if name.lower() == word.strip().lower()]
        if not alike:
            remedy = f"Choose from {', '.join(names)}." if names else f"Leave out {flag}."
            raise BenchError(f'{flag} is "{word}", which these results do not have. {remedy}')
        found += alike
    return found
