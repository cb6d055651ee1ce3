"""Gives a graph fp16 inputs or outputs, for the settings `input_type` and `output_type`."""

from collections.abc import Mapping

from onnx import TensorProto, helper

from bench.core.graph import Graph, all_nodes

KEYS = ("input_type", "output_type")
_INNER = ":fp32"


def halved_sides(settings: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(key for key in KEYS if settings.get(key) == "fp16")


def with_port_types(graph: Graph, settings: Mapping[str, str]) -> Graph:
    """Returns the graph with casts at its edges. Only fp32 inputs and outputs change."""
    if not (sides := halved_sides(settings)):
        return graph
    graph = graph.rewritten(graph.skeleton.graph.node, graph.weights)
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
    first = [(name, wide, TensorProto.FLOAT) for name, wide in inner.items() if name not in computed]
    last = [(wide, name, TensorProto.FLOAT16) for name, wide in inner.items() if name in computed]
    before, after = (
        [helper.make_node("Cast", [old], [new], f"{new}:port", to=to) for old, new, to in casts]
        for casts in (first, last)
    )
    return graph.rewritten([*before, *source.node, *after], graph.weights)
