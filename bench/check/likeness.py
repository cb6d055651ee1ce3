"""Compares the values that stages give, which may be any mix of arrays, numbers and texts."""

from typing import Any

import numpy as np

from bench.core.graph import Array

_LAST_BITS = 1e-3  # what another processor or another numpy may make of the same function
_MAX_PAIRED_VALUES, _MAX_PAIRS = 10**7, 2500  # past these, rows are compared only in order


def are_same(ours: Any, theirs: Any) -> bool:
    """Returns whether a function gave the same on two machines, for the same arguments."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(are_same(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(are_same, ours, theirs))
    ours, theirs = _as_array(ours), _as_array(theirs)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    if ours.dtype == theirs.dtype == np.uint8 and ours.ndim > 2:  # releases of a library round pixels apart
        return bool((abs(ours.astype(int) - theirs) <= 1).all())
    if "f" in (ours.dtype.kind, theirs.dtype.kind) and _are_numbers(ours, theirs):
        return bool(_distances(ours.ravel(), theirs.ravel()) <= _LAST_BITS)
    return np.array_equal(ours, theirs)


def likeness(ours: Any, theirs: Any, limit: float) -> float:
    """Returns the share of an answer that is the reference's, within a relative error of `limit`.

    Rounding may reorder boxes, or add one that is near a threshold, so rows are matched in any order.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        is_paired = ours.keys() == theirs.keys()
        return min((likeness(ours[key], theirs[key], limit) for key in ours), default=1) if is_paired else 0
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return likeness(dict(enumerate(ours)), dict(enumerate(theirs)), limit)
    first, second = _as_array(ours), _as_array(theirs)
    if first is not None and second is not None:
        return _of_arrays(first, second, limit)
    if not (isinstance(ours, list) and isinstance(theirs, list) and ours and theirs):
        return 0
    in_order = sum(likeness(a, b, limit) for a, b in zip(ours, theirs, strict=False)) / max(
        len(ours), len(theirs)
    )
    if in_order == 1 or len(ours) * len(theirs) > _MAX_PAIRS:
        return in_order
    return _matched(np.array([[likeness(a, b, limit) for b in theirs] for a in ours]))


def _as_array(value: Any) -> Any:
    """Returns None for what is not one array, such as a list of dicts or of crops of several sizes."""
    if isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(v, dict | tuple) for v in value)
    ):
        return None
    try:
        return np.asarray(value)
    except ValueError:
        return None


def _are_numbers(*arrays: Array) -> bool:
    return all(array.dtype.kind in "biuf" for array in arrays)


def _of_arrays(ours: Array, theirs: Array, limit: float) -> float:
    if not (ours.size and theirs.size):
        return float(ours.size == theirs.size)
    if ours.ndim == theirs.ndim == 3 and len(ours) == len(theirs) == 1 and ours.dtype.kind == "f":
        ours, theirs = ours[0], theirs[0]  # one picture's boxes
    if ours.ndim != theirs.ndim or ours.shape[1:] != theirs.shape[1:]:
        return 0
    if ours.shape == theirs.shape and ours.ndim < 2:
        shape = (1, -1) if ours.dtype.kind == "f" else (-1, 1)  # scores make one row, and classes one each
        return float(_of_rows(ours.reshape(shape), theirs.reshape(shape), limit).mean())
    ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    common = min(len(ours), len(theirs))
    in_order = float(_of_rows(ours[:common], theirs[:common], limit).sum()) / max(len(ours), len(theirs))
    if in_order == 1 or len(ours) * theirs.size > _MAX_PAIRED_VALUES:
        return in_order
    return max(in_order, _matched(_of_rows(ours[:, None], theirs[None], limit)))


def _matched(pairs: Array) -> float:
    """Takes the likeness of each of our rows to each of theirs."""
    return float(min(pairs.max(axis=0).sum(), pairs.max(axis=1).sum()) / max(pairs.shape))


def _of_rows(ours: Array, theirs: Array, limit: float) -> Array:
    equal: Array = (ours == theirs).mean(axis=-1)
    if not _are_numbers(ours, theirs):
        return equal
    if "f" in (ours.dtype.kind, theirs.dtype.kind):
        return (_distances(ours, theirs) <= limit).astype(float)
    # Whole numbers may be pixels and counts, which rounding moves a little, or classes, which it does not.
    return np.where(_distances(ours, theirs) <= (limit if ours.shape[-1] > 1 else limit / 10), 1, equal)


def _distances(ours: Array, theirs: Array) -> Array:
    """Returns the relative distances along the last axis. NaN and infinity must be in the same places."""
    ours, theirs = ours.astype(float), theirs.astype(float)
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(all="ignore"):
        gaps = np.linalg.norm(np.where(is_same, 0, ours - theirs), axis=-1)
        sizes = np.linalg.norm(np.where(np.isfinite(theirs), theirs, 0), axis=-1)
        return np.asarray(np.where(gaps == 0, 0, np.nan_to_num(gaps / sizes, nan=np.inf)))
