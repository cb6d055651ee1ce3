"""Measures how far outputs are from the reference's, so that large values never hide small ones.

A plain relative distance is ruled by the largest values, such as masked logits of -1e9 or boxes in pixels. So
the values that those dwarf are measured by themselves too. A value may also be small by chance, when the
terms of its sum cancel, and rounding is then large beside it. That must not count.
"""

import math

import numpy as np

from bench.core.graph import Array

EMPTY_WINDOW = -1e30  # Caffe fills a pooling window past the input's edge with -FLT_MAX
LOWEST_HALF = float(np.finfo(np.float16).min)  # what fp16 may make of that
# Runtimes approximate sigmoids and the like to a fixed error, so no such output counts as smaller than this.
_LEAST_SHARE = 0.05
_DWARFED = 8  # how many times smaller values must be than the smallest of evenly spread ones
_GAP_OCTAVES = 3
_ODDS = 1e8  # against chance, for values to count as dwarfed when nothing is known of their usual size
_OCTAVES = 128


def as_rows(values: Array) -> Array:
    """Reshapes the values to one row for each item. A one-dimensional array becomes a single row."""
    return values.astype(np.float64).reshape(len(values) if values.ndim > 1 and values.size else 1, -1)


def row_mismatches(got: Array, wanted: Array) -> Array:
    """Returns the fraction of values that differ in each row.

    Distance means nothing for indices: class 7 is no nearer to class 8 than to class 900.
    """
    shares: Array = (as_rows(got) != as_rows(wanted)).sum(axis=1) / max(1, as_rows(wanted).shape[1])
    return shares


def row_errors(got: Array, wanted: Array, usual: Array | None = None, is_saturated: bool = True) -> Array:
    """Returns each row's relative L2 distance, or that of its dwarfed values if that is larger."""
    gaps, sizes = _gaps_and_sizes(got, wanted)
    norms = np.linalg.norm(sizes, axis=1)
    # A row of zeros has a norm of 0, so divide by the largest row norm instead, or by 1 if all are 0.
    whole = np.linalg.norm(gaps, axis=1) / np.where(norms > 0, norms, norms.max() or 1)
    errors: Array = np.maximum(whole, _dwarfed(gaps, sizes, _rows_like(wanted, usual), is_saturated))
    return errors


def dwarfed_errors(got: Array, wanted: Array, usual: Array | None = None) -> Array:
    return _dwarfed(*_gaps_and_sizes(got, wanted), _rows_like(wanted, usual), is_saturated=True)


def _rows_like(wanted: Array, usual: Array | None) -> Array | None:
    return None if usual is None else as_rows(np.broadcast_to(usual, wanted.shape))


def _dwarfed(gaps: Array, sizes: Array, usual: Array | None, is_saturated: bool) -> Array:
    """Returns, for each row, the worst relative L2 distance among the values that the others dwarf.

    `usual` has each value's size when its terms do not cancel. Without it, only values that lie far below all
    the others count. `is_saturated` says that a function such as a sigmoid may have made them small.
    """
    peaks = sizes.max(axis=1, keepdims=True, initial=0)
    if usual is not None:
        sizes = np.maximum(sizes, usual)
    if is_saturated:
        sizes = np.maximum(sizes, _LEAST_SHARE * np.minimum(peaks, 1))
    counts, energies, misses = _totals_by_octave(sizes, sizes > 0, sizes**2, gaps**2)
    with np.errstate(divide="ignore", invalid="ignore"):
        typical = np.sqrt(energies / counts)
        ratios = typical[:, :1] / typical * counts / counts[:, :1]
        is_dwarfed = ratios >= _DWARFED
        if usual is None:
            is_dwarfed &= counts * np.log(ratios) >= math.log(_ODDS)
            is_dwarfed[:, _GAP_OCTAVES:] &= counts[:, _GAP_OCTAVES:] == counts[:, :-_GAP_OCTAVES]
            is_dwarfed &= peaks > 1  # the tail of a softmax is always far below its peak
        errors: Array = np.where(is_dwarfed, np.sqrt(misses / energies), 0).max(axis=1)
    return errors


def _gaps_and_sizes(got: Array, wanted: Array) -> tuple[Array, Array]:
    got, wanted = as_rows(got), as_rows(wanted)
    empty = (wanted < EMPTY_WINDOW) | np.isinf(wanted)
    got[empty] = wanted[empty] = 0
    return got - wanted, abs(wanted)


def _totals_by_octave(sizes: Array, *terms: Array) -> list[Array]:
    """Sums each term over the values that are at least 0, 1, 2... octaves below their row's largest."""
    below = np.frexp(sizes.max(axis=1, keepdims=True, initial=0))[1] - np.frexp(sizes)[1]
    octaves = np.where(sizes > 0, below.clip(0, _OCTAVES - 1), _OCTAVES - 1)
    bins = (octaves + _OCTAVES * np.arange(len(sizes))[:, None]).ravel()
    sums = (np.bincount(bins, term.ravel(), _OCTAVES * len(sizes)).reshape(-1, _OCTAVES) for term in terms)
    return [own[:, ::-1].cumsum(axis=1)[:, ::-1] for own in sums]
