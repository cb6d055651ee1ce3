"""Reads an .onnx file, with its external data."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from bench.core import external
from bench.core.errors import BenchError
from bench.core.files import leaves_its_folder, require_file
from bench.core.graph import MAX_PROTOBUF_BYTES, Graph, all_nodes
from bench.frontends.wrong_files import refuse_wrong_file

Tensor = onnx.TensorProto
MAX_WEIGHT_BYTES = 256 * 2**30
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_MAPPED_TYPES = (Tensor.FLOAT, Tensor.FLOAT16, Tensor.DOUBLE, Tensor.INT8, Tensor.UINT8)


def read_model(path: Path) -> onnx.ModelProto:
    """Reads a model. External weights are left in their files, for `graph_of` to map into memory."""
    refuse_wrong_file(path, "model")
    require_file(path, "ONNX file", MAX_PROTOBUF_BYTES)
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise BenchError(f"{path}: this file is truncated, corrupt or not ONNX. Export or download it again.")
    with _blaming_the_data(path):
        size = sum(_data_file(name, path).stat().st_size for name in _external_names(model))
        if size > MAX_WEIGHT_BYTES:
            raise BenchError(
                f"{path}: its weights pass the limit of {MAX_WEIGHT_BYTES >> 30} GiB. Export a smaller net."
            )
        is_large = size + model.ByteSize() > external.MAX_WHOLE_BYTES
        weights = [tensor for tensor in model.graph.initializer if not _is_mapped(tensor, is_large)]
        for tensor in filter(uses_external_data, [*weights, *_inner_tensors(model)]):
            _read_into(tensor, path)
    return model


def graph_of(model: onnx.ModelProto, path: Path) -> Graph:
    """Converts a model to a `Graph`, modifying the model in place. Any external data is beside `path`."""
    _lift_constants(model.graph)

    # Old exporters list the weights among the inputs.
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    if not inputs:
        raise BenchError(f"{path}: the graph has no input. Export it with one.")
    # Lower the IR version: exporters write the newest that they know, which older runtimes reject.
    opsets = [opset for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    try:
        needed = 8 if model.functions else helper.find_min_ir_version_for(opsets)
        model.ir_version = max(_FIRST_IR_WITH_PLAIN_INITIALIZERS, needed)
        return _with_mapped_weights(model, path)
    except ValueError as error:
        newest, found = onnx.defs.onnx_opset_version(), max((opset.version for opset in opsets), default=0)
        cause = f"it is of opset {found}, and this onnx reads up to {newest}" if found > newest else error
        raise BenchError(f"{path}: {cause}. Export it again, at opset 17 or near it.") from None


def external_files(path: Path) -> list[str]:
    """Returns the names of a model's external data files. The model must be one that `read_model` accepts."""
    return _external_names(onnx.load_model(path, format="protobuf", load_external_data=False))


def _external_names(model: onnx.ModelProto) -> list[str]:
    tensors = filter(uses_external_data, [*model.graph.initializer, *_inner_tensors(model)])
    return sorted({ExternalDataInfo(tensor).location for tensor in tensors})


def _inner_tensors(model: onnx.ModelProto) -> Iterator[Tensor]:
    """Yields the tensors in attributes, subgraphs and functions."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in all_nodes(nodes):
            for attribute in node.attribute:
                yield from (attribute.t, *attribute.tensors)
                for graph in (attribute.g, *attribute.graphs):
                    yield from graph.initializer


def _read_into(tensor: Tensor, path: Path) -> None:
    """Moves a tensor's external data into it. onnx's own loader refuses every link."""
    place = ExternalDataInfo(tensor)
    file, start = _data_file(place.location, path), place.offset or 0
    rest = file.stat().st_size - start
    length = rest if place.length is None else place.length
    if not 0 <= length <= rest:
        raise ValueError(f'"{place.location}" is too short')
    with file.open("rb") as content:
        content.seek(start)
        tensor.raw_data = content.read(length)
    tensor.data_location = Tensor.DEFAULT
    del tensor.external_data[:]
    numpy_helper.to_array(tensor)  # fails unless the bytes fill the tensor's shape


def _is_mapped(tensor: Tensor, is_large: bool) -> bool:
    """Weights of other types than fp32 are in a graph's protobuf, and so in its hash, wherever they fit."""
    types = _MAPPED_TYPES if is_large else (Tensor.FLOAT,)
    return tensor.data_type in types and math.prod(tensor.dims) >= external.MIN_EXTERNAL_BYTES


def _with_mapped_weights(model: onnx.ModelProto, path: Path) -> Graph:
    tensors = model.graph.initializer
    order = [tensor.name for tensor in tensors]
    with _blaming_the_data(path):
        for name in _external_names(model):
            _data_file(name, path)
        arrays = external.mapped(list(filter(uses_external_data, tensors)), path.parent)
    for index in reversed(range(len(tensors))):
        if uses_external_data(tensors[index]):
            del tensors[index]
    graph = Graph.from_model(model)
    arrays |= graph.weights
    return Graph(graph.skeleton, {name: arrays[name] for name in order if name in arrays})


def _data_file(name: str, path: Path) -> Path:
    """Returns a model's data file. One elsewhere on the disk is refused, since weights go to devices."""
    named = path.parent / name
    file = Path(os.path.realpath(named))
    is_inside = any(file.is_relative_to(home) for home in (path.parent.resolve(), path.resolve().parent))
    # A hub's cache links both files into one folder, whose entries may be links into a shared store.
    is_linked_alike = (
        path.is_symlink() and named.is_symlink() and _linked_folder(named) == _linked_folder(path)
    )
    if leaves_its_folder(name) or not (is_inside or is_linked_alike):
        raise ValueError(f'"{name}" is outside the model\'s folder')
    if not file.is_file():
        raise ValueError(f'there is no file "{name}"')
    return file


def _linked_folder(link: Path) -> str:
    return os.path.realpath((link.parent / link.readlink()).parent)


@contextmanager
def _blaming_the_data(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise BenchError(
            f"{path}: its external data cannot be read ({error}). Keep the whole data file beside it."
        ) from None


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Turns Constant nodes into initializers, so that later passes handle only one form of constant."""
    kept = []
    for node in graph.node:
        if node.op_type == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    del graph.node[:]
    graph.node.extend(kept)
