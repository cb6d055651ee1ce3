"""Adds an explicit `kernel_shape` attribute to each convolution."""

from bench.core.graph import Graph, attributes_of
from bench.precision.wiring import editable, set_attribute


def with_kernel_shapes(graph: Graph) -> Graph:
    """ONNX lets a kernel's size be inferred from the weights, but TensorRT 8 cannot if they are quantised."""
    spelt, types = editable(graph), None
    for node in spelt.skeleton.graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and "kernel_shape" not in attributes_of(node):
            types = types or graph.inferred_types()
            sides = (
                [dim.dim_value for dim in types[node.input[1]].shape.dim] if node.input[1] in types else []
            )
            if sides[2:] and all(sides[2:]):
                set_attribute(node, "kernel_shape", sides[2:])
    return spelt
