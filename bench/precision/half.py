"""Moves a graph's arithmetic to fp16. Its inputs and outputs stay fp32.

Softmax, sums, powers and any operator not listed here stay in fp32, as does a node whose constants
do not fit fp16. So does one that is marked, and what it writes is not rounded until a convolution or
matrix product has read it: a value too large for fp16 would only overflow at the next cast.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from bench.graph import Array, Graph, reads
from bench.precision.keep import is_kept, keep

# Always worth a cast: this is where the time goes.
HEAVY = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# Safe in fp16, so they stay there when their inputs already are.
_LIGHT = frozenset(
    {
        *("Relu", "LeakyRelu", "PRelu", "Elu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf"),
        *("Add", "Sub", "Mul", "Max", "Min", "Sum", "Abs", "Neg", "LRN", "BatchNormalization"),
        *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize", "Pad"),
        *("Concat", "Slice", "Split", "Tile", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"),
        *("Identity", "DepthToSpace", "SpaceToDepth"),
    }
)
_TWIN = ":fp16"
_HALF = np.finfo(np.float16)


def to_half(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    for node in graph.skeleton.graph.node:
        rewriter.add(node)
    for output in graph.skeleton.graph.output:
        rewriter.need_float(output.name)
    return graph.rewritten(rewriter.nodes, rewriter.weights)


def has_half_nodes(graph: Graph) -> bool:
    return bool(rounded_tensors(graph))


def rounded_tensors(graph: Graph) -> set[str]:
    """Those that pass through fp16, by their names in fp32."""
    written = (name for node in graph.skeleton.graph.node for name in node.output)
    return {name.removesuffix(_TWIN) for name in written if name.endswith(_TWIN)}


def _fits(constant: Array) -> bool:
    largest = max(constant.max(initial=0), -constant.min(initial=0))
    return bool(largest == 0 or _HALF.smallest_normal <= largest <= _HALF.max)


class _Rewriter:
    """A tensor keeps its name in fp32, and has a twin in fp16. Either is cast from the other on demand."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights = dict(graph.weights)
        types = graph.inferred_types()
        self._floats = {name for name, tensor in types.items() if tensor.elem_type == TensorProto.FLOAT}
        self._starts_half = {value.name for value in graph.skeleton.graph.input}
        self._twins: dict[str, str] = {}
        self._only_half: set[str] = set()
        self._guarded: set[str] = set()

    def add(self, original: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        # Resize's scales are fp32 whatever its data is.
        data = node.input[:1] if node.op_type == "Resize" else node.input
        operands = [name for name in data if name in self._floats]
        if self._guarded.intersection(node.input) and not is_kept(node):
            keep(node)
            self._guarded.update(() if node.op_type in HEAVY else node.output)
        elif is_kept(node):
            self._guarded.update(node.output)
        if is_kept(node) or not self._runs_in_half(node, operands):
            for name in reads(node):
                self.need_float(name)
        else:
            node.input[: len(data)] = [self._need_half(name) if name in operands else name for name in data]
            for name in node.input[len(data) :]:
                self.need_float(name)
            for index, name in enumerate(node.output):
                if name in self._floats:
                    node.output[index] = self._twins[name] = name + _TWIN
                    self._starts_half.add(name)
                    self._only_half.add(name)
        self.nodes.append(node)

    def need_float(self, name: str) -> None:
        if name in self._only_half:
            self._only_half.remove(name)
            self._cast(self._twins[name], name, TensorProto.FLOAT)

    def _runs_in_half(self, node: onnx.NodeProto, operands: list[str]) -> bool:
        if node.domain not in ("", "ai.onnx") or not operands or node.output[0] not in self._floats:
            return False
        if node.op_type not in HEAVY:
            variables = [name for name in operands if name not in self.weights]
            if node.op_type not in _LIGHT or not variables or not self._starts_half.issuperset(variables):
                return False
        # A tiny bias beside ordinary weights is lost in rounding anyway.
        constants = [self.weights[name] for name in operands if name in self.weights]
        return all(map(_fits, constants[:1])) and all(
            abs(c).max(initial=0) <= _HALF.max for c in constants[1:]
        )

    def _need_half(self, name: str) -> str:
        if name not in self._twins:
            twin = self._twins[name] = name + _TWIN
            if name in self.weights:
                self.weights[twin] = self.weights[name].astype(np.float16)
            else:
                self._cast(name, twin, TensorProto.FLOAT16)
        return self._twins[name]

    def _cast(self, source: str, target: str, to: int) -> None:
        self.nodes.append(helper.make_node("Cast", [source], [target], f"{target}:cast", to=to))
