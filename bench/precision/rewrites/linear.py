"""Writes the linear layers of a ConvNeXt as those of a transformer, which TensorRT has quicker kernels for.

Such a block moves its channels last, and multiplies a tensor of four axes by a matrix. With one axis for all
the positions, that is one large product rather than a small one for each row of the picture.
"""

import math
from collections.abc import Container

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Graph, attributes_of, node_name, reads
from bench.frontends.base import words
from bench.frontends.onnx.opening import open_axes
from bench.precision.rewrites.gelu import with_gelus_halved_last
from bench.precision.wiring import PART, Wiring, editable, kind_of

FLAT = ":flat_positions"  # follows a tensor's name, in the name of its copy with one axis of positions
_POINTWISE = words("Add Sub Mul Div Pow Erf Gelu Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh")


def with_flat_positions(graph: Graph, apart: Container[str] = ()) -> Graph:
    if open_axes(graph) or not any(node.op_type == "MatMul" for node in graph.skeleton.graph.node):
        return graph
    wiring, weights = Wiring(editable(graph)), dict(graph.weights)
    if not (inside := _between_transposes(wiring)):
        return graph
    outside = (name for node in wiring.nodes if node.output[0] not in inside for name in reads(node))
    entries = {name for node in wiring.nodes if node.output[0] in inside for name in node.input} - inside
    # The other tensors keep their names, by which calibration knows them.
    borders = entries.intersection(wiring.shapes) | inside.intersection([*outside, *wiring.outputs])
    nodes = []
    for node in wiring.nodes:
        nodes.append(node)
        name = node.output[0]
        if name in inside:
            node.input[:] = [own + FLAT if own in borders else own for own in node.input]
        if name in borders:
            sizes = wiring.sizes(name)
            source, target = name, name + FLAT
            if name in inside:
                source, target = target, source
                node.output[0] = source
            else:
                sizes = (sizes[0], math.prod(sizes[1:-1]), sizes[-1])
            weights[f"{target}:sizes"] = np.array(sizes, np.int64)
            nodes.append(
                helper.make_node("Reshape", [source, f"{target}:sizes"], [target], node_name(node) + PART)
            )
    return with_gelus_halved_last(graph.rewritten(nodes, weights))


def _between_transposes(wiring: Wiring) -> set[str]:
    """Returns the tensors that are computed position by position from one whose channels were moved last."""
    starts: dict[str, str] = {}
    multiplied = set()
    for node in wiring.nodes:
        name, sources = node.output[0], {starts.get(own) for own in node.input if own not in wiring.weights}
        if _moves_channels_last(wiring, node):
            starts[name] = name
        elif len(sources) == 1 and (start := sources.pop()) and _is_by_position(wiring, node):
            starts[name] = start
            if node.op_type == "MatMul":
                multiplied.add(start)
    return {name for name, start in starts.items() if start in multiplied and name != start}


def _moves_channels_last(wiring: Wiring, node: onnx.NodeProto) -> bool:
    sizes = wiring.sizes(node.output[0]) if kind_of(node) == "Transpose" else ()
    return len(sizes) > 3 and all(sizes) and attributes_of(node).get("perm") == [0, *range(2, len(sizes)), 1]


def _is_by_position(wiring: Wiring, node: onnx.NodeProto) -> bool:
    constants = [wiring.weights[name] for name in node.input if name in wiring.weights]
    if len(node.output) > 1 or not wiring.sizes(node.output[0]):
        return False
    if kind_of(node) == "MatMul":
        return node.input[1] in wiring.weights and constants[0].ndim == 2
    if kind_of(node) == "LayerNormalization":
        is_plain = attributes_of(node).get("axis", -1) == -1
    else:
        is_plain = kind_of(node) in _POINTWISE
    return is_plain and all(constant.ndim <= 1 for constant in constants)
