"""Opens a large network in a third of the time, for a process whose load time is not recorded.

ONNX Runtime copies the weights of a file three times, and the last copy packs each matrix for its kernels.
If a matrix is external data, it maps the file and makes only that last copy. So this module writes a small
model that names the matrices by their places in the original file.
"""

import mmap
import os
import tempfile
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional

_MIN_BYTES = 2**20
# The numbers of fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OPERATOR = 1, 4
_TENSOR_NAME, _TENSOR_RAW_DATA, _TENSOR_EXTERNAL_DATA = 8, 9, 13
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_IS_EXTERNAL = b"\x70\x01"  # the field data_location, set to EXTERNAL
_VARINT, _DELIMITED = 0, 2  # protobuf's wire types; the messages that are read here have no others


class _Span(NamedTuple):
    """The place of a protobuf field in the file."""

    start: int
    content: int
    end: int


def open_mapped(path: str, open_session: Callable[[str], Any]) -> Optional[Any]:
    """Returns a session of the ONNX file, or None if it has to be opened in the usual way."""
    folder, name = os.path.split(path)
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            parts = _with_external_matrices(data, name)
        if not parts:
            return None
        # External data must lie beside its model. The cache deletes a leftover file of such a name.
        with tempfile.NamedTemporaryFile(prefix=name, suffix=".partial", dir=folder) as model:
            model.writelines(parts)
            model.flush()
            del parts
            session = open_session(model.name)
        # Weights that stayed mapped would be the same memory in every process, and would hide the
        # differences between processes that the interval measures.
        with open("/proc/self/maps", "rb") as maps:
            return None if name.encode() in maps.read() else session
    except Exception:  # the usual way reports any fault of the network itself
        return None


def _with_external_matrices(data: mmap.mmap, location: str) -> Optional[List[bytes]]:
    """Returns the parts of the small model, or None unless matrices are most of the file."""
    (graph,) = _fields(data, _Span(0, 0, len(data)), _MODEL_GRAPH)
    matrices = _large_matrices(data, graph)
    if sum(values.end - values.content for values in matrices.values()) < len(data) / 2:
        return None
    body, position = [], graph.content
    for tensor, values in sorted(matrices.items()):
        content = data[tensor.content : values.start] + data[values.end : tensor.end] + _IS_EXTERNAL
        place = {"location": location, "offset": values.content, "length": values.end - values.content}
        for key, value in place.items():
            entry = _field(_ENTRY_KEY, key.encode()) + _field(_ENTRY_VALUE, str(value).encode())
            content += _field(_TENSOR_EXTERNAL_DATA, entry)
        body += [data[position : tensor.start], _field(_GRAPH_INITIALIZER, content)]
        position = tensor.end
    body.append(data[position : graph.end])
    return [data[: graph.start], _prefix(_MODEL_GRAPH, sum(map(len, body))), *body, data[graph.end :]]


def _large_matrices(data: mmap.mmap, graph: _Span) -> Dict[_Span, _Span]:
    """Returns the place of the values of each large initializer that a product has as its second input."""

    def texts(message: _Span, number: int) -> List[bytes]:
        return [data[field.content : field.end] for field in _fields(data, message, number)]

    names = {
        texts(node, _NODE_INPUT)[1]
        for node in _fields(data, graph, _GRAPH_NODE)
        if texts(node, _NODE_OPERATOR) in ([b"Gemm"], [b"MatMul"])
    }
    return {
        tensor: values
        for tensor in _fields(data, graph, _GRAPH_INITIALIZER)
        for values in _fields(data, tensor, _TENSOR_RAW_DATA)
        if values.end - values.content >= _MIN_BYTES and names.intersection(texts(tensor, _TENSOR_NAME))
    }


def _fields(data: mmap.mmap, message: _Span, number: int) -> Iterator[_Span]:
    """Yields each field of the message that has this number."""
    start = message.content
    while start < message.end:
        data.seek(start)
        tag, value = _read_varint(data), _read_varint(data)
        content = data.tell()
        end = content + {_VARINT: 0, _DELIMITED: value}[tag & 7]
        if tag >> 3 == number:
            yield _Span(start, content, end)
        start = end


def _read_varint(data: mmap.mmap) -> int:
    byte = data.read_byte()
    return byte if byte < 0x80 else byte & 0x7F | _read_varint(data) << 7


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _prefix(number: int, length: int) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def _field(number: int, content: bytes) -> bytes:
    return _prefix(number, len(content)) + content
