"""Cuts a check down to a sample of the right outputs, against which a shipped folder tests itself.

`bench engine` copies `sample_error` into check.py, so that function must run on Python 3.6 and numpy 1.13.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bench.core.distance import as_rows, dwarfed_errors
from bench.core.graph import Array
from bench.inputs.seeding import uniform

VALUES, INDICES, LOGITS = "values", "indices", "logits"
_VALUES_KEPT, _LEAST_IN_A_ROW, _MOST_VALUES = 2**13, 2**8, 2**20
_GROWTH = 8


class Sample(NamedTuple):
    """The same few columns of each row of an output."""

    wanted: Array
    columns: Array
    kind: str
    small_below: float = 0  # the values under this are measured by themselves too


def sample_error(got: Array, wanted: Array, columns: Array, kind: str, small_below: float) -> float:
    """Returns the worst row's relative distance, or for a decoder's logits the mean over the positions."""
    got, wanted = got.reshape(len(wanted), -1)[:, columns].astype("f8"), wanted.astype("f8")
    if kind == "indices":  # class 7 is no nearer to class 8 than to class 900
        return float((got != wanted).mean(axis=1).max())
    with np.errstate(invalid="ignore"):
        is_ordinary = abs(wanted) < 1e30  # the others mark what is masked
    got, wanted = np.where(is_ordinary, got, 0), np.where(is_ordinary, wanted, 0)
    if not np.isfinite(got).all():
        return float("inf")
    if kind == "logits":  # adding a constant to them changes nothing
        pairs = [(ours[own], theirs[own]) for ours, theirs, own in zip(got, wanted, is_ordinary)]  # noqa: B905
        return float(np.mean([(ours - theirs).std() / (theirs.std() or 1) for ours, theirs in pairs]))
    norms = np.linalg.norm(wanted, axis=1)
    error = (np.linalg.norm(got - wanted, axis=1) / np.where(norms > 0, norms, norms.max() or 1)).max()
    # Large values, such as boxes in pixels, would hide an error in small ones, such as scores.
    small = abs(wanted) < small_below
    if small.any():
        error = max(error, np.sqrt(np.mean((got - wanted)[small] ** 2)) / max(wanted[small].std(), 0.05))
    return float(error)


def sample_of(got: Array, wanted: Array, kind: str, tolerance: float, has_passed: bool) -> Sample | None:
    """Returns the smallest sample that does not fail an engine which has passed, if there is one."""
    if not wanted.size or (has_passed and got.shape != wanted.shape):
        return None
    for sample in _samples(wanted, kind):
        if not has_passed:
            return sample
        if sample_error(got, *sample) <= tolerance:
            limit = _dwarfed_below(sample.wanted) if kind == VALUES else 0
            finer = sample._replace(small_below=limit)
            return finer if sample_error(got, *finer) <= tolerance / 4 else sample
    return None


def _samples(wanted: Array, kind: str) -> Iterator[Sample]:
    rows = wanted.reshape(len(wanted) if wanted.ndim > 1 else 1, -1)
    width, count = rows.shape[1], max(_LEAST_IN_A_ROW, _VALUES_KEPT // len(rows))
    while True:
        # One column is drawn from each stretch, since a fixed stride might always meet the same channel.
        places = np.arange(count) + uniform("columns", (count,), 0.499).astype(np.float64) + 0.5
        columns = np.arange(width) if count >= width else (places * width / count).astype(np.int64)
        yield Sample(rows[:, columns], columns, kind)
        if count >= width or count * _GROWTH * len(rows) > _MOST_VALUES:
            return
        count *= _GROWTH


def _dwarfed_below(wanted: Array) -> float:
    """Returns the size under which the check measures values by themselves, or 0 if it has no such values."""
    rows = as_rows(wanted)
    rows = np.where(abs(rows) < 1e30, rows, 0)
    if not dwarfed_errors(rows + 1, rows).any():
        return 0
    limit = float(abs(rows).max())
    while limit > 1e-30 and not dwarfed_errors(rows + (abs(rows) >= limit / 2), rows).any():
        limit /= 2
    return limit
