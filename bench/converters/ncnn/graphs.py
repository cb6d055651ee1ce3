"""Rewrites the parts of an ONNX graph that pnnx cannot convert, or would leave slow, into equal ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bench.core.graph import Array, Graph, attributes_of, node_name
from bench.precision.rewrites.gelu import gelu_ending_in
from bench.precision.wiring import PART, Wiring, editable, set_attribute

_MOST_AXES = 4  # of a blob, beside its batch
_TRIAL_INDEX = 7  # pnnx runs the graph with this value in every integer input
_SHAPING = ("Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose")


def for_pnnx(graph: Graph) -> Graph:
    editor, nodes = _Editor(editable(graph)), list[NodeProto]()
    rewrites = (editor.head_part, editor.gelu, editor.lookup, editor.mask, editor.product)
    for node in editor.wiring.nodes:
        if node.op_type == "Pad":  # pnnx does not know the default
            set_attribute(node, "mode", attributes_of(node).get("mode", "constant"))
        nodes += next(filter(None, (rewrite(node) for rewrite in rewrites)), [node])
    return _with_float_inputs(editor.graph.rewritten(nodes, editor.weights))


def _with_float_inputs(graph: Graph) -> Graph:
    """ncnn cannot cast, and is fed floats for any input but the indices of an embedding."""
    source = graph.skeleton.graph
    for port in source.input:
        readers = [node for node in source.node if port.name in node.input]
        if all(node.op_type == "Cast" and attributes_of(node)["to"] == TensorProto.FLOAT for node in readers):
            port.type.tensor_type.elem_type = TensorProto.FLOAT
            for node in readers:
                node.op_type = "Identity"
                del node.attribute[:]
    return graph


def _lengthened(table: Array) -> Array:
    return np.resize(table, (_TRIAL_INDEX + 1, *table.shape[1:]))


class _Editor:
    """Each rewrite returns the nodes that replace one node, or None if it does not apply."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.wiring, self.weights = graph, Wiring(graph), dict(graph.weights)
        self._types = graph.inferred_types()
        self._initializers = {tensor.name: tensor for tensor in graph.skeleton.graph.initializer}

    def head_part(self, node: NodeProto) -> list[NodeProto] | None:
        """Takes queries, keys or values out of their joint projection before the heads are split off.

        The usual order moves the batch to the second of five axes, which no blob can hold.
        """
        wiring, (stacked, index) = self.wiring, self._selection(node)
        turn = wiring.writer(stacked, "Transpose")
        split = turn and wiring.writer(turn.input[0], "Reshape")
        if not (turn and split) or len(shape := wiring.sizes(turn.input[0])) <= _MOST_AXES:
            return None
        axis, *order = attributes_of(turn).get("perm") or reversed(range(len(shape)))
        whole, width = wiring.sizes(split.input[0]), math.prod(shape[axis + 1 :])
        if not (all(shape) and whole and whole[-1] == shape[axis] * width):
            return None
        start, stem = index % shape[axis] * width, node.output[0] + PART
        bounds = [
            self._whole(f"{stem}{i}", [n]) for i, n in enumerate((start, start + width, len(whole) - 1))
        ]
        sizes = self._whole(f"{stem}:shape", [*shape[:axis], *shape[axis + 1 :]])
        order = [place - (place > axis) for place in order]
        return [
            helper.make_node(
                "Slice", [split.input[0], *bounds], [f"{stem}:cut"], f"{node_name(node)}{PART}0"
            ),
            helper.make_node("Reshape", [f"{stem}:cut", sizes], [stem], f"{node_name(node)}{PART}1"),
            helper.make_node("Transpose", [stem], node.output, node_name(node), perm=order),
        ]

    def gelu(self, node: NodeProto) -> list[NodeProto] | None:
        """Halves the input in place of the gate, since only then does pnnx make one layer of a GELU."""
        if not (gelu := gelu_ending_in(self.wiring, node)) or gelu.curve.op_type != "Erf":
            return None
        stem = node.output[0] + PART
        return [
            helper.make_node("Mul", [gelu.values, gelu.half], [stem], node_name(node) + PART),
            helper.make_node("Mul", [stem, gelu.gate], node.output, node_name(node)),
        ]

    def product(self, node: NodeProto) -> list[NodeProto] | None:
        """Transposes a Gemm's weights. Without a bias, pnnx makes an inner product of only that form."""
        if node.op_type != "Gemm" or attributes_of(node).get("transB") or node.input[1] not in self.weights:
            return None
        self.weights[node.output[0] + PART] = self.weights[node.input[1]].T
        node.input[1] = node.output[0] + PART
        set_attribute(node, "transB", 1)
        return [node]

    def lookup(self, node: NodeProto) -> list[NodeProto] | None:
        """Lengthens a table that pnnx's trial would overrun, and drops a Gather that moves nothing."""
        if node.op_type != "Gather" or attributes_of(node).get("axis"):
            return None
        table, indices, stem = (
            self.weights.get(node.input[0]),
            self._constant(node.input[1]),
            node.output[0] + PART,
        )
        if table is not None and indices is None:  # pnnx knows an embedding only if it has no `axis`
            self.weights[stem] = table if len(table) > _TRIAL_INDEX else _lengthened(table)
            return [helper.make_node("Gather", [stem, node.input[1]], node.output, node_name(node))]
        is_whole = indices is not None and self.wiring.sizes(node.input[0]) == (indices.size,)
        if indices is None or not (is_whole and np.array_equal(indices.ravel(), np.arange(indices.size))):
            return None
        flattening = self.wiring.writer(node.input[0], "Reshape")  # this is how `as_strided` is exported
        inputs = [flattening.input[0] if flattening else node.input[0], self._whole(stem, indices.shape)]
        return [helper.make_node("Reshape", inputs, node.output, node_name(node))]

    def mask(self, node: NodeProto) -> list[NodeProto] | None:
        """Computes a choice between two numbers with ones and zeros, since ncnn has no booleans."""
        ends = [self._values(name) for name in node.input[1:]] if node.op_type == "Where" else []
        if (
            list(map(len, ends)) != [1, 1]
            or not np.isfinite(ends).all()
            or node.output[0] not in self.wiring.shapes
        ):
            return None
        nodes: list[NodeProto] = []
        stem = node.output[0] + PART

        def add(kind: str, *inputs: str | Array | float, **attributes: Any) -> str:
            output = f"{stem}{len(nodes)}"
            names = [own if isinstance(own, str) else f"{output}:{place}" for place, own in enumerate(inputs)]
            for name, own in zip(names, inputs, strict=True):
                if not isinstance(own, str):
                    self.weights[name] = np.asarray(own, np.float32)
            nodes.append(helper.make_node(kind, names, [output], output, **attributes))
            return output

        def as_floats(name: str) -> str | Array:
            if (values := self._constant(name)) is not None:
                return values
            writer = self.wiring.writer(name, "And", "Not", "Cast", *_SHAPING)
            if not writer:
                raise LookupError(name)
            source, *others = writer.input
            if writer.op_type == "And":
                return add("Mul", *map(as_floats, writer.input))
            if writer.op_type == "Not":
                return add("Sub", 1, as_floats(source))
            if writer.op_type != "Cast":
                return add(writer.op_type, as_floats(source), *others, **attributes_of(writer))
            if self._types[source].elem_type not in (TensorProto.INT32, TensorProto.INT64):
                raise LookupError(name)
            return add("Clip", add("Abs", add("Cast", source, to=TensorProto.FLOAT)), 0, 1)

        try:
            ones = as_floats(node.input[0])
        except LookupError:
            return None
        add("Add", add("Mul", ones, ends[0][0]), add("Mul", add("Sub", 1, ones), ends[1][0]))
        nodes[-1].output[:] = node.output
        return nodes

    def _selection(self, node: NodeProto) -> tuple[str, int]:
        """Returns X and I if the node gives X[I]. Exporters write that in three ways."""
        attributes = attributes_of(node)
        if node.op_type == "Gather" and not attributes.get("axis"):
            index = self._constant(node.input[1])
            if index is not None and not index.ndim:
                return node.input[0], int(index)
        axes = node.op_type == "Squeeze" and (attributes.get("axes") or self._values(node.input[-1]))
        cut = self.wiring.writer(node.input[0], "Slice", "Split") if axes == [0] else None
        if cut and cut.op_type == "Split" and not attributes_of(cut).get("axis"):
            if self.wiring.sizes(cut.input[0])[:1] == (len(cut.output),):
                return cut.input[0], list(cut.output).index(node.input[0])
        elif cut and cut.op_type == "Slice" and len(cut.input) > 3:
            starts, _, along, *steps = map(self._values, cut.input[1:])
            if len(starts) == 1 and along == [0] and steps in ([], [[1]]):
                return cut.input[0], int(starts[0])
        return "", 0

    def _constant(self, name: str) -> Array | None:
        if name in self._initializers:
            return numpy_helper.to_array(self._initializers[name])
        if node := self.wiring.writer(name, "Constant"):
            value = attributes_of(node).get("value")
            return None if value is None else numpy_helper.to_array(value)
        return self.graph.weights.get(name)

    def _values(self, name: str) -> list[float]:
        """Returns a small constant's values, or nothing."""
        values = self._constant(name)
        return [] if values is None or values.size > _MOST_AXES else list(values.ravel().tolist())

    def _whole(self, name: str, values: Sequence[int]) -> str:
        tensor = numpy_helper.from_array(np.array(values, np.int64), name)
        self.graph.skeleton.graph.initializer.append(tensor)
        return name
