"""Writes a product with a dynamically quantised input in the form that ONNX Runtime has a kernel for."""

from onnx import TensorProto, helper

from bench.core.graph import Graph, node_name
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
