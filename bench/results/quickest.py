"""Tells whether the quickest samples of a CPU timing were taken while the machine was idle."""

from collections.abc import Iterable

_MOST_SAMPLES = 20


def gap_among_the_quickest(samples_ms: Iterable[float]) -> float:
    """Returns the relative spread of the quickest 5% of the samples, or of the quickest 20 if that is fewer.

    Undisturbed samples crowd at the least time that the work can take. Disturbed ones thin out instead, so a
    wide gap means that the least time has not been seen.
    """
    ordered = sorted(samples_ms)
    if not ordered or not ordered[0]:
        return 0
    return ordered[min(len(ordered) // 20, _MOST_SAMPLES)] / ordered[0] - 1
