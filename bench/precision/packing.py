"""Stores quantised weights in 8 bits, which quarters a file's size, and multiplies them as integers."""

import copy

import numpy as np
from onnx import TensorProto, helper

from bench.core.graph import Graph, attributes_of, node_name
from bench.precision.wiring import Wiring

DYNAMIC = "DynamicQuantizeLinear"
SCALED = ":scaled"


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
            for place in (0, 2):
                name = node.input[place]
                node.input[place] = f"{name}:unsigned"
                weights[node.input[place]] = np.asarray(weights[name].view(np.uint8) ^ np.uint8(128))
    return graph.rewritten(nodes, weights)
