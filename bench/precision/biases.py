"""Two steps of INT8 quantisation that work by changing biases: correction and centring.

Correction rounds weights so that their errors cancel, and moves what is left into the bias. Rounding a weight
makes the same error at every position of every item, so unlike an activation's error it does not average out.

Centring gives rectified tensors all 256 levels on a runtime whose 8-bit values are always signed. A ReLU's
output otherwise uses only the upper half. Its writer's bias lowers it by half of its range, and its readers'
biases make up for that. The ReLU itself goes, since the quantiser clips at the same place.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx

from bench.core.graph import Array, attributes_of
from bench.precision.placement import Placement
from bench.precision.wiring import Wiring, groups_of, kind_of

LEVELS, _MIDDLE = 255, 128
_CARRIERS = ("MaxPool", "Concat")  # a constant that is added to their inputs comes out unchanged
_OBSTACLE = -1  # stands for a node's index where no bias can do what is needed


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
        errors = exact - steps
        owed = np.rint(errors.sum(axis=2, keepdims=True))
        ranks = np.argsort(np.argsort(-errors * np.sign(owed), axis=2, kind="stable"), axis=2)
        steps += np.sign(owed) * (ranks < abs(owed))
    return steps


@dataclass(frozen=True)
class Centring:
    lowered: dict[str, float] = field(default_factory=dict)  # how far each tensor is lowered
    added: dict[int, float] = field(default_factory=dict)  # to the output of the node with this index
    unrectified: dict[str, str] = field(default_factory=dict)  # the input of each ReLU that goes, by output


def centre(wiring: Wiring, placement: Placement, step_of: Callable[[str], float]) -> Centring:
    """`step_of` gives the scale that a tensor has if its range is spread over all the levels."""
    groups = defaultdict(list)
    for name in sorted(placement.unsigned):
        groups[placement.covers[name]].append(name)
    found, biases = Centring(), _Biases(wiring, placement)
    for group in groups.values():
        changes = [change for name in group for change in biases.to_lower(name, group)]
        if all(index != _OBSTACLE for index, _ in changes):
            by = _MIDDLE * step_of(group[0])
            for name in group:
                found.lowered[name] = by
                if relu := wiring.writer(name, "Relu"):
                    found.unrectified[name] = relu.input[0]
            for index, sign in changes:
                found.added[index] = found.added.get(index, 0) + sign * by
    return found


@dataclass(frozen=True)
class _Biases:
    wiring: Wiring
    placement: Placement

    def to_lower(self, name: str, group: list[str]) -> Iterator[tuple[int, int]]:
        """Yields the nodes whose outputs must move, each with a direction. `group` shares the scale."""
        wiring = self.wiring
        if relu := wiring.writer(name, "Relu"):
            yield self._behind(relu.input[0]), -1
            # TensorRT 8 fuses a convolution with a pooling, and that kernel is only quick with a ReLU.
            pool = wiring.only_reader(name)
            if pool and kind_of(pool) == "MaxPool" and wiring.writer(relu.input[0], "Conv"):
                yield _OBSTACLE, 0
        elif not self._carries(wiring.writers[name], group):
            yield _OBSTACLE, 0
        for index in wiring.readers[name]:
            node = wiring.nodes[index]
            if (index, name) not in self.placement.edges or name in wiring.outputs:
                yield _OBSTACLE, 0
            elif kind_of(node) == "Add":
                yield max(map(self._behind, node.input)), 1
            elif not (self._carries(index, group) or self._reads_no_padding(index)):
                yield _OBSTACLE, 0

    def _behind(self, name: str) -> int:
        """Returns the layer whose bias reaches this tensor, through sums alone and with no rounding."""
        wiring = self.wiring
        if not wiring.only_reader(name) or name in self.placement.covers or name not in wiring.writers:
            return _OBSTACLE
        if total := wiring.writer(name, "Add"):
            return max(map(self._behind, total.input)) if len(set(total.input)) == 2 else _OBSTACLE
        return wiring.writers[name] if self._has_a_bias_to_change(wiring.writers[name]) else _OBSTACLE

    def _carries(self, index: int, group: list[str]) -> bool:
        node = self.wiring.nodes[index]
        return kind_of(node) in _CARRIERS and {*node.input, *node.output} <= set(group)

    def _reads_no_padding(self, index: int) -> bool:
        """Padding is done with zeros, which would stand for the middle of a lowered tensor's range."""
        settings = attributes_of(self.wiring.nodes[index])
        is_padded = any(settings.get("pads", ())) or b"SAME" in settings.get("auto_pad", b"")
        return self._has_a_bias_to_change(index) and not is_padded

    def _has_a_bias_to_change(self, index: int) -> bool:
        node, weights = self.wiring.nodes[index], self.wiring.weights
        if index not in self.placement.weighted or not is_correctable(node):
            return False
        channels = self.wiring.sizes(node.output[0])[1:2]
        return all(weights[name].shape == channels for name in node.input[2:] if name)
