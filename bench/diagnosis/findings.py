"""What a diagnosis holds."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from bench.accuracy.verdict import EMPTY_WINDOW, judge, without_reference_nans
from bench.frontends.base import Tap
from bench.graph import Array

HALF_MAX = float(np.finfo(np.float16).max)
Range = tuple[float, float]


@dataclass(frozen=True)
class Gap:
    """How far one tensor is from the reference's."""

    error: float | None
    problem: str | None  # None where it is within the tolerance


@dataclass(frozen=True)
class Blob:
    layer: str
    type: str
    blob: str
    tensor: str  # its name in a dump
    shape: list[int]
    # wrong: it is past the tolerance, though its layer is right on the reference's input, and so is its input
    state: Literal["ok", "local", "inherited", "wrong", "overflow", "unmatched"]
    reference_range: Range | None
    device_range: Range | None
    error: float | None = None
    local_error: float | None = None  # on the reference's input
    problem: str | None = None
    is_folded: bool = False


@dataclass(frozen=True)
class Diagnosis:
    workload: str
    device: str
    hardware: str
    precision: str
    reference: str
    against: str | None
    tolerance: float
    verdict: Literal["pass", "fail", "vacuous"]
    first_wrong: str | None  # a layer
    conclusion: str
    overflows: list[str] = field(default_factory=list)  # layers
    fused: list[str] = field(default_factory=list)  # layers that go wrong only together
    warnings: list[str] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def gap(tap: Tap, got: Array | None, wanted: Array, precision: str) -> Gap:
    outputs, expected = without_reference_nans({} if got is None else {tap.blob: got}, {tap.blob: wanted})
    judgement = judge(outputs, expected, precision, index_outputs=[tap.blob] * tap.holds_indices)
    return Gap(judgement.error, judgement.reason if judgement.verdict == "fail" else None)


def value_range(values: Array | None) -> Range | None:
    """Of the finite values, less pooling windows past the edge."""
    if values is None:
        return None
    ordinary = values[np.isfinite(values) & (values > np.float64(EMPTY_WINDOW))]
    return (float(ordinary.min()), float(ordinary.max())) if ordinary.size else None


def peak(span: Range | None) -> float:
    return max(map(abs, span or (0.0,)))
