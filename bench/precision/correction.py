"""Rounds weights so that their errors cancel, and moves what is left of the error into the bias.

Rounding a weight makes the same error at every position of every item, so unlike an activation's error it
does not average out.
"""

import numpy as np
import onnx

from bench.core.graph import Array, attributes_of
from bench.precision.wiring import groups_of, kind_of


def is_correctable(node: onnx.NodeProto) -> bool:
    """Returns whether the node's input has its channels on axis 1, and its bias is simply added."""
    settings = attributes_of(node)
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    return kind_of(node) in ("Conv", "Gemm") and is_plain


def corrected(
    node: onnx.NodeProto, kernel: Array, scale: Array, top: int, means: Array
) -> tuple[Array, Array]:
    """Returns the weights as multiples of `scale`, and what to add to the bias of each output channel."""
    is_transposed = node.op_type == "Gemm" and not attributes_of(node).get("transB")
    rows = kernel.T if is_transposed else kernel
    exact = rows.reshape(len(rows), rows.shape[1], -1) / scale[:, None, None]
    steps = _rounded_by_kernel(exact).clip(-top, top)
    errors = (exact - steps).sum(axis=2).reshape(groups_of(node), -1, rows.shape[1])
    shift = np.einsum("goi,gi->go", errors, means.reshape(len(errors), -1)).ravel() * scale
    rounded = (steps * scale[:, None, None]).reshape(rows.shape)
    return np.ascontiguousarray(rounded.T if is_transposed else rounded, np.float32), shift.astype(np.float32)


def _rounded_by_kernel(exact: Array) -> Array:
    """Neighbouring positions have much the same value, so errors that sum to zero over the taps cancel.

    The taps that are nearest to halfway are rounded the other way, until the sum is within half a step.
    """
    steps: Array = np.rint(exact)
    if exact.shape[2] > 1:
        owed = np.rint((errors := exact - steps).sum(axis=2, keepdims=True))
        ranks = np.argsort(np.argsort(-errors * np.sign(owed), axis=2, kind="stable"), axis=2)
        steps += np.sign(owed) * (ranks < abs(owed))
    return steps
