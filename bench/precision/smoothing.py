"""Evens out the sizes of a tensor's channels, and moves the difference into the weights that read them.

A tensor has one scale, so one large channel otherwise leaves the others only a few of the 255 levels.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from bench.core.errors import BenchError
from bench.core.graph import Array, Graph
from bench.precision.channels import by_input_channel, channel_groups
from bench.precision.wiring import editable

Factors = Mapping[str, Sequence[float]]  # for each group of tensors, what each channel is divided by
_SMOOTHED = ":smoothed"


def smoothed(graph: Graph, factors: Factors) -> Graph:
    """Returns a graph that computes the same outputs from rescaled channels."""
    if not factors:
        return graph
    nodes, weights = list(editable(graph).skeleton.graph.node), dict(graph.weights)
    added: dict[int, onnx.NodeProto] = {}

    def scale(index: int, position: int, by: Array) -> None:
        old = nodes[index].input[position]
        # A new name, since other layers may share the old weights.
        nodes[index].input[position] = new = old if old.endswith(_SMOOTHED) else f"{old}:{index}{_SMOOTHED}"
        weights[new] = weights[old] * by

    for group in (group for group in channel_groups(graph) if group.name in factors):
        divisors = np.array(factors[group.name], np.float32)
        if len(divisors) != group.width:
            raise BenchError(f'The scales do not fit "{group.name}". Make them again with `bench calibrate`.')
        for index in group.readers:
            node = nodes[index]
            scale(index, 1, _spread(node, weights[node.input[1]], divisors[group.spans[node.input[0]]]))
        for index in group.writers:
            own = 1 / divisors[group.spans[nodes[index].output[0]]]
            for position, name in list(enumerate(nodes[index].input))[1:]:
                scale(index, position, own.reshape(-1, *[1] * (weights[name].ndim - 1)))
        if not group.writers:
            new = group.name + _SMOOTHED
            weights[f"{new}:by"] = 1 / divisors
            added[group.readers[0]] = helper.make_node("Mul", [group.name, f"{new}:by"], [new], new)
            for index in group.readers:
                nodes[index].input[0] = new
    ordered = (one for index, node in enumerate(nodes) for one in (added.get(index), node) if one)
    return graph.rewritten(ordered, weights)


def _spread(node: onnx.NodeProto, kernel: Array, by_channel: Array) -> Array:
    """Returns one number for each input channel, in a shape that multiplies the node's weights."""
    if node.op_type == "MatMul":
        return by_channel[:, None]
    groups, outputs, inputs, _ = by_input_channel(node, kernel).shape
    return np.repeat(by_channel.reshape(groups, inputs), outputs, 0).reshape(
        -1, inputs, *[1] * (kernel.ndim - 2)
    )
