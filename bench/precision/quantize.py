"""Writes Q/DQ nodes into a graph: symmetric, with one scale for a tensor and one for each weight channel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from bench.core.errors import BenchError
from bench.core.graph import Array, Graph, attributes_of, node_name
from bench.precision.half import FP16, HEAVY, rounded
from bench.precision.kernels import with_kernel_shapes
from bench.precision.placement import Placement, groups_of, place
from bench.precision.planar import with_planar_pooling

# flags: TensorRT 8 to 10, which takes Q/DQ in fp32 and a flag for fp16. typed: 11 and RTX. cpu: ONNX Runtime.
Target = Literal["flags", "typed", "cpu"]

_ELEMENTS = {"int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}
_TOP_VALUES = {TensorProto.INT8: 127, TensorProto.UINT8: 255, TensorProto.FLOAT8E4M3FN: 448}
_PER_AXIS_OPSET = 13
_FP8_AND_HALF_SCALES_OPSET = 19
_SMALLEST_SCALE = 2.0**-24  # fp16's


@dataclass(frozen=True)
class Scheme:
    precision: str
    target: Target
    ranges: Mapping[str, float]  # the size at which each tensor is clipped
    skipped: frozenset[str] = frozenset()  # nodes

    def simulated(self) -> "Scheme":
        """The same rounding to 8 bits, with the rest in fp32."""
        return replace(self, target="flags") if self.target == "typed" else self


def quantized(graph: Graph, scheme: Scheme) -> Graph:
    is_typed = scheme.target == "typed"
    opset = _FP8_AND_HALF_SCALES_OPSET if is_typed or scheme.precision == "fp8" else _PER_AXIS_OPSET
    try:
        graph = graph.at_opset(opset)
    except (RuntimeError, ValueError) as error:
        raise BenchError(
            f"{scheme.precision} needs opset {opset}, and the graph cannot be converted "
            f"({str(error).rpartition(': ')[2]}). Export it at that opset."
        ) from None
    if scheme.target == "flags":
        graph = with_planar_pooling(with_kernel_shapes(graph))
    placement = place(graph, scheme.precision, scheme.ranges, scheme.skipped, scheme.target == "cpu")
    writer = _Writer(graph, scheme, placement)
    for index, node in enumerate(graph.skeleton.graph.node):
        writer.add(index, node)
    graph = graph.rewritten(writer.nodes, writer.weights)
    return rounded(graph, FP16, frozenset(writer.quantizers)) if is_typed else graph


def quantized_nodes(graph: Graph) -> list[str]:
    """Those whose weights are quantised, by name."""
    nodes = graph.skeleton.graph.node
    sources = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return [node_name(node) for node in nodes if node.op_type in HEAVY and node.input[1] in sources]


class _Writer:
    def __init__(self, graph: Graph, scheme: Scheme, placement: Placement) -> None:
        self._scheme, self._placement = scheme, placement
        self.nodes: list[onnx.NodeProto] = []
        self.weights = dict(graph.weights)
        self.quantizers: set[str] = set()
        self._scales: dict[str, float] = {}

    def add(self, index: int, original: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        for position, name in enumerate(original.input):
            if (index, name) in self._placement.edges:
                node.input[position] = self._activation(name, index)
        if index in self._placement.weighted:
            node.input[1:] = self._constants(original, index)
        self.nodes.append(node)

    def _activation(self, name: str, reader: int) -> str:
        """TensorRT gets a pair for each reader. ONNX Runtime fuses only with one for all."""
        is_for_cpu = self._scheme.target == "cpu"
        # ONNX Runtime folds a ReLU into a convolution only where the type has nothing below zero.
        is_unsigned = is_for_cpu and name in self._placement.unsigned
        element = TensorProto.UINT8 if is_unsigned else _ELEMENTS[self._scheme.precision]
        limit = max(self._scheme.ranges[covered] for covered in self._placement.covers[name])
        scale = self._storable(np.array((limit or 1.0) / _TOP_VALUES[element]))
        self._scales[name] = float(scale)
        return self._pair(name, name if is_for_cpu else f"{name}:{reader}", scale, element)

    def _constants(self, node: onnx.NodeProto, index: int) -> list[str]:
        """The weights, and any bias."""
        name, *biases = filter(None, node.input[1:])
        kernel, element = self.weights[name], _ELEMENTS[self._scheme.precision]
        axis = _channel_axis(node)
        others = tuple(other for other in range(kernel.ndim) if other != axis)
        scale = np.maximum(kernel.max(axis=others), -kernel.min(axis=others)) / _TOP_VALUES[element]
        scale = self._storable(scale)
        if self._scheme.target == "cpu" and biases and self.weights[biases[0]].shape == scale.shape:
            # ONNX Runtime adds the bias in 32-bit steps of the two scales' product.
            bias, step = self.weights[biases[0]], np.float32(self._scales[node.input[0]])
            scale = np.maximum(scale, abs(bias) / (step * 2**30))
            biases = [self._whole_bias(f"{biases[0]}:{index}", bias, scale * step)]
        return [self._pair(name, f"{name}:{index}", scale, element, axis), *biases]

    def _whole_bias(self, stem: str, bias: Array, scale: Array) -> str:
        packed, unpacked = f"{stem}:quantized", f"{stem}:dequantized"
        self.weights[packed], self.weights[f"{stem}:scale"] = np.rint(bias / scale).astype(np.int32), scale
        self.nodes.append(
            helper.make_node("DequantizeLinear", [packed, f"{stem}:scale"], [unpacked], unpacked, axis=0)
        )
        return unpacked

    def _storable(self, scale: Array) -> Array:
        """Rounded up where it is stored in fp16, so that the largest value is not clipped."""
        scale = np.maximum(scale, _SMALLEST_SCALE)
        if self._scheme.target == "typed":
            scale = np.minimum(scale, FP16.largest)
            half = scale.astype(np.float16)
            with np.errstate(over="ignore"):
                scale = np.where(half < scale, np.nextafter(half, np.float16(np.inf)), half)
        return np.asarray(scale, np.float32)

    def _pair(self, source: str, stem: str, scale: Array, element: int, axis: int | None = None) -> str:
        packed, unpacked = f"{stem}:quantized", f"{stem}:dequantized"
        if packed not in self.quantizers:
            constants = [f"{stem}:scale", f"{stem}:zero"]
            self.weights[constants[0]] = scale
            self.weights[constants[1]] = np.zeros(scale.shape, helper.tensor_dtype_to_np_dtype(element))
            self.nodes += [
                helper.make_node("QuantizeLinear", [source, *constants], [packed], packed, axis=axis),
                helper.make_node("DequantizeLinear", [packed, *constants], [unpacked], unpacked, axis=axis),
            ]
            self.quantizers |= {packed, unpacked}
        return unpacked


def _channel_axis(node: onnx.NodeProto) -> int | None:
    """Of the weights, for the output's channels."""
    if node.op_type == "ConvTranspose":
        return 1 if groups_of(node) == 1 else None  # with groups, no one axis has them all
    return 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else 1
