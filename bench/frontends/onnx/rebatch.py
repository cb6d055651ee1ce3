"""Gives a graph that was exported at one batch size another, and proves that it still computes the same."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from bench.frontends.base import Input
from bench.frontends.onnx.probe import ProbeError, evaluate
from bench.graph import Array, Graph
from bench.seeding import SAMPLE_COUNT, seeded_inputs

# For each operator, the input that spells out its result's shape.
_SHAPE_INPUTS = {"Reshape": 1, "Resize": 3, "Expand": 1}


def with_batch(graph: Graph, old: int, new: int) -> Graph:
    """Rewrites constant shapes that start with the old batch size: a guess, until `batch_fault` passes."""
    skeleton = onnx.ModelProto()
    skeleton.CopyFrom(graph.skeleton)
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
    """Why the rebatched graph's rows are not what the original gives for them, if they are not."""
    old, new = (next(iter(inputs.values())).shape[0] for inputs in (before, after))
    feed = seeded_inputs(after)
    rows = sorted({*range(min(new, SAMPLE_COUNT)), new - 1})

    def alone(row: int) -> dict[str, Array]:
        return {
            name: values if before[name] == after[name] else np.repeat(values[row : row + 1], old, axis=0)
            for name, values in feed.items()
        }

    try:
        (together,) = evaluate(rebatched, feed)
        apart = evaluate(original, *map(alone, rows))
    except ProbeError as error:
        return f"ONNX Runtime cannot run it so ({error})"
    for row, outputs in zip(rows, apart, strict=True):
        for name, expected in outputs.items():
            if expected.shape[:1] != (old,) or together[name].shape != (new, *expected.shape[1:]):
                return f'the output "{name}" does not have one row for each item'
            wanted, got = expected[0].astype(np.float64), together[name][row].astype(np.float64)
            if not np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted):
                return f'the rows of "{name}" then depend on one another'
    return None
