"""Narrows stored results to those that the user named, or to the best of a batch search."""

from collections.abc import Callable, Iterable, Sequence

from bench.core.declaring import distinct
from bench.core.errors import BenchError
from bench.results.schema import Result

_NAMES: dict[str, Callable[[Result], str]] = {
    "workload": lambda result: result.workload.name,
    "device": lambda result: result.device.name,
    "precision": lambda result: result.precision,
    "batch": lambda result: str(result.batch),
}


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
