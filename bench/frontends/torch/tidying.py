"""Replaces some of the exporter's steps with plainer ones that compute the same, and that runtimes fuse."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.core.graph import Graph, attributes_of
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.lowering import constants_of


def tidied(graph: Graph) -> Graph:
    tidy = graph.rewritten(graph.skeleton.graph.node, graph.weights)
    shapes, value = known_shapes(graph), constants_of(graph)
    for node in tidy.skeleton.graph.node:
        if (
            node.op_type not in ("Pad", "GatherND", "ReduceMean")
            or (setting := value("".join(node.input[1:2]))) is None
        ):
            continue
        if node.op_type == "Pad" and not setting.any():
            _become(node, "Identity", node.input[0])
        elif node.op_type == "ReduceMean" and attributes_of(node).get("keepdims", 1):
            rank = len(shapes.get(node.input[0], ()))
            if rank > 3 and sorted(setting % rank) == list(range(2, rank)):
                _become(node, "GlobalAveragePool", node.input[0])
        elif node.op_type == "GatherND" and not attributes_of(node).get("batch_dims"):
            # transformers builds its attention mask by looking up each position of the mask in turn.
            shape = shapes.get(node.input[0], ())
            every = np.indices(shape).reshape(len(shape), -1).T if len(shape) == setting.shape[-1] else ()
            if np.array_equal(setting.reshape(-1, setting.shape[-1]), every):
                sizes = numpy_helper.from_array(
                    np.array(setting.shape[:-1], np.int64), f"{node.output[0]}:shape"
                )
                tidy.skeleton.graph.initializer.append(sizes)
                _become(node, "Reshape", node.input[0], sizes.name)
    return tidy


def _become(node: onnx.NodeProto, kind: str, *inputs: str) -> None:
    node.CopyFrom(helper.make_node(kind, inputs, node.output, node.name))
