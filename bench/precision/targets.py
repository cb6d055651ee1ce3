"""Puts the passes in order, to give a graph the form in which one runtime needs to receive it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

from onnx import NodeProto, TensorProto, helper

from bench.core.graph import Graph, all_nodes
from bench.core.net import DEFAULT_OPSET
from bench.core.options import BuildOptions
from bench.frontends.onnx.lowering import nearest_to
from bench.frontends.onnx.opening import opened
from bench.precision import at_precision
from bench.precision.quantize import (
    QuantizedAs,
    with_integer_products,
    with_packed_weights,
    with_unsigned_weights,
)
from bench.precision.wiring import Wiring, editable
from bench.precision.workarounds import with_kernel_shapes

_INNER = ":fp32"
ONNX = "onnx"


def halved_sides(settings: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(key for key in ("input_type", "output_type") if settings.get(key) == "fp16")


def takes_int8(settings: Mapping[str, str]) -> bool:
    return settings.get("input_type") == "int8"


def with_int8_inputs(graph: Graph) -> tuple[Graph, dict[str, float]]:
    """Makes an INT8 input of each one that is only ever quantised. Also returns the scale of each."""
    graph = editable(graph)
    wiring, scales = Wiring(graph), {}
    for value in graph.skeleton.graph.input:
        readers = [wiring.nodes[index] for index in wiring.readers[value.name]]
        if [node.op_type for node in readers] == ["Cast"]:
            readers = [wiring.nodes[index] for index in wiring.readers[readers[0].output[0]]]
        own = [graph.weights.get(n.input[1]) if n.op_type == "QuantizeLinear" else None for n in readers]
        steps = {scale.item() if scale is not None and scale.size == 1 else 0 for scale in own}
        if len(steps) != 1 or 0 in steps or value.name in wiring.outputs:
            continue
        scales[value.name], value.type.tensor_type.elem_type = float(steps.pop()), TensorProto.INT8
        packed = {node.output[0] for node in readers}
        for node in wiring.nodes:
            node.input[:] = [value.name if name in packed else name for name in node.input]
    return editable(graph), scales


def with_port_types(graph: Graph, settings: Mapping[str, str]) -> Graph:
    """Returns the graph with casts at its edges. Only fp32 inputs and outputs change."""
    if not (sides := halved_sides(settings)):
        return graph
    graph = editable(graph)
    source = graph.skeleton.graph
    computed, shown = {name for node in source.node for name in node.output}, {v.name for v in source.output}
    inputs = [value for value in source.input if "input_type" in sides and value.name not in shown]
    outputs = [value for value in source.output if "output_type" in sides and value.name in computed]
    halved = [v for v in (*inputs, *outputs) if v.type.tensor_type.elem_type == TensorProto.FLOAT]
    inner = {value.name: value.name + _INNER for value in halved}
    for value in halved:
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    for node in all_nodes(source.node):
        # A cast reads an input as it is, so that fp16 does not go through fp32 on its way to fp16.
        if node.op_type != "Cast" or node.input[0] in computed:
            node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    before = [_cast(name, wide, TensorProto.FLOAT) for name, wide in inner.items() if name not in computed]
    after = [_cast(wide, name, TensorProto.FLOAT16) for name, wide in inner.items() if name in computed]
    return graph.rewritten([*before, *source.node, *after], graph.weights)


def _cast(old: str, new: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [old], [new], f"{new}:port", to=to)


@dataclass(frozen=True)
class Target:
    """Those of a backend's `Abilities` that change what it is sent. Devices that agree on them share it."""

    graph: str = ONNX
    opset: int | None = DEFAULT_OPSET
    lowers_to: int | None = None
    misread_in_fp16: Sequence[str] = ()
    rounds_itself: bool = False
    rewrites: Sequence[str] = ()
    quantized_as: QuantizedAs = "flags"
    weight_bits: int = 8
    quantizes_dynamically: bool = False
    computes_in_uint8: bool = False
    unsigned_weights: bool = False
    needs_fp16_tensors: bool = False
    generates: str | None = None

    @classmethod
    def of(cls, abilities: object) -> Self:
        return cls(**{field.name: getattr(abilities, field.name) for field in fields(cls)})

    @property
    def unquantized(self) -> Self:
        """A copy with the defaults for the fields that matter only for quantised graphs."""
        return replace(
            self,
            quantized_as="flags",
            weight_bits=8,
            quantizes_dynamically=False,
            computes_in_uint8=False,
            unsigned_weights=False,
            needs_fp16_tensors=False,
        )


def in_floats(
    graph: Graph, options: BuildOptions, target: Target, kept: Collection[str], is_stored: bool
) -> Graph:
    """Returns the graph in a floating-point precision. `is_stored` says that it has its own already."""
    if is_stored:
        return with_kernel_shapes(at_precision(graph, "fp32", rewrites=options.rewrites_beside(())))
    precision = "fp32" if target.rounds_itself else options.precision
    rewrites = options.rewrites_beside(target.rewrites)
    return at_precision(graph, precision, kept, target.misread_in_fp16, rewrites)


def as_sent(graph: Graph, options: BuildOptions, target: Target) -> Graph:
    """The opset is lowered last, so that the passes and the reference see the graph as it came."""
    return nearest_to(opened(with_port_types(graph, options.chosen)), target.lowers_to)


def packed(graph: Graph, target: Target) -> Graph:
    """Returns a quantised graph with its weights as integers, for a CPU's kernels."""
    graph = with_packed_weights(graph)
    if target.unsigned_weights:
        graph = with_unsigned_weights(graph)
    if target.quantizes_dynamically:
        graph = with_integer_products(graph)
    return graph
