"""Converts a graph's arithmetic to fp16 or bf16. The graph's inputs and outputs stay in fp32.

These stay in fp32: softmax, reductions, powers, any other operator not listed here, nodes whose constants do
not fit the 16-bit type, and nodes marked with `keep`. A marked node's output also stays in fp32 until a
convolution or matrix product has read it, since a value too large for fp16 would otherwise just overflow at
the next cast.
"""

import copy
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from bench.core.graph import Array, Graph, node_name, reads
from bench.frontends.base import words
from bench.frontends.onnx.opening import open_axes
from bench.precision.wiring import editable, kind_of

_MARK = "bench: keep in fp32"  # it is in the graph, so it is part of the graph's hash
# These operators take most of the run time, so casting their inputs is always worthwhile.
HEAVY = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# These operators are safe in fp16, and run in it if their inputs are already in fp16.
LIGHT = words(
    "Relu LeakyRelu PRelu Elu Clip Sigmoid HardSigmoid HardSwish Tanh Erf Add Sub Mul Max Min Sum Abs Neg "
    "LRN BatchNormalization MaxPool AveragePool GlobalMaxPool GlobalAveragePool Resize Pad Concat Slice "
    "Split Tile Reshape Flatten Transpose Squeeze Unsqueeze Identity DepthToSpace SpaceToDepth"
)
# With open sizes, these fit a constant to the input. A fixed graph has their results as constants.
_FITTING = words("Expand Tile Slice Reshape Unsqueeze Transpose Identity")


def keep(node: onnx.NodeProto) -> None:
    node.doc_string = _MARK


def is_kept(node: onnx.NodeProto) -> bool:
    return node.doc_string == _MARK


def with_kept(graph: Graph, names: Container[str]) -> Graph:
    marked = editable(graph)
    for node in marked.skeleton.graph.node:
        if node_name(node) in names:
            keep(node)
    return marked


def kept_tensors(graph: Graph) -> list[str]:
    return [name for node in graph.skeleton.graph.node if is_kept(node) for name in node.output]


@dataclass(frozen=True)
class Half:
    twin: str  # the suffix added to the name of a tensor's copy in this type
    element: int
    smallest: float
    largest: float
    lacks: tuple[str, ...] = ()  # operators that TensorRT has no kernel for in this type

    def holds(self, constants: list[Array]) -> bool:
        """Returns whether the constants fit this type's range.

        Only the first constant is tested for underflow: next to ordinary weights, a tiny bias is lost in
        rounding anyway.
        """
        sizes = [max(c.max(initial=0), -c.min(initial=0)) for c in constants]
        underflows = any(0 < size < self.smallest for size in sizes[:1])
        return not underflows and all(size <= self.largest for size in sizes)


FP16 = Half(":fp16", TensorProto.FLOAT16, 2.0**-14, 65504.0)
BF16 = Half(":bf16", TensorProto.BFLOAT16, 2.0**-126, 3.38e38, ("ConvTranspose", "LRN", "Resize", "PRelu"))


def with_guards(graph: Graph) -> Graph:
    """Extends each keep-in-fp32 mark downstream, up to and including the next `HEAVY` operator."""
    marked = editable(graph)
    guarded: set[str] = set()
    for node in marked.skeleton.graph.node:
        if is_kept(node):
            guarded.update(node.output)
        elif guarded.intersection(node.input):
            keep(node)
            guarded.update(() if node.op_type in HEAVY else node.output)
    return marked


def rounded(graph: Graph, half: Half, quantizers: frozenset[str] = frozenset()) -> Graph:
    """Converts the graph to the 16-bit type `half`, inserting casts where they are needed.

    `quantizers` names the Q/DQ nodes to convert as well, together with their scales.
    """
    rewriter = _Rewriter(graph, half, quantizers)
    for node in graph.skeleton.graph.node:
        rewriter.add(copy.deepcopy(node))
    for output in graph.skeleton.graph.output:
        rewriter.need_float(output.name)
    return graph.rewritten(rewriter.nodes, rewriter.weights)


def has_half_constants(graph: Graph, operators: Container[str]) -> bool:
    nodes = (node for node in graph.skeleton.graph.node if node.op_type in operators)
    return any(name in graph.weights and name.endswith(FP16.twin) for node in nodes for name in node.input)


def rounded_tensors(graph: Graph, half: Half = FP16) -> set[str]:
    """Returns the original names of the tensors that are computed in, or cast to, the type `half`."""
    written = (name for node in graph.skeleton.graph.node for name in node.output)
    return {name.removesuffix(half.twin) for name in written if name.endswith(half.twin)}


class _Rewriter:
    """Rewrites nodes one at a time to run in a 16-bit type.

    A tensor keeps its name in fp32, and its 16-bit copy (its "twin") has a suffix. A cast between the two is
    added when a node needs the missing version.
    """

    def __init__(self, graph: Graph, half: Half, quantizers: frozenset[str]) -> None:
        self._half, self._quantizers = half, quantizers
        self.nodes: list[onnx.NodeProto] = []
        self.weights = dict(graph.weights)
        types = graph.inferred_types()
        self._floats = {name for name, tensor in types.items() if tensor.elem_type == TensorProto.FLOAT}
        self._starts_half = {value.name for value in graph.skeleton.graph.input}
        self._dequantized = {n.output[0] for n in graph.skeleton.graph.node if n.name in quantizers}
        self._twins: dict[str, str] = {}
        self._only_half: set[str] = set()
        self._is_open = bool(open_axes(graph))
        self._constants = dict(graph.weights)  # also of each tensor that only repeats or cuts a constant

    def add(self, node: onnx.NodeProto) -> None:
        if self._is_open and node.op_type in _FITTING and node.input[0] in self._constants:
            self._constants[node.output[0]] = self._constants[node.input[0]]
        if self._is_open and node.op_type == "Shape":  # which needs no cast
            node.input[0] = self._twins[node.input[0]] if node.input[0] in self._only_half else node.input[0]
        # Resize's scales must be fp32, whatever the type of its data.
        data = node.input[:1] if node.op_type == "Resize" else node.input
        operands = [name for name in data if name in self._floats]
        if is_kept(node) or not self._runs_in_half(node, operands):
            for name in reads(node):
                self.need_float(name)
        else:
            node.input[: len(data)] = [self._need_half(name) if name in operands else name for name in data]
            for name in node.input[len(data) :]:
                self.need_float(name)
            for index, name in enumerate(node.output):
                if name in self._floats:
                    node.output[index] = self._twins[name] = name + self._half.twin
                    self._starts_half.add(name)
                    self._only_half.add(name)
        self.nodes.append(node)

    def need_float(self, name: str) -> None:
        if name in self._only_half:
            self._only_half.remove(name)
            self._cast(self._twins[name], name, TensorProto.FLOAT)

    def _runs_in_half(self, node: onnx.NodeProto, operands: list[str]) -> bool:
        if node.name in self._quantizers:
            return True
        if kind_of(node) in ("", *self._half.lacks) or not operands or node.output[0] not in self._floats:
            return False
        if node.op_type not in HEAVY:
            variables = [name for name in operands if name not in self._constants]
            if node.op_type not in LIGHT or not variables or not self._starts_half.issuperset(variables):
                return False
        constants = [self._constants[name] for name in operands if name in self._constants]
        # Quantised weights are missing from `constants`. Put a placeholder first, so that `holds` does not
        # mistake the bias for the weights.
        if node.op_type in HEAVY and node.input[1] in self._dequantized:
            constants.insert(0, np.ones(1))
        return self._half.holds(constants)

    def _need_half(self, name: str) -> str:
        if name not in self._twins:
            twin = self._twins[name] = name + self._half.twin
            if name in self.weights:
                dtype = helper.tensor_dtype_to_np_dtype(self._half.element)
                self.weights[twin] = self.weights[name].astype(dtype)
            else:
                self._cast(name, twin, self._half.element)
        return self._twins[name]

    def _cast(self, source: str, target: str, to: int) -> None:
        self.nodes.append(helper.make_node("Cast", [source], [target], f"{target}:cast", to=to))
