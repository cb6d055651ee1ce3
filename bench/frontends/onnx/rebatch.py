"""Changes the batch size of a graph exported with a fixed batch, and verifies that the outputs match."""

from collections.abc import Mapping
from copy import deepcopy
from itertools import zip_longest

import numpy as np
from onnx import numpy_helper

from bench.core.graph import Array, Graph
from bench.core.net import Input
from bench.frontends.onnx.probe import ProbeError, evaluate
from bench.frontends.onnx.traits import random_node
from bench.inputs.generating import input_values
from bench.inputs.seeding import SAMPLE_COUNT

# For each operator, the position of the input that gives the shape of its output.
_SHAPE_INPUTS = {"Reshape": 1, "Resize": 3, "Expand": 1}


def with_batch(graph: Graph, old: int, new: int) -> Graph:
    """Rewrites the constant shapes that start with the old batch size.

    This is a heuristic, so the new graph must be verified with `batch_fault`.
    """
    skeleton = deepcopy(graph.skeleton)
    constants = {tensor.name: tensor for tensor in graph.skeleton.graph.initializer}
    for number, node in enumerate(skeleton.graph.node):
        position = _SHAPE_INPUTS.get(node.op_type, len(node.input))
        if position < len(node.input) and node.input[position] in constants:
            shape = numpy_helper.to_array(constants[node.input[position]]).copy()
            if shape.ndim == 1 and shape.size and shape[0] == old:
                shape[0] = new
                node.input[position] = f"{node.input[position]}:batch{number}"
                skeleton.graph.initializer.append(numpy_helper.from_array(shape, node.input[position]))
    return Graph(skeleton, graph.weights).rewritten(skeleton.graph.node, graph.weights)


def batch_fault(
    original: Graph, before: Mapping[str, Input], rebatched: Graph, after: Mapping[str, Input]
) -> str | None:
    """Compares rows of the rebatched graph's outputs with the original graph's outputs for the same items.

    Returns a description of the problem, or None if they match.
    """
    old, new = (next(iter(inputs.values())).batch_first().shape[0] for inputs in (before, after))
    feed = input_values(after)
    rows = sorted({*range(min(new, SAMPLE_COUNT)), new - 1})

    def alone(row: int) -> dict[str, Array]:
        batched = [name for name, values in feed.items() if values.shape != before[name].shape]
        return feed | {name: feed[name].take([row] * old, after[name].batch_axis) for name in batched}

    try:
        (together,) = evaluate(rebatched, feed)
        apart = evaluate(original, *map(alone, rows))
    except ProbeError as error:
        return f"ONNX Runtime cannot run it so ({error})"
    is_random = random_node(original)
    for row, outputs in zip(rows, apart, strict=True):
        for name, expected in outputs.items():
            sizes = list(zip_longest(expected.shape, together[name].shape))
            if [pair for pair in sizes if pair[0] != pair[1]] != [(old, new)]:
                return f'the output "{name}" does not have one row for each item'
            axis = sizes.index((old, new))
            if not is_random and differ(together[name].take(row, axis), expected.take(0, axis)):
                return f'the rows of "{name}" then depend on one another'
    return None


def differ(got: Array, wanted: Array) -> bool:
    """Returns whether two outputs differ by more than rounding.

    The tolerance is looser for fp16, whose rounding varies with the batch size.
    """
    tolerance, is_finite = 1e-2 if wanted.dtype == np.float16 else 1e-4, np.isfinite(wanted)
    got, wanted = (np.asarray(values, np.float64)[is_finite] for values in (got, wanted))
    return not np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)
