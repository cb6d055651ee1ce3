"""Computes a resize of constants once, such as the one that fits DINOv2's positions to its picture.

PyTorch's exporter folds no constant of that size. The resize stays in fp32, so every residual sum after it
would too.
"""

from collections.abc import Container

from onnx import NodeProto, TensorProto, helper

from bench.core.graph import Graph, downstream, node_name
from bench.frontends.base import words
from bench.frontends.onnx.probe import ProbeError, evaluate
from bench.precision.half import is_kept
from bench.precision.wiring import kind_of

_FOLDED = words("Resize Concat Slice Reshape Flatten Transpose Squeeze Unsqueeze Identity")


def with_folded_resizes(graph: Graph, apart: Container[str] = ()) -> Graph:
    source = graph.skeleton.graph
    # An input that was left out has an empty name.
    constants = {"", *graph.weights, *(tensor.name for tensor in source.initializer)}
    ports = {output.name for output in source.output}
    foldable: list[NodeProto] = []
    resized: list[str] = []
    for node in source.node:
        is_free = not (is_kept(node) or node_name(node) in apart or ports.intersection(node.output))
        if kind_of(node) in _FOLDED and is_free and constants.issuperset(node.input):
            constants.update(node.output)
            foldable.append(node)
            resized += node.output if node.op_type == "Resize" else ()
    if not resized:
        return graph
    types = graph.inferred_types()
    folded = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in sorted(downstream(foldable, resized))
        if name in types and types[name].elem_type == TensorProto.FLOAT
    ]
    try:
        (values,) = evaluate(graph.with_ports([], folded).rewritten(foldable, graph.weights), {})
    except ProbeError:  # the runtime may still be able to resize it
        return graph
    nodes = [node for node in source.node if values.keys().isdisjoint(node.output)]
    return graph.rewritten(nodes, {**graph.weights, **values})
