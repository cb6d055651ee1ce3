"""Opens the sizes of a graph's inputs, which is the last change to a graph that takes a range.

Until then its inputs declare the best sizes, so that the passes see every shape and decide as they would for
a fixed engine. A pass that would write a size into the graph asks `open_axes` first.
"""

import json
from collections.abc import Iterable, Mapping

import onnx
from onnx import helper

from bench.core.graph import Graph, Shape, attributes_of
from bench.core.sizes import HEIGHT, RESOLUTION, WIDTH
from bench.frontends.onnx.counting import known_shapes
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
