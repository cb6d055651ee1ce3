"""Adds to a graph the steps that would run around it: normalising before it, and the top classes after."""

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bench.core.graph import Graph, all_nodes
from bench.data.pixels import Normalizing
from bench.precision.half import keep
from bench.precision.wiring import editable

TOP_CLASSES, TOP_SCORES = "top_classes", "top_scores"
_LOWEST_OPSET = 11  # which has GatherElements


class _Nodes:
    """Collects new nodes and constants, under names that start alike."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._source, self._prefix = graph.skeleton.graph, prefix
        self.added: list[NodeProto] = []
        self.weights = dict(graph.weights)

    def add(self, kind: str, *inputs: str, output: str = "", **attributes: object) -> str:
        name = f"{self._prefix}:{len(self.added)}:{kind}"
        self.added.append(helper.make_node(kind, inputs, [output or name], name, **attributes))  # type: ignore[arg-type]
        return output or name

    def floats(self, name: str, values: object) -> str:
        self.weights[f"{self._prefix}:{name}"] = np.asarray(values, np.float32)
        return f"{self._prefix}:{name}"

    def integers(self, name: str, values: object) -> str:
        tensor = numpy_helper.from_array(np.asarray(values, np.int64), f"{self._prefix}:{name}")
        self._source.initializer.append(tensor)
        return tensor.name


def with_pixel_input(graph: Graph, steps: Normalizing) -> Graph:
    """Returns the graph with an input of bytes, which has the channels last, in place of its floats."""
    graph = editable(graph)
    source, inner = graph.skeleton.graph, f"{steps.name}:normalized"
    port = next(value for value in source.input if value.name == steps.name).type.tensor_type
    for node in all_nodes(source.node):
        node.input[:] = [inner if name == steps.name else name for name in node.input]
    nodes, axis = _Nodes(graph, f"{steps.name}:pixels"), 3 if steps.has_channels_last else 1
    # TensorRT lets only a cast read bytes.
    values = nodes.add("Cast", steps.name, to=TensorProto.FLOAT)
    if not steps.has_channels_last:
        values = nodes.add("Transpose", values, perm=[0, 3, 1, 2])
        port.shape.dim.add().CopyFrom(port.shape.dim[1])
        del port.shape.dim[1]
    if steps.is_bgr:
        values = nodes.add("Gather", values, nodes.integers("order", [2, 1, 0]), axis=axis)
    shape = [-1 if place == axis else 1 for place in range(4)]
    if any(steps.mean):
        values = nodes.add("Sub", values, nodes.floats("mean", np.reshape(steps.mean, shape)))
        keep(nodes.added[-1])  # fp16 would round the mean itself
    if set(steps.factors) != {1}:
        values = nodes.add("Mul", values, nodes.floats("factors", np.reshape(steps.factors, shape)))
    if port.elem_type != TensorProto.FLOAT:
        nodes.add("Cast", values, to=port.elem_type)
    nodes.added[-1].output[0] = inner
    port.elem_type = TensorProto.UINT8
    return graph.rewritten([*nodes.added, *source.node], nodes.weights)


def with_top_classes(graph: Graph, output: str, count: int, are_logits: bool) -> Graph:
    """Returns the graph with two more outputs, which hold what `steps.classes.top_classes` would find."""
    graph = editable(graph.at_opset(_LOWEST_OPSET))
    source, nodes = graph.skeleton.graph, _Nodes(graph, TOP_CLASSES)
    scores = nodes.add("Flatten", nodes.add("Cast", output, to=TensorProto.FLOAT), axis=1)

    def extremes(name: str, count: int, largest: int = 1) -> tuple[str, str]:
        values = nodes.add("TopK", scores, nodes.integers(name, [count]), axis=1, largest=largest)
        nodes.added[-1].output.append(f"{values}:places")
        return values, f"{values}:places"

    best, classes = extremes("count", count)
    shares = nodes.add("Softmax", scores, axis=1)
    if are_logits:
        nodes.add("GatherElements", shares, classes, axis=1, output=TOP_SCORES)
    else:
        highest = nodes.add("Gather", best, nodes.integers("first", [0]), axis=1)
        lowest, _ = extremes("one", 1, largest=0)
        is_outside = nodes.add(
            "Or",
            nodes.add("Greater", highest, nodes.floats("highest", [[1]])),
            nodes.add("Less", lowest, nodes.floats("lowest", [[0]])),
        )
        nodes.add(
            "Where", is_outside, nodes.add("GatherElements", shares, classes, axis=1), best, output=TOP_SCORES
        )
    nodes.add("Cast", classes, output=TOP_CLASSES, to=TensorProto.INT32)
    rows = next(value for value in source.output if value.name == output).type.tensor_type.shape.dim[:1]
    shape = [(rows[0].dim_value or rows[0].dim_param or None) if rows else None, count]
    source.output.append(helper.make_tensor_value_info(TOP_CLASSES, TensorProto.INT32, shape))
    source.output.append(helper.make_tensor_value_info(TOP_SCORES, TensorProto.FLOAT, shape))
    return graph.rewritten([*source.node, *nodes.added], nodes.weights)
