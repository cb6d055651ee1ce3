"""Messages between host and agent: a length, a JSON header, then raw arrays and a payload."""

import json
import struct
from typing import IO, Any, Dict, Mapping, NamedTuple, Optional, Sequence, Union

import numpy as np

# Login scripts may print first, so the host reads until it sees this.
GREETING = b"bench agent is listening\n"
_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 2**26

Arrays = Dict[str, Any]
Fields = Dict[str, Any]
Payload = Sequence[Union[bytes, memoryview]]


class Message(NamedTuple):
    fields: Fields
    arrays: Arrays
    payload: bytes


def send(
    stream: IO[bytes], fields: Fields, arrays: Optional[Mapping[str, Any]] = None, payload: Payload = ()
) -> None:
    listed = [(name, np.asarray(array)) for name, array in (arrays or {}).items()]
    header = {
        "fields": fields,
        "arrays": [[name, array.dtype.str, array.shape] for name, array in listed],
        "payload": sum(map(len, payload)),
    }
    text = json.dumps(header).encode()
    stream.write(_LENGTH.pack(len(text)) + text)
    for _, array in listed:
        stream.write(array.ravel().view(np.uint8).data)
    for chunk in payload:
        stream.write(chunk)
    stream.flush()


def receive(stream: IO[bytes]) -> Message:
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    if length > _MAX_HEADER_BYTES:
        raise EOFError("the stream does not hold a message")
    header = json.loads(_read(stream, length).decode())
    arrays = {}
    for name, code, shape in header["arrays"]:
        dtype = np.dtype(code)
        size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
        arrays[name] = (np.frombuffer(_read(stream, size), dtype) if size else np.empty(0, dtype)).reshape(
            shape
        )
    return Message(header["fields"], arrays, _read(stream, header["payload"]))


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("the stream ended")
    return data
