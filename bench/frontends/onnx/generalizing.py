"""Makes one graph for all sizes out of a network's graphs at several fixed sizes.

They must have the same nodes. A constant in which they differ is replaced by what follows the sizes: 0 or -1
in a Reshape where that can be, since runtimes fuse across those, and otherwise a size that is read from an
input.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from itertools import groupby, zip_longest

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.core.graph import Array, Graph, Shape, node_name
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.lowering import PART, constants_of
from bench.frontends.ranges import Axes

_TO_THE_END = 2**31 - 1
_ENOUGH_TO_TELL = 8  # so many sizes do not follow another tensor's by chance
_SLICE_ENDS, _SLICE_AXES = 2, 3
Column = tuple[int, ...]  # one number, as it is in each of the graphs


class DependsOnSize(Exception):
    """A node differs between sizes in a way that one graph cannot follow."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.node = node


def generalized(graphs: Sequence[Graph], axes: Axes) -> Graph:
    """Returns the first graph, changed to be right at the sizes of all of them."""
    merger = _Merger(graphs, axes)
    for versions in zip_longest(*(graph.skeleton.graph.node for graph in graphs)):
        merger.add(versions)
    skeleton = deepcopy(graphs[0].skeleton)
    skeleton.graph.initializer.extend(merger.integers)
    return Graph(skeleton, merger.weights).rewritten(merger.nodes, merger.weights)


def _are_alike(first: onnx.NodeProto | None, other: onnx.NodeProto | None) -> bool:
    if first is None or other is None:
        return False
    is_same_kind = (first.op_type, len(first.input)) == (other.op_type, len(other.input))
    return is_same_kind and first.attribute == other.attribute


class _Merger:
    def __init__(self, graphs: Sequence[Graph], axes: Axes) -> None:
        self._graphs, self._axes = graphs, axes
        self._constants = [constants_of(graph) for graph in graphs]
        self.nodes: list[onnx.NodeProto] = []
        self._written: list[str] = []
        self.integers: list[onnx.TensorProto] = []
        self.weights = dict(graphs[0].weights)

    def add(self, versions: Sequence[onnx.NodeProto]) -> None:
        """`versions` holds one node as each of the graphs has it."""
        if not all(_are_alike(versions[0], other) for other in versions):
            raise DependsOnSize(next(node for node in versions if node is not None))
        self._node = node = deepcopy(versions[0])
        for position in range(len(node.input)):
            found = [value(own.input[position]) for value, own in zip(self._constants, versions, strict=True)]
            values = [array for array in found if array is not None]
            if len(values) not in (0, len(found)):
                raise DependsOnSize(node)
            if not all(_are_equal(values[0], other) for other in values):
                node.input[position] = self._following(versions, position, values)
        self.nodes.append(node)
        self._written += node.output

    def _following(self, versions: Sequence[onnx.NodeProto], position: int, values: list[Array]) -> str:
        """Returns a tensor that has each of these values at its own size."""
        node, first = self._node, values[0]
        if first.dtype.kind == "f":
            return self._repeated(values)
        if first.dtype != np.int64 or first.ndim != 1 or any(other.shape != first.shape for other in values):
            raise DependsOnSize(node)
        columns = _columns([array.tolist() for array in values])
        data = _columns([own.get(v.input[0], ()) for own, v in zip(self._shapes, versions, strict=True)])
        if node.op_type == "Reshape":
            columns = _for_reshape(columns, data)
        elif node.op_type == "Slice" and position == _SLICE_ENDS and len(node.input) > _SLICE_AXES and data:
            axes = np.asarray(self._constants[0](node.input[_SLICE_AXES])).tolist()
            ends = zip(columns, axes, strict=True)
            columns = [(_TO_THE_END,) if end == data[axis] else end for end, axis in ends]
        return self._vector(columns)

    def _repeated(self, values: list[Array]) -> str:
        """Returns a constant that is the same all along the axes whose sizes differ."""
        columns = _columns([array.shape for array in values])
        unit = values[0][tuple(slice(1 if _varies(column) else None) for column in columns)]
        if len(columns) != unit.ndim or not all((array == unit).all() for array in values):
            raise DependsOnSize(self._node)
        name = self._fresh()
        self.weights[name] = np.array(unit)
        return self._emit("Expand", name, self._vector(columns))

    def _vector(self, columns: list[Column]) -> str:
        parts: list[str] = []
        for varies, run in groupby(columns, _varies):
            if varies:
                parts += map(self._size, run)
            else:
                parts.append(self._constant([column[0] for column in run]))
        return parts[0] if len(parts) == 1 else self._emit("Concat", *parts, axis=0)

    def _size(self, column: Column) -> str:
        """Returns the column as a multiple of an input's size, or as any tensor's size plus a margin."""
        for name, axes in self._axes.items():
            for axis in axes:
                sizes = [shapes[name][axis] for shapes in self._shapes]
                factor = column[0] // sizes[0]
                if column == tuple(factor * size for size in sizes):
                    size = self._size_of(name, axis)
                    return size if factor == 1 else self._emit("Mul", size, self._constant([factor]))
        if len(set(column)) >= _ENOUGH_TO_TELL:  # as when a map is cropped to the size of another
            for name in (*self._axes, *self._written):
                for axis, own in enumerate(_columns([shapes.get(name, ()) for shapes in self._shapes])):
                    if len(margins := set(np.subtract(column, own).tolist())) == 1:
                        return self._emit("Add", self._size_of(name, axis), self._constant([*margins]))
        raise DependsOnSize(self._node)

    def _size_of(self, name: str, axis: int) -> str:
        return self._emit("Gather", self._emit("Shape", name), self._constant([axis]))

    @cached_property
    def _shapes(self) -> list[dict[str, Shape]]:
        return list(map(known_shapes, self._graphs))

    def _fresh(self) -> str:
        return f"{node_name(self._node)}{PART}:size{len(self.nodes) + len(self.integers) + len(self.weights)}"

    def _constant(self, numbers: list[int]) -> str:
        self.integers.append(numpy_helper.from_array(np.array(numbers, np.int64), self._fresh()))
        return self.integers[-1].name

    def _emit(self, kind: str, *inputs: str, axis: int | None = None) -> str:
        name = self._fresh()
        self.nodes.append(helper.make_node(kind, inputs, [name], name, axis=axis))
        return name


def _are_equal(first: Array, other: Array) -> bool:
    is_the_same_memory = first.__array_interface__ == other.__array_interface__
    return is_the_same_memory or np.array_equal(first, other, equal_nan=first.dtype.kind == "f")


def _columns(rows: Sequence[Sequence[int]]) -> list[Column]:
    """Returns nothing if the rows differ in length."""
    return list(zip(*rows, strict=True)) if len(set(map(len, rows))) == 1 else []


def _varies(column: Column) -> bool:
    return len(set(column)) > 1


def _for_reshape(columns: list[Column], data: list[Column]) -> list[Column]:
    """Writes 0 for a size that the data has on the same axis, and -1 for one other size."""
    kept = [
        (0,) if _varies(column) and data[axis : axis + 1] == [column] else column
        for axis, column in enumerate(columns)
    ]
    varying = [axis for axis, column in enumerate(kept) if _varies(column)]
    if varying and not any(-1 in column for column in kept):
        kept[varying[-1]] = (-1,)
    return kept
