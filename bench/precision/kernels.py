"""Adds an explicit `kernel_shape` attribute to each convolution.

ONNX allows the kernel size to be inferred from the weights' shape, but TensorRT 8 cannot infer it from
quantised weights.
"""

from onnx import helper

from bench.core.graph import Graph, attributes_of


def with_kernel_shapes(graph: Graph) -> Graph:
    spelt, types = graph.rewritten(graph.skeleton.graph.node, graph.weights), None
    for node in spelt.skeleton.graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and "kernel_shape" not in attributes_of(node):
            types = types or graph.inferred_types()
            sides = (
                [dim.dim_value for dim in types[node.input[1]].shape.dim][2:]
                if node.input[1] in types
                else []
            )
            if sides and all(sides):
                node.attribute.append(helper.make_attribute("kernel_shape", sides))
    return spelt
