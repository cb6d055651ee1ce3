"""Fixes the size of every input.

Apart from the batch, a size that the file leaves dynamic must come from the user and is never guessed.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from onnx import helper

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Graph, Shape, attributes_of
from bench.core.net import Input
from bench.frontends.base import ImportOptions, UnknownSizes, size_problem
from bench.frontends.onnx.sizes import places_by_name

T = TypeVar("T")
Dims = list[int | str]


def declared_dims(value: onnx.ValueInfoProto) -> Dims:
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
        for dim in value.type.tensor_type.shape.dim
    ]


def batch_axes(graph: Graph) -> dict[str, int]:
    """Returns each input's batch axis.

    This is axis 0, unless the file names another axis as the batch or the input is time-major, as it is for
    most recurrent layers.
    """
    axes = {}
    for value in graph.skeleton.graph.input:
        names = [dim.lower() if isinstance(dim, str) else "" for dim in declared_dims(value)]
        named = [axis for axis, name in enumerate(names) if "batch" in name or name == "bs"]
        is_time_first = names[:1] and re.match(r"t$|time|seq", names[0]) and names[1:2] in (["n"], ["b"])
        readers = (node for node in graph.skeleton.graph.node if node.op_type in ("LSTM", "GRU", "RNN"))
        is_recurrent = any(
            value.name in (node.input[0], *node.input[5:7]) and not attributes_of(node).get("layout")
            for node in readers
        )
        axes[value.name] = named[0] if named else int(bool(is_time_first or is_recurrent) and len(names) > 1)
    return axes


def size_names(graph: Graph) -> list[str]:
    inputs = {value.name: declared_dims(value) for value in graph.skeleton.graph.input}
    return list(places_by_name(inputs, batch_axes(graph)))


def fixed_batch(graph: Graph) -> int | None:
    first = graph.skeleton.graph.input[0]
    size = declared_dims(first)[batch_axes(graph)[first.name] :][:1]
    return size[0] if size and isinstance(size[0], int) else None


def resolve_inputs(
    path: Path,
    graph: Graph,
    options: ImportOptions,
    batch: int | None,
    arrays: Mapping[str, Shape] | None = None,
) -> dict[str, Input]:
    """Returns every input with a fixed shape.

    `arrays` holds the shapes of the user's input values, which fix any sizes that are still dynamic.
    """
    values = {value.name: value for value in graph.skeleton.graph.input}
    first, axes = next(iter(values)), batch_axes(graph)
    dims = {name: declared_dims(value) for name, value in values.items()}
    given = {
        name: _fitted(path, values[name], shape, axes[name])
        for name, shape in options.shapes_for(list(values)).items()
    }
    places = places_by_name(dims, axes)
    asked_sizes = {place: options.dims[dim] for dim in places if dim in options.dims for place in places[dim]}
    for name, shape in (arrays or {}).items():
        if name not in given and (sizes_given := _opened_by(values[name], shape, axes[name])):
            given[name] = sizes_given
    named_sizes = {
        d: n for name, shape in given.items() for d, n in zip(dims[name], shape, strict=False) if d != "?"
    }

    named_sizes |= {
        dims[name][axis]: size for (name, axis), size in asked_sizes.items() if dims[name][axis] != "?"
    }

    def at_the_axis(name: str, sizes: Sequence[T]) -> T | None:
        return sizes[axes[name]] if sizes[axes[name] :] else None

    mark, given_batch = at_the_axis(first, dims[first]), at_the_axis(first, given.get(first, ()))

    def follows_the_batch(name: str) -> bool:
        own = at_the_axis(name, dims[name])
        if name == first or (own == mark and own != "?"):
            return bool(dims[name] or given.get(name))
        # Keep a size that the user gave, unless it equals the batch size given for the first input.
        if name in given:
            return (
                bool(given[name])
                and not isinstance(own, int)
                and at_the_axis(name, given[name]) == given_batch
            )
        return isinstance(own, str) and own not in named_sizes

    followers = [name for name in values if follows_the_batch(name)]
    asked = {name: given[name][axes[name]] for name in followers if given.get(name)}
    if not batch and len(set(asked.values()) - {1}) > 1:
        sizes_asked = " and ".join(f'"{name}" {size}' for name, size in asked.items())
        raise BenchError(
            f"{path}: these inputs share one batch size, but are given {sizes_asked}. Give them one."
        )
    batch = batch or max(asked.values(), default=fixed_batch(graph) or 1)

    inputs = {}
    for name, value in values.items():
        sizes: Dims = list(
            given.get(name)
            or [named_sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims[name]]
        )
        sizes = [asked_sizes.get((name, axis), size) for axis, size in enumerate(sizes)]
        if name in followers:
            sizes[axes[name]] = batch
        inputs[name] = replace(
            _input(path, value, sizes), batch_axis=axes[name] if name in followers else None
        )
    return inputs


def _opened_by(value: onnx.ValueInfoProto, shape: Shape, axis: int) -> Shape | None:
    """Returns the input's shape with its dynamic sizes taken from `shape`, or None if the ranks differ."""
    dims = declared_dims(value)
    if not value.type.tensor_type.HasField("shape"):
        return shape
    if shape and len(shape) == len(dims) - 1:
        shape = (*shape[:axis], 1, *shape[axis:])
    if len(shape) != len(dims):
        return None
    return tuple(dim if isinstance(dim, int) else size for dim, size in zip(dims, shape, strict=True))


def _fitted(path: Path, value: onnx.ValueInfoProto, shape: Shape, axis: int) -> Shape:
    if not value.type.tensor_type.HasField("shape"):
        return shape
    dims = declared_dims(value)
    if len(shape) == len(dims) - 1:
        shape = (*shape[:axis], size if isinstance(size := dims[axis], int) else 1, *shape[axis:])
    pairs = (pair for place, pair in enumerate(zip(dims, shape, strict=False)) if place != axis)
    if len(shape) != len(dims) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
        raise BenchError(
            f'{path}: the input "{value.name}" is {spell_shape(dims)}, which {spell_shape(shape)} does not '
            "fit. In --input-shape, keep the file's order of axes and the sizes that it fixes."
        )
    return shape


def _input(path: Path, value: onnx.ValueInfoProto, sizes: Dims) -> Input:
    place, tensor = f'{path}: the input "{value.name}"', value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    if dtype.kind not in "fiub" or dtype.isbuiltin != 1:
        raise BenchError(f"{place} is not a tensor of plain numbers. Export the net with float inputs.")
    shape = tuple(size for size in sizes if isinstance(size, int))
    if len(shape) < len(sizes) or not (sizes or tensor.HasField("shape")):
        example = "x".join(str(size) if isinstance(size, int) else "SIZE" for size in sizes) or "NxCxHxW"
        is_empty = any(dim.HasField("dim_value") and not dim.dim_value for dim in tensor.shape.dim)
        named = " ".join(f"--dim {size}=SIZE" for size in sizes if isinstance(size, str))
        raise UnknownSizes(
            f"{place} has sizes that the file leaves open{' or gives as 0' * is_empty}. "
            f"Give --input-shape {value.name}={example}{f', or {named}' * bool(named and '?' not in sizes)}.",
            [value.name],
        )
    if problem := size_problem(shape):
        raise BenchError(f"{place} {problem}. Use a smaller batch or --input-shape.")
    # By default, treat uint8 inputs as pixels, and fill other integer inputs with 0 or 1.
    return Input(shape, dtype.name, None if dtype.kind == "f" else 256 if dtype == np.uint8 else 2)
