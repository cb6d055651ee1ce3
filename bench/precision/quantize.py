"""Inserts Q/DQ nodes into a graph.

Quantisation is symmetric, with one scale for each activation tensor and one for each channel of the weights.
"""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from bench.core.errors import BenchError
from bench.core.graph import Array, Graph, attributes_of, node_name
from bench.frontends.onnx.opening import at_opset
from bench.precision.biases import LEVELS, Centring, centre, corrected, is_correctable
from bench.precision.half import FP16, HEAVY, rounded
from bench.precision.multipliers import factors_to_apply, with_absorbed_factors
from bench.precision.placement import Placement, place
from bench.precision.rewrites import rewritten
from bench.precision.rewrites.convolutions import THINNED
from bench.precision.rewrites.linear import FLAT
from bench.precision.rewrites.shortcuts import balanced
from bench.precision.smoothing import SMOOTHED, Factors, scales_misfit, smoothed
from bench.precision.wiring import PART, Wiring, groups_of
from bench.precision.workarounds import with_kernel_shapes, with_planar_pooling

DYNAMIC = "DynamicQuantizeLinear"
SCALED = ":scaled"
# The runtime that the graph is quantised for. "flags" is TensorRT 8 to 10, which takes Q/DQ nodes in fp32 and
# enables fp16 with a flag. "typed" is TensorRT 11 and TensorRT for RTX. "cpu" is ONNX Runtime and
# OpenVINO.
QuantizedAs = Literal["flags", "typed", "cpu"]

_ELEMENTS = {"int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}
_TOP_VALUES = {TensorProto.INT8: 127, TensorProto.UINT8: 255, TensorProto.FLOAT8E4M3FN: 448}
_PER_AXIS_OPSET = 13
_FP8_AND_HALF_SCALES_OPSET = 19
_SMALLEST_SCALE = 2.0**-24  # the smallest positive fp16 value


def with_integer_products(graph: Graph) -> Graph:
    """Writes each product of a dynamically quantised input and packed weights as ONNX Runtime's kernel."""
    wiring, nodes = Wiring(graph), []
    for node in wiring.nodes:
        left = right = None
        if node.op_type == "MatMul":
            left, right = (wiring.writer(name, "DequantizeLinear") for name in node.input)
        if not (left and right and wiring.writer(left.input[0], DYNAMIC)):
            nodes.append(node)
            continue
        (values, scale, zero), (kernel, scales, zeros) = left.input, right.input
        sums, floats, steps = (f"{node.output[0]}:{part}" for part in ("sums", "floats", "steps"))
        nodes += [
            helper.make_node("MatMulInteger", [values, kernel, zero, zeros], [sums], node_name(node)),
            helper.make_node("Cast", [sums], [floats], floats, to=TensorProto.FLOAT),
            helper.make_node("Mul", [scale, scales], [steps], steps),
            helper.make_node("Mul", [floats, steps], node.output, node_name(node) + SCALED),
        ]
    return graph.rewritten(nodes, graph.weights)


def with_packed_weights(graph: Graph) -> Graph:
    """Replaces each QuantizeLinear of constants by its result, so the graph computes exactly the same."""
    weights, nodes = dict(graph.weights), []
    for node in graph.skeleton.graph.node:
        is_constant = node.op_type == "QuantizeLinear" and all(name in weights for name in node.input)
        if not (is_constant and len(node.input) == 3 and weights[node.input[2]].dtype == np.int8):
            nodes.append(node)
            continue
        values, scale, zero = (weights[name] for name in node.input)
        axis = attributes_of(node).get("axis", 1)
        shape = [-1 if scale.size > 1 and place == axis % values.ndim else 1 for place in range(values.ndim)]
        steps = values / scale.reshape(shape)
        np.rint(steps, out=steps)
        steps += zero.reshape(shape)
        weights[node.output[0]] = np.clip(steps, -128, 127, out=steps).astype(np.int8)
    return graph.rewritten(nodes, weights)


def with_unsigned_weights(graph: Graph) -> Graph:
    """Moves packed weights and their zero points up by 128, so the graph computes exactly the same.

    ONNX Runtime then multiplies them with kernels that cannot saturate, whatever its session's options are.
    """
    weights, nodes = dict(graph.weights), list(map(copy.deepcopy, graph.skeleton.graph.node))
    for node in nodes:
        is_packed = node.op_type == "DequantizeLinear" and all(name in weights for name in node.input)
        if is_packed and len(node.input) == 3 and weights[node.input[0]].dtype == np.int8:
            for index in (0, 2):
                name = node.input[index]
                node.input[index] = f"{name}:unsigned"
                weights[node.input[index]] = np.asarray(weights[name].view(np.uint8) ^ np.uint8(128))
    return graph.rewritten(nodes, weights)


@dataclass(frozen=True)
class Scheme:
    precision: str
    target: QuantizedAs
    ranges: Mapping[str, float]  # the magnitude at which each tensor is clipped
    skipped: frozenset[str] = frozenset()  # the nodes to leave unquantised
    weight_bits: int = 8  # 7 keeps INT8 sums within 16 bits, on a CPU that would saturate them
    factors: Factors = field(default_factory=dict)  # for smoothing; `ranges` are of the smoothed graph
    is_dynamic: bool = False  # whether products of tokens find their input's range at each inference
    rewrites: tuple[str, ...] = ()  # applied here, since they must follow smoothing
    # The mean of each channel of a tensor. The weights that read such a tensor are corrected.
    means: Mapping[str, Sequence[float]] = field(default_factory=dict)
    is_in_uint8: bool = False  # whether the runtime has 8-bit kernels only for unsigned tensors
    is_centred: bool = False  # whether rectified tensors are lowered, so that they use the negative levels
    is_smoothed: bool = False  # whether a transformer gets its multiplications even if `factors` lacks them
    fuses_gelus: bool = False  # whether a GPU's GELUs go without smoothing, which would keep them unfused
    spared: tuple[str, ...] = ()  # the nodes of attention that is left unquantised, as it cannot be fused

    def factors_in(self, graph: Graph) -> Factors:
        if not self.is_smoothed:
            return self.factors
        return factors_to_apply(graph, self.factors, self.target == "cpu", self.fuses_gelus, self.spared)

    def simulated(self) -> "Scheme":
        """Returns a scheme with the same 8-bit rounding that leaves the rest of the graph in fp32."""
        return replace(self, target="flags") if self.target == "typed" else self


def quantized(graph: Graph, scheme: Scheme) -> Graph:
    return quantized_with_offsets(graph, scheme)[0]


def quantized_with_offsets(graph: Graph, scheme: Scheme) -> tuple[Graph, dict[str, float]]:
    """Also returns the constant that centring has added to the output of each layer that it moved."""
    is_typed = scheme.target == "typed"
    graph, scheme = _prepared(graph, scheme)
    opset = _FP8_AND_HALF_SCALES_OPSET if is_typed or scheme.precision == "fp8" else _PER_AXIS_OPSET
    try:
        graph = at_opset(graph, opset)
    except (RuntimeError, ValueError) as error:
        raise BenchError(
            f"{scheme.precision} needs opset {opset}, and the graph cannot be converted "
            f"({str(error).rpartition(': ')[2]}). Export it at that opset."
        ) from None
    if scheme.target == "flags":
        graph = with_planar_pooling(with_kernel_shapes(graph))
    is_for_cpu = scheme.target == "cpu"
    placement = place(graph, scheme.precision, scheme.ranges, scheme.skipped, is_for_cpu, scheme.is_in_uint8)
    writer = _Writer(graph, scheme, placement)
    for index, node in enumerate(graph.skeleton.graph.node):
        writer.add(index, node)
    offsets = {graph.skeleton.graph.node[index].output[0]: by for index, by in writer.centring.added.items()}
    graph = graph.rewritten(writer.nodes, writer.weights)
    return rounded(graph, FP16, frozenset(writer.quantizers)) if is_typed else graph, offsets


def _prepared(graph: Graph, scheme: Scheme) -> tuple[Graph, Scheme]:
    """Smooths and rewrites the graph. The scheme that is returned also knows the tensors that this adds."""
    is_for_cpu, spared = scheme.target == "cpu", scheme.spared
    graph = rewritten(smoothed(graph, scheme.factors_in(graph)), scheme.rewrites, scheme.skipped)
    names = map(node_name, graph.skeleton.graph.node)
    scheme = replace(scheme, skipped=scheme.skipped.union(n for n in names if n.partition(PART)[0] in spared))
    ranges = dict(scheme.ranges)
    for name in (name for node in graph.skeleton.graph.node for name in node.output):
        if (source := name.partition(THINNED)[0].removesuffix(FLAT).removesuffix(SMOOTHED)) in ranges:
            ranges.setdefault(name, ranges[source])
    means = scheme.means
    if "shortcuts" in scheme.rewrites:
        graph, ranges, means = balanced(graph, ranges, means)
    # A CPU's runtime has one kernel for a whole GELU or LayerNorm, and would run the multiplication anyway.
    return graph if is_for_cpu else with_absorbed_factors(graph), replace(scheme, ranges=ranges, means=means)


def quantized_nodes(graph: Graph) -> list[str]:
    """Returns the names of the nodes whose weights are quantised, or whose keys or values are."""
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
        self._readers = Counter(name for _, name in placement.edges)
        self._tokens = {graph.skeleton.graph.node[index].input[0] for index in placement.of_tokens}
        self.centring = Centring()
        if scheme.is_centred and scheme.target != "cpu":
            self.centring = centre(Wiring(graph), placement, lambda name: float(self._step(name, LEVELS)))

    def add(self, index: int, original: onnx.NodeProto) -> None:
        if original.output[0] in self.centring.unrectified:
            return
        node = copy.deepcopy(original)
        for position, name in enumerate(original.input):
            if position == 0 and self._scheme.is_dynamic and index in self._placement.of_tokens:
                node.input[position] = self._dynamic(name)
            elif (index, name) in self._placement.edges:
                node.input[position] = self._activation(name, index)
        if index in self._placement.weighted:
            node.input[1:] = self._constants(original, index)
        self.nodes.append(node)

    def _activation(self, name: str, reader: int) -> str:
        """Adds a Q/DQ pair for an activation and returns the dequantised tensor's name.

        TensorRT gets a separate pair for each consumer, except in a transformer, where it merges the products
        that share one. ONNX Runtime fuses only if all consumers share one pair.
        """
        is_for_cpu = self._scheme.target == "cpu"
        # ONNX Runtime folds a ReLU into a convolution only if the quantised type is unsigned.
        is_unsigned = is_for_cpu and name in self._placement.unsigned
        element = TensorProto.UINT8 if is_unsigned else _ELEMENTS[self._scheme.precision]
        scale = self._step(name, LEVELS if name in self.centring.lowered else _TOP_VALUES[element])
        self._scales[name] = float(scale)
        # ONNX Runtime makes a signed tensor unsigned by itself, but only if one node reads it.
        if self._scheme.is_in_uint8 and not is_unsigned and self._readers[name] > 1:
            return self._pair(name, name, scale, TensorProto.UINT8, zero=128)
        source = self.centring.unrectified.get(name, name)
        stem = name if is_for_cpu or name in self._tokens else f"{name}:{reader}"
        return self._pair(source, stem, scale, element)

    def _step(self, name: str, levels: int) -> Array:
        limit = max(self._scheme.ranges[covered] for covered in self._placement.covers[name])
        return self._storable(np.array((limit or 1.0) / levels))

    def _dynamic(self, name: str) -> str:
        parts, unpacked = [f"{name}:{part}" for part in ("levels", "step", "offset")], f"{name}:dynamic"
        if unpacked not in self.quantizers:
            self.nodes += [
                helper.make_node(DYNAMIC, [name], parts, parts[0]),
                helper.make_node("DequantizeLinear", parts, [unpacked], unpacked),
            ]
            self.quantizers.add(unpacked)
        return unpacked

    def _constants(self, node: onnx.NodeProto, index: int) -> list[str]:
        """Quantises a node's weights, and returns the new input names for the weights and any bias."""
        name, *biases = (name for name in node.input[1:] if name)
        kernel, element = self.weights[name], _ELEMENTS[self._scheme.precision]
        axis = _channel_axis(node)
        others = tuple(other for other in range(kernel.ndim) if other != axis)
        top = _TOP_VALUES[element] >> (8 - self._scheme.weight_bits)
        scale = self._storable(np.maximum(kernel.max(axis=others), -kernel.min(axis=others)) / top)
        has_plain_bias = all(self.weights[bias].shape == scale.shape for bias in biases)
        # ONNX Runtime adds the bias as an int32 whose scale is the input scale times the weight scale.
        step = self._scales.get(node.input[0]) if self._scheme.target == "cpu" and has_plain_bias else None
        if step and biases:
            scale = np.maximum(scale, abs(self.weights[biases[0]]) / (np.float32(step) * 2**30))
        means = self._scheme.means.get(node.input[0])
        if means and is_correctable(node) and has_plain_bias:
            if len(means) != kernel.size // len(scale) // math.prod(kernel.shape[2:]) * groups_of(node):
                raise scales_misfit(node.input[0])
            rounded_kernel, shift = corrected(node, kernel, scale, top, np.array(means, np.float32))
            bias = sum((self.weights[name] for name in biases), shift)
            name, biases = f"{name}:{index}:corrected", [f"{name}:{index}:corrected_bias"]
            self.weights |= {name: rounded_kernel, biases[0]: bias}
        lowered, added = self.centring.lowered.get(node.input[0], 0), self.centring.added.get(index, 0)
        if lowered or added:
            sums = np.rint(self.weights[name] / np.expand_dims(scale, others)).sum(axis=others) * scale
            bias = sum((self.weights[name] for name in biases), lowered * sums + added)
            biases = [f"{name}:{index}:centred_bias"]
            self.weights[biases[0]] = bias.astype(np.float32)
        if step and biases:
            bias = self.weights[biases[0]]
            biases = [self._whole_bias(f"{biases[0]}:{index}", bias, scale * np.float32(step))]
        return [self._pair(name, f"{name}:{index}", scale, element, axis), *biases]

    def _whole_bias(self, stem: str, bias: Array, scale: Array) -> str:
        packed, unpacked = f"{stem}:quantized", f"{stem}:dequantized"
        self.weights[packed], self.weights[f"{stem}:scale"] = np.rint(bias / scale).astype(np.int32), scale
        self.nodes.append(
            helper.make_node("DequantizeLinear", [packed, f"{stem}:scale"], [unpacked], unpacked, axis=0)
        )
        return unpacked

    def _storable(self, scale: Array) -> Array:
        """Clamps a scale to a range that can be stored.

        A scale that will be stored in fp16 is rounded up, so that the tensor's largest value is not clipped.
        """
        scale = np.maximum(scale, _SMALLEST_SCALE)
        if self._scheme.target == "typed":
            scale = np.minimum(scale, FP16.largest)
            half = scale.astype(np.float16)
            with np.errstate(over="ignore"):
                scale = np.where(half < scale, np.nextafter(half, np.float16(np.inf)), half)
        return np.asarray(scale, np.float32)

    def _pair(
        self, source: str, stem: str, scale: Array, element: int, axis: int | None = None, zero: int = 0
    ) -> str:
        packed, unpacked = f"{stem}:quantized", f"{stem}:dequantized"
        if packed not in self.quantizers:
            constants = [f"{stem}:scale", f"{stem}:zero"]
            self.weights[constants[0]] = scale
            self.weights[constants[1]] = np.full(scale.shape, zero, helper.tensor_dtype_to_np_dtype(element))
            self.nodes += [
                helper.make_node("QuantizeLinear", [source, *constants], [packed], packed, axis=axis),
                helper.make_node("DequantizeLinear", [packed, *constants], [unpacked], unpacked, axis=axis),
            ]
            self.quantizers |= {packed, unpacked}
        return unpacked


def _channel_axis(node: onnx.NodeProto) -> int | None:
    """Returns the axis of the node's weights that corresponds to its output channels."""
    if node.op_type == "ConvTranspose":
        return 1 if groups_of(node) == 1 else None  # with groups, no single axis covers all output channels
    return 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else 1
