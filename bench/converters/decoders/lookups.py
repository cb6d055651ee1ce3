"""Computes on the host all of a step that depends on no token: masks, angles and embeddings of positions.

The runtime is left with a lookup by the position. So it needs no kernels for integers and truth values, and
cannot round an angle to 16 bits, which would make distant positions alike.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bench.agent.backends.decoding import POSITION
from bench.core.graph import Array, Graph, Shape, live_nodes, reads
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.lowering import constants_of

MOST_VALUES = (
    2**22
)  # a mask's table grows with the square of the cache, so a larger one is left to the runtime
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def with_lookups(graph: Graph, positions: int) -> Graph:
    """Returns the graph with constants and tables in place of those nodes. Its sizes must all be fixed."""
    source, shapes, types = graph.skeleton.graph, known_shapes(graph), graph.inferred_types()
    by_tokens = _reached(source.node, {value.name for value in source.input} - {POSITION})
    by_position = _reached(source.node, {POSITION})

    def is_known(name: str) -> bool:
        if name in by_tokens or name not in shapes:
            return False
        if name not in by_position:
            return math.prod(shapes[name]) <= MOST_VALUES
        return types[name].elem_type in _FLOATS and math.prod(shapes[name]) * positions <= MOST_VALUES

    known = {name for node in source.node if all(map(is_known, node.output)) for name in node.output}
    others = [node for node in source.node if known.isdisjoint(node.output)]
    nodes, needed = live_nodes(others, [value.name for value in source.output])
    constants, lookups = next(_values(graph, sorted(known & needed - by_position), 1)), []
    varying = sorted(known & needed & by_position)
    rows = list(_values(graph, varying, positions))
    for name in varying:
        table = np.stack([row[name] for row in rows])
        # Attention can stay fused only if one mask serves all the rows of the batch.
        if table.ndim > 2 and (table == table[:, :1]).all() and _is_only_added(name, nodes, shapes):
            table = table[:, :1]
        constants[f"{name}:table"] = table.reshape(positions, -1)
        constants[f"{name}:shape"] = np.array(table.shape[1:], np.int64)
        lookups += [
            helper.make_node("Gather", [f"{name}:table", POSITION], [f"{name}:row"], f"{name}:lookup"),
            helper.make_node("Reshape", [f"{name}:row", f"{name}:shape"], [name], f"{name}:reshape"),
        ]
    result = graph.rewritten([*lookups, *nodes], graph.weights)
    result.skeleton.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()
    )
    return result


def _is_only_added(name: str, nodes: Sequence[onnx.NodeProto], shapes: Mapping[str, Shape]) -> bool:
    """Returns whether each reader adds it to a tensor of the whole shape, so that it may be broadcast."""
    return all(
        node.op_type == "Add"
        and any(other != name and shapes.get(other) == shapes[node.output[0]] for other in node.input)
        for node in nodes
        if name in reads(node)
    )


def _reached(nodes: Sequence[onnx.NodeProto], sources: set[str]) -> set[str]:
    for node in nodes:
        if sources.intersection(reads(node)):
            sources.update(node.output)
    return sources


def _values(graph: Graph, names: Sequence[str], positions: int) -> Iterator[dict[str, Array]]:
    """Yields the tensors at each position. ONNX's own evaluator is used because it has every type."""
    nodes, needed = live_nodes(graph.skeleton.graph.node, names)
    value = constants_of(graph)
    given = {name: own for name in needed if (own := value(name)) is not None}
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, side)) for side in ([*given, POSITION], names)
    )
    part = helper.make_graph(nodes, "part", inputs, outputs)
    evaluator = ReferenceEvaluator(helper.make_model(part, opset_imports=graph.skeleton.opset_import))
    for position in range(positions):
        with np.errstate(all="ignore"):  # as in the logarithm of a distance of 0, which the model then drops
            found: Any = evaluator.run(None, {**given, POSITION: np.array([position], np.int32)})
        yield dict(zip(names, found, strict=True))
