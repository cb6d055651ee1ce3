"""Chooses batch sizes for the sweep that finds the best throughput within a latency limit."""

from collections.abc import Mapping, Sequence

MAX_BATCH = 1024
# Each batch size costs a build, so bisection stops at a gap of a quarter of the power of two below.
_FINEST_SHARE = 4


def next_batch(fits: Mapping[int, bool], given: Sequence[int] = ()) -> int | None:
    """Returns the next batch size to try, or None. `fits` says whether each size tried met the limit.

    With `given` sizes, it tries them in rising order until one misses the limit. Otherwise it doubles the
    size until one misses, and then bisects.
    """
    largest = max((batch for batch, does in fits.items() if does), default=None)
    miss = min((batch for batch, does in fits.items() if not does), default=None)
    if largest is None:
        return None
    if given:
        return None if miss else min((batch for batch in given if batch > largest), default=None)
    if miss is None:
        return 2 * largest if 2 * largest <= MAX_BATCH else None
    finest = max(1, 2 ** (largest.bit_length() - 1) // _FINEST_SHARE)
    return (largest + miss) // 2 if miss - largest > finest else None
