"""Makes an export with open sizes as plain as a fixed one, and gives its tensors the fixed one's names.

The exporter computes every shape and every attention mask in the graph. Runtimes fuse an attention only if
its reshapes are constant, and run it fastest with a mask that has one row for each item.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.core.graph import Array, Graph, Shape, attributes_of, downstream, live_nodes, reads
from bench.frontends.base import with_tensor_names, words
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.lowering import constants_of
from bench.frontends.onnx.opening import pinned
from bench.frontends.onnx.outputs import output_names, selection_of
from bench.frontends.onnx.probe import ProbeError, evaluate
from bench.frontends.torch.tapping import layer_of

Dims = tuple[int | str | None, ...]  # a text is an expression of the open sizes, and None is not known
_ELEMENTWISE = words("Where Cast Not And Or Add Sub Mul Identity Expand")
# ONNX can infer the shape of these operators' outputs only from constants.
_SIZED_BY_AN_INPUT = words("Reshape Expand Range ConstantOfShape Slice Resize Pad Tile Split Squeeze")
_OWN = ":open"  # follows a name that the fixed graph has no match for


def plainer(
    graph: Graph, dims: Mapping[str, Dims], outputs: Sequence[str], extremes: Sequence[Mapping[str, Shape]]
) -> Graph:
    """`dims` has the exporter's shapes, and `extremes` the inputs' at the least, best and most sizes."""
    cleaner = _Cleaner(graph, dims, outputs, extremes)
    skeleton = deepcopy(graph.skeleton)
    nodes = [new for node in skeleton.graph.node for new in cleaner.replaced(node)]
    skeleton.graph.initializer.extend(cleaner.integers)
    return Graph(skeleton, graph.weights).rewritten(nodes, graph.weights)


class _Cleaner:
    def __init__(
        self,
        graph: Graph,
        dims: Mapping[str, Dims],
        outputs: Sequence[str],
        extremes: Sequence[Mapping[str, Shape]],
    ) -> None:
        self._graph, self._dims, self._outputs, self._extremes = graph, dims, outputs, extremes
        source = graph.skeleton.graph
        self._varying = downstream(source.node, (value.name for value in source.input))
        self._constant_of = constants_of(graph)
        self._readers = defaultdict(list)
        for node in live_nodes(source.node, outputs)[0]:
            for name in reads(node):
                self._readers[name].append(node)
        self.integers: list[onnx.TensorProto] = []

    def replaced(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        options, output = attributes_of(node), node.output[0]
        if node.op_type == "Shape":
            return self._shape(node, options.get("start", 0), options.get("end"))
        if node.op_type == "Reshape" and self._constant_of(node.input[1]) is None:
            return [self._reshape(node) or node]
        if node.op_type == "GatherND" and not options.get("batch_dims") and self._takes_each_in_turn(node):
            return [self._reshape(node) or node]
        if node.op_type == "Expand" and self._is_broadcast_later(output):
            return [helper.make_node("Identity", node.input[:1], node.output, node.name)]
        if node.op_type == "And" and self._is_broadcast_later(output):
            for mask, other in (node.input, node.input[::-1]):
                values = self._values(other)
                if values and all(map(np.all, values)):
                    return [helper.make_node("Identity", [mask], node.output, node.name)]
        return [node]

    def _shape(self, node: onnx.NodeProto, start: int, end: int | None) -> list[onnx.NodeProto]:
        """Takes a part of a shape as opset 13 does, and from the first input that has that size."""
        name, whole = node.input[0], f"{node.output[0]}:whole"
        if not (dims := self._dims.get(name)):
            return [node]
        axes = list(range(len(dims)))[start:end]
        for value in self._graph.skeleton.graph.input:
            own = self._dims[value.name]
            if all(dims[axis] in own for axis in axes):
                name, dims, axes = value.name, own, [own.index(dims[axis]) for axis in axes]
                break
        if axes == list(range(len(dims))):
            return [helper.make_node("Shape", [name], node.output, node.name)]
        return [
            helper.make_node("Shape", [name], [whole], whole),
            helper.make_node("Gather", [whole, self._constant(node, axes)], node.output, node.name),
        ]

    def _reshape(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Returns a Reshape with a constant shape, if 0 and one -1 can stand for the open sizes."""
        before, after = self._dims.get(node.input[0], ()), self._dims.get(node.output[0])
        if after is None or 0 in after or any("u" in size for size in after if isinstance(size, str)):
            return None  # the sizes that depend on the data are u0, u1 and so on, and may be 0
        sizes = [
            size if isinstance(size, int) else 0 if size and before[axis : axis + 1] == (size,) else -1
            for axis, size in enumerate(after)
        ]
        if sizes.count(-1) > 1:
            return (
                helper.make_node("Reshape", node.input, node.output, node.name)
                if node.op_type == "Reshape"
                else None
            )
        return helper.make_node(
            "Reshape", [node.input[0], self._constant(node, sizes)], node.output, node.name
        )

    def _takes_each_in_turn(self, node: onnx.NodeProto) -> bool:
        """transformers builds its attention mask by looking up each position of the mask in turn."""
        before, after = (self._dims.get(name, (None,)) for name in (node.input[0], node.output[0]))
        is_as_large = None not in before and [n for n in before if n != 1] == [n for n in after if n != 1]
        values = self._values(node.input[1]) if is_as_large else []
        for indices in values:
            rows = indices.reshape(-1, indices.shape[-1])
            every = np.indices(rows.max(axis=0) + 1).reshape(rows.shape[1], -1).T
            if rows.shape[1] != len(before) or not np.array_equal(rows, every):
                return False
        return bool(values)

    def _is_broadcast_later(self, name: str) -> bool:
        """Returns whether the tensor is only combined, value by value, with one of the result's shape."""
        if name in self._outputs:
            return False
        for node in self._readers[name]:
            if node.op_type not in _ELEMENTWISE:
                return False
            result = self._dims.get(node.output[0], (None,))
            others = [self._dims.get(other) for other in node.input if other != name]
            # The mask's own shape may be on another path from it, which would be narrowed as well.
            has_a_host = None not in result and result in others and result != self._dims.get(name)
            if not (has_a_host or self._is_broadcast_later(node.output[0])):
                return False
        return True

    def _values(self, name: str) -> list[Array]:
        """Returns the tensor at each of the extremes, or nothing if it follows from more than the sizes."""
        source = self._graph.skeleton.graph
        nodes = live_nodes(source.node, [name])[0]
        if not nodes or any(self._varying.intersection(node.output) for node in nodes):
            return []
        part = self._graph.with_ports(source.input, [helper.make_empty_tensor_value_info(name)])
        feeds = [_zeros(self._graph, shapes) for shapes in self._extremes]
        try:
            return [found[name] for found in evaluate(part.rewritten(nodes, part.weights), *feeds)]
        except ProbeError:  # the trial of the whole graph will say where
            return []

    def _constant(self, node: onnx.NodeProto, numbers: list[int]) -> str:
        self.integers.append(numpy_helper.from_array(np.array(numbers, np.int64), f"{node.output[0]}:sizes"))
        return self.integers[-1].name


def _zeros(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    return {
        value.name: np.zeros(
            shapes[value.name], helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value in graph.skeleton.graph.input
    }


def named_like(graph: Graph, fixed: Graph, inputs: Mapping[str, Array]) -> Graph:
    """Returns an open export at the sizes of a fixed one and of `inputs`, with the fixed one's names."""
    shapes = {name: array.shape for name, array in inputs.items()}
    graph, fixed = (_with_every_shape(pinned(one, shapes), inputs) for one in (graph, fixed))
    source, ours, theirs = graph.skeleton.graph, _by_kind(graph), _by_kind(fixed)
    pairs = [
        pair
        for kind, nodes in ours.items()
        if len(nodes) == len(theirs.get(kind, ()))
        for pair in zip(nodes, theirs[kind], strict=True)
    ]
    # Both exports have the same taps, whichever nodes compute them.
    taps = set(output_names(graph)) & set(output_names(fixed))
    names = {
        name: name if name in taps else name + _OWN for node in source.node for name in node.output if name
    }
    for own, other in pairs:
        names |= {
            old: new for old, new in zip(own.output, other.output, strict=True) if not taps & {old, new}
        }
    node_names = {own.name: other.name for own, other in pairs}
    nodes = [with_tensor_names(node, names) for node in source.node]
    for node in nodes:
        node.name = node_names.get(node.name, node.name + _OWN)
    for value in (*source.output, *source.value_info):
        value.name = names.get(value.name, value.name)
    return graph.rewritten(nodes, graph.weights)


def _by_kind(graph: Graph) -> dict[tuple[str, str, int, Shape | None], list[onnx.NodeProto]]:
    """Groups the nodes that compute on the inputs' values by their layer, operator and shape."""
    source, shapes, groups = graph.skeleton.graph, known_shapes(graph), defaultdict(list)
    varying = downstream(source.node, (value.name for value in source.input))
    for node in source.node:
        if node.output[0] in varying:
            groups[layer_of(node), node.op_type, len(node.output), shapes.get(node.output[0])].append(node)
    return dict(groups)


def _with_every_shape(graph: Graph, inputs: Mapping[str, Array]) -> Graph:
    """Declares the shapes that ONNX cannot infer, so that the passes see what they do in the fixed graph."""
    source, types, known = graph.skeleton.graph, graph.inferred_types(), known_shapes(graph)
    selection = selection_of(graph)
    known_names = {*known, *(selection.tensors if selection else ())}  # those sizes depend on the data
    unknown = [
        name
        for node in source.node
        for name in node.output
        if node.op_type in _SIZED_BY_AN_INPUT and name in types and name not in known_names
    ]
    if not unknown:
        return graph
    asking = [helper.make_node("Shape", [name], [f"{name}:asked"]) for name in unknown]
    ports = [helper.make_empty_tensor_value_info(node.output[0]) for node in asking]
    (found,) = evaluate(
        graph.with_ports(source.input, ports).rewritten([*source.node, *asking], graph.weights), inputs
    )
    outputs = {value.name: value for value in source.output}
    for name in unknown:
        value = outputs[name] if name in outputs else source.value_info.add(name=name)
        value.type.CopyFrom(
            helper.make_tensor_type_proto(types[name].elem_type, found[f"{name}:asked"].tolist())
        )
    return graph
