"""Keeps a graph's weights in a file of their own, since one ONNX file cannot hold more than 2 GiB."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from bench.core.files import MIB, write_atomically
from bench.core.graph import MAX_PROTOBUF_BYTES, Array, Graph, bytes_of, sha256_of

Chunks = Sequence[bytes | memoryview]
SUFFIX = ".weights"
MAX_WHOLE_BYTES = MAX_PROTOBUF_BYTES - MIB  # leaves room for the tensors' names and shapes
MIN_EXTERNAL_BYTES = 1024  # shape inference reads small constants, and only from the model itself
_PAGE_BYTES = 4096  # ONNX Runtime maps a tensor into memory only if it starts on a page
_MIN_MAPPED_BYTES = 256 * MIB  # a smaller file is read, so that it may be overwritten while it is in use
_mapped: WeakSet[mmap.mmap] = WeakSet()


@dataclass(frozen=True)
class Files:
    """A graph as an ONNX file, and the file of external data that it names, if any."""

    model: Chunks
    weights: Chunks = ()
    weights_name: str = ""

    def save(self, path: Path) -> None:
        if self.weights:
            write_atomically(path.with_name(self.weights_name), self.weights)
        write_atomically(path, self.model)


def is_large(graph: Graph) -> bool:
    return graph.skeleton.ByteSize() + sum(array.nbytes for array in graph.weights.values()) > MAX_WHOLE_BYTES


def files_of(graph: Graph, weights_name: str = "") -> Files:
    """Returns the graph as one file if it fits, and otherwise as two."""
    return apart(graph, weights_name) if is_large(graph) else Files(graph.chunks())


def save_graph(graph: Graph, path: Path) -> None:
    files_of(graph, f"{path.name}.data").save(path)


def apart(graph: Graph, weights_name: str = "") -> Files:
    """Returns the graph as two files. By default the weights are named by their hash.

    The model's own hash then covers the weights too.
    """
    model, chunks, end = onnx.ModelProto(), list[bytes | memoryview](), 0
    model.CopyFrom(graph.skeleton)
    offsets = {}
    for name, array in graph.weights.items():
        if array.nbytes < MIN_EXTERNAL_BYTES:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            offsets[name] = end + -end % _PAGE_BYTES
            chunks += bytes(offsets[name] - end), bytes_of(array)
            end = offsets[name] + array.nbytes
    weights_name = weights_name or sha256_of(chunks) + SUFFIX
    for name, offset in offsets.items():
        array = graph.weights[name]
        tensor = model.graph.initializer.add(
            name=name,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            dims=array.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in (("location", weights_name), ("offset", offset), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
    return Files([model.SerializeToString()], chunks, weights_name)


def mapped(tensors: Sequence[onnx.TensorProto], folder: Path) -> dict[str, Array]:
    """Returns external tensors as arrays. Those in a large file are read only when they are used."""
    maps: dict[str, mmap.mmap | bytes] = {}
    arrays = {}
    for tensor in tensors:
        place = external_data_helper.ExternalDataInfo(tensor)
        if place.location not in maps:
            maps[place.location] = _content_of(folder / place.location)
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
        values = np.frombuffer(maps[place.location], dtype, count, place.offset or 0)
        arrays[tensor.name] = values.reshape(tensor.dims)
    return arrays


def _content_of(path: Path) -> mmap.mmap | bytes:
    return path.read_bytes() if path.stat().st_size < _MIN_MAPPED_BYTES else map_file(path)


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        _mapped.add(region := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return region


def release_mapped() -> None:
    """Gives back the memory that mapped weights take up. They are read again if they are needed."""
    for region in list(_mapped):
        region.madvise(mmap.MADV_DONTNEED)
