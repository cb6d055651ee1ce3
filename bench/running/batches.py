"""The sweep for the best throughput under a limit on latency."""

from collections.abc import Mapping, Sequence

MAX_BATCH = 1024
_FINEST_SHARE = 4  # each size costs a build, so the last gap is a quarter of the power of two below it


def next_batch(fits: Mapping[int, bool], given: Sequence[int] = ()) -> int | None:
    """Climbs the given sizes to the first that misses. With none, it doubles and then narrows the gap."""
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
