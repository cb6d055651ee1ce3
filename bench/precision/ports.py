"""Gives a graph narrower inputs or outputs, for the settings `input_type` and `output_type`."""

from collections.abc import Mapping

from onnx import NodeProto, TensorProto, helper

from bench.core.graph import Graph, all_nodes
from bench.precision.wiring import Wiring, editable

KEYS = ("input_type", "output_type")
_INNER = ":fp32"


def halved_sides(settings: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(key for key in KEYS if settings.get(key) == "fp16")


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
    inputs = [value for value in source.input if KEYS[0] in sides and value.name not in shown]
    outputs = [value for value in source.output if KEYS[1] in sides and value.name in computed]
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
