"""Helps to find how large an error a correct engine may have on a file that is already quantised.

Two runtimes sum in different orders, so some values round to the next quantisation step, and later layers
spread the difference. This module adds noise of about that size to the quantisers' inputs, so that running
the graph shows how far its outputs move.
"""

import onnx
from onnx import TensorProto, helper

from bench.core.graph import Graph, downstream

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_DITHER = 2e-3  # a few steps of fp16, which an engine may use between its 8-bit layers


def dithered(graph: Graph) -> Graph:
    source, types = graph.skeleton.graph, graph.inferred_types()
    varying = downstream(source.node, (value.name for value in source.input))
    nodes = []
    for index, original in enumerate(source.node):
        node = onnx.NodeProto()
        node.CopyFrom(original)
        name = node.input[0] if node.op_type in _QUANTIZERS else ""
        if name in varying and (name not in types or types[name].elem_type in (0, TensorProto.FLOAT)):
            factor, node.input[0] = f"{name}:{index}:factor", f"{name}:{index}:dithered"
            nodes += [
                helper.make_node(
                    "RandomUniformLike",
                    [name],
                    [factor],
                    low=1 - _DITHER,
                    high=1 + _DITHER,
                    seed=float(index),
                ),
                helper.make_node("Mul", [name, factor], [node.input[0]]),
            ]
        nodes.append(node)
    return graph.rewritten(nodes, graph.weights)
