"""Fixes the size of every input. A size that the file leaves open is asked for, never guessed."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from bench.errors import BenchError, spell_shape
from bench.frontends.base import ImportOptions, Input, size_problem
from bench.graph import Graph, Shape

Dims = list[int | str]


def declared_dims(value: onnx.ValueInfoProto) -> Dims:
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
        for dim in value.type.tensor_type.shape.dim
    ]


def fixed_batch(graph: Graph) -> int | None:
    first = declared_dims(graph.skeleton.graph.input[0])[:1]
    return first[0] if first and isinstance(first[0], int) else None


def resolve_inputs(path: Path, graph: Graph, options: ImportOptions, batch: int | None) -> dict[str, Input]:
    values = graph.skeleton.graph.input
    given = options.shapes_for([value.name for value in values])
    dims = {value.name: declared_dims(value) for value in values}
    batch_mark = dims[values[0].name][:1]
    named_sizes: dict[int | str, int] = {}
    for value in values:
        if value.name in given:
            shape = given[value.name] = _fitted(path, value, given[value.name])
            named_sizes |= {d: n for d, n in zip(dims[value.name], shape, strict=False) if d != "?"}
    batch = batch or (*given.get(values[0].name, ()), fixed_batch(graph) or 1)[0]

    inputs = {}
    for value in values:
        own = dims[value.name]
        sizes: Dims = list(given.get(value.name) or [named_sizes.get(dim, dim) for dim in own])
        if sizes and (value.name == values[0].name or own[:1] == batch_mark or isinstance(sizes[0], str)):
            sizes[0] = batch
        inputs[value.name] = _input(path, value, sizes)
    return inputs


def _fitted(path: Path, value: onnx.ValueInfoProto, shape: Shape) -> Shape:
    if not value.type.tensor_type.HasField("shape"):
        return shape
    dims = declared_dims(value)
    if len(shape) == len(dims) - 1:
        shape = (dims[0] if isinstance(dims[0], int) else 1, *shape)
    clashes = (isinstance(dim, int) and dim != size for dim, size in zip(dims[1:], shape[1:], strict=False))
    if len(shape) != len(dims) or any(clashes):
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
        raise BenchError(
            f"{place} has sizes that the file leaves open. Give --input-shape {value.name}={example}."
        )
    if problem := size_problem(shape):
        raise BenchError(f"{place} {problem}. Use a smaller batch or --input-shape.")
    # Bytes are pixels. Of other integers, 0 and 1 are valid as any index or mask.
    return Input(shape, dtype.name, None if dtype.kind == "f" else 256 if dtype == np.uint8 else 2)
