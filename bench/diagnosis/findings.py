"""Measures how far a tensor is from the reference's, and the range of its values."""

from dataclasses import dataclass

import numpy as np

from bench.check.verdict import judge, without_reference_nans
from bench.core.distance import EMPTY_WINDOW
from bench.core.graph import Array
from bench.core.net import Tap
from bench.results.diagnosis import Cause, Range

HALF_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Gap:
    """How far one tensor is from the reference's."""

    error: float | None
    problem: str | None  # None if the error is within the tolerance
    cause: Cause | None = None


def gap(tap: Tap, got: Array | None, wanted: Array, precision: str) -> Gap:
    outputs, expected = without_reference_nans({} if got is None else {tap.blob: got}, {tap.blob: wanted})
    judgement = judge(outputs, expected, precision, index_outputs=[tap.blob] * tap.holds_indices)
    return Gap(judgement.error, judgement.reason if judgement.verdict == "fail" else None, judgement.cause)


def value_range(values: Array | None) -> Range | None:
    """Returns the range of the finite values, ignoring pooling windows past the input's edge."""
    if values is None:
        return None
    ordinary = values[np.isfinite(values) & (values > np.float64(EMPTY_WINDOW))]
    return (float(ordinary.min()), float(ordinary.max())) if ordinary.size else None


def peak(span: Range | None) -> float:
    return max(map(abs, span or (0.0,)))
