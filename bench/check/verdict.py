"""Compares an engine's outputs with the reference's, row by row, and gives the verdict."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from bench.core.distance import EMPTY_WINDOW, LOWEST_HALF, row_errors, row_mismatches
from bench.core.errors import spell_shape
from bench.core.graph import Array
from bench.core.options import MAX_8_BIT_ERROR, QUANTIZED
from bench.results.diagnosis import Cause

# bf16 has three bits fewer than fp16. The 8-bit values are ceilings: each network gets its own tolerance.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2, "bf16": 0.16}
TOLERANCES |= {"int8": MAX_8_BIT_ERROR, "fp8": MAX_8_BIT_ERROR}
# Takes an output's name, the engine's values, the reference's and the errors by row, and gives better errors.
Refine = Callable[[str, Array, Array, Array], Array]


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["pass", "fail", "vacuous"]
    reason: str | None = None
    errors: dict[str, float] = field(default_factory=dict)  # the error of each output's worst row
    cause: Cause | None = None  # set for a failure that has no measurable error

    @property
    def error(self) -> float | None:
        return max(self.errors.values(), default=None)

    @property
    def problem(self) -> str | None:
        """Why the outputs fail, or None if they do not."""
        return self.reason if self.verdict == "fail" else None


def judge(
    outputs: Mapping[str, Array],
    expected: Mapping[str, Array],
    precision: str,
    ignores_input: bool = False,
    index_outputs: Container[str] = (),
    tolerance: float | None = None,
    refine: Refine | None = None,
) -> Judgement:
    tolerance = tolerance or TOLERANCES[precision]
    errors, worst_rows = {}, {}
    for name, wanted in expected.items():
        if fault := _plain_fault(name, outputs.get(name), wanted):
            return Judgement("fail", fault[1], cause=fault[0])
        is_index = name in index_outputs or wanted.dtype.kind != "f"
        if precision in QUANTIZED and wanted.dtype in (np.int8, np.uint8):  # quantised, not indices
            is_index = False
        by_row = (row_mismatches if is_index else row_errors)(outputs[name], wanted)
        if refine and not is_index:
            by_row = refine(name, outputs[name], wanted, by_row)
        errors[name], worst_rows[name] = float(by_row.max()), int(by_row.argmax())
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > tolerance:
        reason = (
            f'row {worst_rows[worst]} of "{worst}" is off by {errors[worst]:.2g}, '
            f"and {precision} allows {tolerance:.2g}"
        )
        return Judgement("fail", reason if outputs[worst].any() else f'"{worst}" is all zeros', errors)
    if ignores_input or all(map(_is_constant, expected.values())):
        return Judgement("vacuous", "the reference is constant, as with zero weights or a dead net", errors)
    return Judgement("pass", None, errors)


def without_reference_nans(
    outputs: Mapping[str, Array], expected: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns both sets of outputs with 0 wherever the reference has NaN, unless the whole output is NaN.

    Caffe averages a pooling window past the input's edge as 0/0, so no value is correct there.
    """
    got, wanted = dict(outputs), dict(expected)
    for name, values in expected.items():
        nans = np.isnan(values)
        if nans.any() and not nans.all() and name in got and got[name].shape == values.shape:
            got[name], wanted[name] = np.where(nans, 0, got[name]), np.where(nans, 0, values)
    return got, wanted


def _plain_fault(name: str, got: Array | None, wanted: Array) -> tuple[Cause, str] | None:
    if got is None:
        return "missing", f'the engine has no output "{name}"'
    if got.shape != wanted.shape:
        shapes = f"{spell_shape(got.shape)}, but the reference is {spell_shape(wanted.shape)}"
        return "shape", f'"{name}" is {shapes}'
    if np.isnan(wanted).any():
        return "reference", f'the reference itself has NaN in "{name}"'
    is_infinite = np.isinf(wanted)
    empty = (wanted.astype(np.float64) < EMPTY_WINDOW) & ~is_infinite
    if not np.isfinite(got[~empty & ~is_infinite]).all():
        return "not finite", f'"{name}" has NaN or infinity'
    # In fp16, TensorRT stores an infinite constant as the largest finite number, so accept that too.
    if not (got[is_infinite].astype(np.float64) * np.sign(wanted[is_infinite]) >= -LOWEST_HALF).all():
        return "finite", f'"{name}" lacks infinities that the reference has'
    if not (got[empty].astype(np.float64) <= LOWEST_HALF).all():
        where = "in pooling windows past the edge, where Caffe gives -FLT_MAX"
        return "finite", f'"{name}" has ordinary values {where}'
    return None


def _is_constant(values: Array) -> bool:
    values = values.astype(np.float64)
    ordinary = values[(values >= EMPTY_WINDOW) & (values < np.inf)]
    return bool(np.isinf(values).all() or (ordinary.size > 1 and np.ptp(ordinary) == 0))
