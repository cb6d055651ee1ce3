"""Writes a transformer in the form in which TensorRT fuses its attention, and its GELUs in INT8.

PyTorch's exporter scales the queries and the keys apart, and transposes the keys between two reshapes.
"""

from collections.abc import Container

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Array, Graph, attributes_of, node_name
from bench.precision.attending import attention_products, is_scoring
from bench.precision.keep import is_kept
from bench.precision.rewrites.heads import with_separate_projections
from bench.precision.wiring import Wiring, editable, kind_of


def with_plain_attention(graph: Graph, apart: Container[str] = ()) -> Graph:
    if not attention_products(graph):
        return graph
    graph = with_separate_projections(graph, apart)
    wiring, weights, nodes = Wiring(editable(graph)), dict(graph.weights), []
    for node in wiring.nodes:
        nodes.append(node)
        if is_kept(node):
            continue
        if source := _swapped(wiring, node):
            order = [0, 1, 2, 3]
            if earlier := wiring.writer(source, "Transpose"):
                source, order = earlier.input[0], attributes_of(earlier).get("perm", order[::-1])
            order = [*order[:2], order[3], order[2]]
            node.CopyFrom(helper.make_node("Transpose", [source], node.output, node.name, perm=order))
        elif half := _halving_in_gelu(wiring, node):
            whole = f"{half.output[0]}:x"
            nodes.insert(-1, helper.make_node("Mul", [node.input[0], half.input[1]], [whole], half.name))
            node.input[:] = [whole, half.input[0]]
        elif is_scoring(wiring, node):
            nodes += _scaling_after(wiring, node, weights)
    return graph.rewritten(nodes, weights)


def _halving_in_gelu(wiring: Wiring, node: onnx.NodeProto) -> onnx.NodeProto | None:
    """Returns the inner product of x * (0.5 * (erf + 1)). TensorRT fuses only a GELU that halves last."""
    half = wiring.writer(node.input[1], "Mul") if kind_of(node) == "Mul" else None
    if not half or is_kept(half) or half.input[0] not in wiring.weights:
        return None
    total = wiring.writer(half.input[1], "Add") if wiring.only_reader(node.input[1]) else None
    return half if total and wiring.writer(total.input[0], "Erf") else None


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


def _swapped(wiring: Wiring, last: onnx.NodeProto) -> str | None:
    """Returns the tensor whose last two axes a Reshape, a Transpose and this Reshape only swap."""
    middle = wiring.writer(last.input[0], "Transpose") if kind_of(last) == "Reshape" else None
    first = wiring.writer(middle.input[0], "Reshape") if middle else None
    if not (middle and first) or attributes_of(middle).get("perm") != [0, 2, 1]:
        return None
    before, flat, after = map(wiring.sizes, (first.input[0], first.output[0], last.output[0]))
    is_swap = len(before) == 4 and all(before) and after == (*before[:2], before[3], before[2])
    return first.input[0] if is_swap and flat[1:] == before[2:] else None
