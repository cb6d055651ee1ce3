"""Adds noise to tensors inside a graph, so that running it shows how far rounding moves its outputs."""

from collections.abc import Container, Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper

from bench.core.graph import Graph, downstream

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_BEFORE_QUANTIZERS = 2e-3  # a few steps of fp16, which an engine may use between its 8-bit layers
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def with_dithered_quantizers(graph: Graph) -> Graph:
    """Disturbs a file that is already quantised, as another runtime would.

    Two runtimes sum in different orders, so some values round to the next quantisation step, and later layers
    spread the difference.
    """
    source = graph.skeleton.graph
    varying = downstream(source.node, (value.name for value in source.input))
    quantizers = (node for node in source.node if node.op_type in _QUANTIZERS and node.input[0] in varying)
    return dithered(graph, {node.output[0]: [node.input[0]] for node in quantizers}, _BEFORE_QUANTIZERS)


def dithered(graph: Graph, inputs: Mapping[str, Container[str]], amount: float) -> Graph:
    """Multiplies values by 1 ± `amount`. `inputs` has those of each node, by the node's first output."""
    types, nodes = graph.inferred_types(), []
    for index, original in enumerate(graph.skeleton.graph.node):
        node = onnx.NodeProto()
        node.CopyFrom(original)
        for place, name in enumerate(original.input):
            element = (types[name].elem_type if name in types else 0) or TensorProto.FLOAT
            if name and name in inputs.get(node.output[0], ()) and element in _FLOATS:
                stem = f"{name}:{index}:{place}"
                noise: dict[str, Any] = {
                    "low": 1 - amount,
                    "high": 1 + amount,
                    "seed": float(index + 100_003 * place),
                }
                nodes += [
                    helper.make_node(
                        "RandomUniformLike", [name], [f"{stem}:noise"], dtype=TensorProto.FLOAT, **noise
                    ),
                    helper.make_node("Cast", [f"{stem}:noise"], [f"{stem}:factor"], to=element),
                    helper.make_node("Mul", [name, f"{stem}:factor"], [f"{stem}:dithered"]),
                ]
                node.input[place] = f"{stem}:dithered"
        nodes.append(node)
    return graph.rewritten(nodes, graph.weights)
