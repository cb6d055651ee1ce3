"""Writes attention as one product of queries and keys that is then scaled, which is what runtimes look for.

PyTorch's exporter scales the queries and the keys apart, and transposes the keys between two reshapes.
"""

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Array, Graph, attributes_of, node_name
from bench.precision.keep import is_kept
from bench.precision.wiring import Wiring, editable, kind_of


def with_plain_attention(graph: Graph) -> Graph:
    wiring, weights, nodes = Wiring(editable(graph)), dict(graph.weights), list[onnx.NodeProto]()
    for node in wiring.nodes:
        nodes.append(node)
        if is_kept(node):
            continue
        if kind_of(node) == "Reshape" and (source := _swapped(wiring, node)):
            node.CopyFrom(helper.make_node("Transpose", [source], node.output, node.name, perm=[0, 1, 3, 2]))
        elif is_scoring(wiring, node):
            nodes += _scaling_after(wiring, node, weights)
    return graph.rewritten(nodes, weights)


def _scaling_after(
    wiring: Wiring, product: onnx.NodeProto, weights: dict[str, Array]
) -> list[onnx.NodeProto]:
    """Makes the product read its inputs unscaled, and returns the node that then scales its output."""
    factor, name = 1.0, ""
    for position, tensor in enumerate(product.input):
        scaling = wiring.writer(tensor, "Mul") if wiring.only_reader(tensor) else None
        if not scaling or is_kept(scaling) or wiring.sizes(scaling.input[0]) != wiring.sizes(tensor):
            continue
        if scaling.input[1] in weights and weights[scaling.input[1]].size == 1:
            factor, name = factor * weights[scaling.input[1]].item(), node_name(scaling)
            product.input[position] = scaling.input[0]
    if not name:
        return []
    scores, raw = product.output[0], f"{product.output[0]}:unscaled"
    product.output[0], weights[f"{raw}:factor"] = raw, np.array(factor, np.float32)
    return [helper.make_node("Mul", [raw, f"{raw}:factor"], [scores], name)]


def is_scoring(wiring: Wiring, node: onnx.NodeProto) -> bool:
    """Returns whether the node multiplies queries by keys."""
    if kind_of(node) != "MatMul" or any(len(wiring.sizes(name)) != 4 for name in node.input):
        return False
    reader = wiring.only_reader(node.output[0])
    while reader and kind_of(reader) in ("Add", "Mul", "Div"):
        reader = wiring.only_reader(reader.output[0])
    return bool(reader and kind_of(reader) == "Softmax")


def _swapped(wiring: Wiring, last: onnx.NodeProto) -> str | None:
    """Returns the tensor whose last two axes a Reshape, a Transpose and this Reshape only swap."""
    middle = wiring.writer(last.input[0], "Transpose")
    first = middle and wiring.writer(middle.input[0], "Reshape")
    if not (middle and first) or attributes_of(middle).get("perm") != [0, 2, 1]:
        return None
    before, flat, after = map(wiring.sizes, (first.input[0], first.output[0], last.output[0]))
    is_swap = len(before) == 4 and all(before) and after == (*before[:2], before[3], before[2])
    return first.input[0] if is_swap and flat[1:] == before[2:] else None
