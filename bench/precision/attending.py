"""Finds the two products of attention, neither of which has weights."""

import onnx

from bench.core.graph import Graph, node_name
from bench.precision.wiring import Wiring, kind_of

_SCALING_AND_MASKING = ("Add", "Mul", "Div", "Where", "Reshape")


def attention_products(graph: Graph) -> list[str]:
    """Returns the names of the two products of each attention, neither of which has weights."""
    if not {"MatMul", "Softmax"} <= {node.op_type for node in graph.skeleton.graph.node}:
        return []  # which spares most networks the inference of their shapes
    wiring = Wiring(graph)
    return [node_name(node) for node in wiring.nodes if is_attending(wiring, node)]


def is_attending(wiring: Wiring, node: onnx.NodeProto) -> bool:
    if not _multiplies_heads(wiring, node):
        return False
    guard = wiring.writer(node.input[0], "Where")  # PyTorch's, for a row that is wholly masked
    shares = guard.input if guard else node.input[:1]
    return any(wiring.writer(name, "Softmax") for name in shares) or is_scoring(wiring, node)


def is_scoring(wiring: Wiring, node: onnx.NodeProto) -> bool:
    """Returns whether the node multiplies queries by keys."""
    reader = wiring.only_reader(node.output[0]) if _multiplies_heads(wiring, node) else None
    while reader and kind_of(reader) in _SCALING_AND_MASKING:
        reader = wiring.only_reader(reader.output[0])
    return bool(reader and kind_of(reader) == "Softmax")


def _multiplies_heads(wiring: Wiring, node: onnx.NodeProto) -> bool:
    return kind_of(node) == "MatMul" and all(len(wiring.sizes(name)) == 4 for name in node.input)
