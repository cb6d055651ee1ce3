"""Opens the sizes of a graph's inputs, which is the last change to a graph that takes a range.

Until then its inputs declare the best sizes, so that the passes see every shape and decide as they would for
a fixed engine. A pass that would write a size into the graph asks `open_axes` first.
"""

import json
from collections.abc import Iterable, Mapping
from copy import deepcopy

import onnx
from onnx import TensorProto, helper

from bench.core.graph import Graph, Shape, attributes_of, node_name
from bench.core.sizes import HEIGHT, RESOLUTION, WIDTH
from bench.frontends.base import MAX_AXES
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.lowering import PART, opset_of
from bench.frontends.ranges import Axes

_MARK = "bench: open "


def marked(graph: Graph, axes: Axes) -> Graph:
    """Returns the graph with a note, on each input, of the axes that will be opened."""
    graph = _copied(graph)
    for value in graph.skeleton.graph.input:
        if axes.get(value.name):
            value.doc_string = _MARK + json.dumps(axes[value.name])
    return graph


def open_axes(graph: Graph) -> Axes:
    """Returns the axes that are marked, which is none for the graph of a fixed engine."""
    notes = {v.name: v.doc_string for v in graph.skeleton.graph.input if v.doc_string.startswith(_MARK)}
    return {
        name: {int(axis): size for axis, size in json.loads(note.removeprefix(_MARK)).items()}
        for name, note in notes.items()
    }


def pinned(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Returns the graph with inputs of these shapes. Its outputs then declare only their ranks."""
    graph = _copied(graph)
    source = graph.skeleton.graph
    for value in source.input:
        element = value.type.tensor_type.elem_type
        value.type.CopyFrom(helper.make_tensor_type_proto(element, shapes[value.name]))
    _forget_sizes(source.output)
    return graph


def opened(graph: Graph) -> Graph:
    """Returns a marked graph with its sizes open, and any other graph as it is."""
    if not (axes := open_axes(graph)):
        return graph
    shapes, graph = known_shapes(graph), _copied(graph)
    source = graph.skeleton.graph
    for node in source.node:
        # The setting matters only for empty tensors, and TensorRT 8 cannot read it beside a computed shape.
        is_never_empty = node.op_type == "Reshape" and all(shapes.get(node.output[0], (0,)))
        if is_never_empty and attributes_of(node).get("allowzero"):
            del node.attribute[:]
    _slice_shapes_apart(source)
    for value in source.input:
        value.ClearField("doc_string")
        sides = iter((HEIGHT, WIDTH))  # with one name, a runtime would insist on a square
        for axis, name in sorted(axes.get(value.name, {}).items()):
            value.type.tensor_type.shape.dim[axis].dim_param = (
                next(sides, name) if name == RESOLUTION else name
            )
    del source.value_info[:]
    _forget_sizes(source.output)
    _declare_outputs(graph)
    return graph


def at_opset(graph: Graph, lowest: int) -> Graph:
    """Does `Graph.at_opset` with any marked sizes open, since ONNX's converter writes shapes that it sees."""
    if not open_axes(graph) or opset_of(graph) >= lowest:
        return graph.at_opset(lowest)
    source = graph.skeleton.graph
    converted = opened(graph).at_opset(lowest).with_ports(source.input, source.output)
    converted.skeleton.graph.value_info.extend(source.value_info)
    return converted


def _slice_shapes_apart(source: onnx.GraphProto) -> None:
    """Takes a part of a shape as opset 13 does."""
    nodes = []
    for node in map(deepcopy, source.node):
        nodes.append(node)
        if node.op_type == "Shape" and (options := attributes_of(node)):
            part, whole = node.output[0], f"{node.output[0]}{PART}"
            bounds = {f"{whole}:start": options.get("start", 0), f"{whole}:end": options.get("end", MAX_AXES)}
            source.initializer.extend(
                helper.make_tensor(n, TensorProto.INT64, [1], [at]) for n, at in bounds.items()
            )
            node.CopyFrom(helper.make_node("Shape", node.input, [whole], node.name))
            nodes.append(helper.make_node("Slice", [whole, *bounds], [part], node_name(node) + PART))
    del source.node[:]
    source.node.extend(nodes)


def _copied(graph: Graph) -> Graph:
    return graph.with_ports(graph.skeleton.graph.input, graph.skeleton.graph.output)


def _forget_sizes(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def _declare_outputs(graph: Graph) -> None:
    """Gives each output the sizes that are constant, or that equal one of an input's."""
    source, types = graph.skeleton.graph, graph.inferred_types()
    names = {dim.dim_param for value in source.input for dim in value.type.tensor_type.shape.dim} - {""}
    for value in source.output:
        for dim, found in zip(value.type.tensor_type.shape.dim, types[value.name].shape.dim, strict=False):
            if found.dim_value or found.dim_param in names:
                dim.CopyFrom(found)
