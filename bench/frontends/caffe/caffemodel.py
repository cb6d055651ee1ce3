"""Reads the learned blobs from a .caffemodel in any version of the format, including the C3D forks."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from bench.core.errors import BenchError, spell_shape
from bench.core.files import require_file
from bench.core.graph import MAX_PROTOBUF_BYTES, Array, Shape
from bench.frontends.impostors import refuse_impostor

# Only the fields that are read; * marks a repeated field. Packed floats are declared as bytes, which the wire
# format allows, so that NumPy can read them in one piece.
_SCHEMA = {
    "Net": {"old_layers": (2, "*OldLayer"), "layers": (100, "*Layer")},
    "Layer": {"name": (1, "bytes"), "blobs": (7, "*Blob")},
    "OldLayer": {"oldest": (1, "OldestLayer"), "name": (4, "bytes"), "blobs": (6, "*Blob")},
    "OldestLayer": {"name": (1, "bytes"), "blobs": (50, "*Blob")},
    "Shape": {"dims": (1, "*int64")},
    "Blob": {
        "size1": (1, "int32"),
        "size2": (2, "int32"),
        "size3": (3, "int32"),
        "size4": (4, "int32"),
        "floats": (5, "*bytes"),
        "facebook_floats": (6, "*bytes"),  # other forks store gradients in this field
        "shape": (7, "bytes"),  # Facebook C3D 1.0 stores gradients here, so parse it only on demand
        "doubles": (8, "*bytes"),
        "nvcaffe_type": (10, "int32"),
        "nvcaffe_values": (12, "bytes"),
        "video_caffe_length": (7777, "int32"),
    },
}
_NVCAFFE_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


@cache
def _messages() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="weights.proto", package="weights")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".weights.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"weights.{name}"))
        for name in _SCHEMA
    }


def read_caffemodel(path: Path) -> dict[str, list[Array]]:
    """Returns the blobs of each layer that has any, by layer name and in the file's order."""
    refuse_impostor(path, "weights")
    require_file(path, "weights file", MAX_PROTOBUF_BYTES)
    layers = {}
    try:
        net = _messages()["Net"].FromString(path.read_bytes())
        for layer in (*net.old_layers, *net.layers):
            holder = layer.oldest if hasattr(layer, "oldest") and layer.HasField("oldest") else layer
            if holder.blobs:
                name = holder.name.decode(errors="replace")
                layers[name] = [_array(blob, f'{path}: layer "{name}"') for blob in holder.blobs]
    except DecodeError:
        raise BenchError(
            f"{path}: this weights file is truncated, corrupt or not a .caffemodel "
            f"({path.stat().st_size:,} bytes). Download or copy it again."
        ) from None
    return layers


def read_binaryproto(path: Path) -> Array:
    """Reads a file that holds a single blob, which is how Caffe saves a mean image."""
    refuse_impostor(path, "model")
    try:
        return _array(_messages()["Blob"].FromString(path.read_bytes()), str(path))
    except DecodeError:
        raise BenchError(f"{path}: truncated, or not a .binaryproto or .npy file. Copy it again.") from None


def _array(blob: Any, place: str) -> Array:
    sizes = (blob.size1, blob.size2, blob.size3, blob.size4)
    shape: Shape
    if blob.HasField("nvcaffe_values") and blob.nvcaffe_type in _NVCAFFE_TYPES:
        raw, dtype = blob.nvcaffe_values, _NVCAFFE_TYPES[blob.nvcaffe_type]
    elif blob.doubles:
        raw, dtype = b"".join(blob.doubles), "<f8"
    else:
        raw, dtype = b"".join(blob.floats or blob.facebook_floats), "<f4"
    count, leftover = divmod(len(raw), np.dtype(dtype).itemsize)

    if not all(sizes):
        shape = tuple(_messages()["Shape"].FromString(blob.shape).dims)
    elif blob.video_caffe_length:
        shape = (*sizes[:2], blob.video_caffe_length, *sizes[2:])
    elif blob.facebook_floats and not blob.floats and not blob.doubles:
        # Facebook C3D 1.0 stores a fifth dimension in field 5, where other forks store the values.
        shape = (*sizes, count // math.prod(sizes))
    else:
        shape = sizes
    if leftover or count != math.prod(shape) or min(shape, default=1) < 0:
        raise BenchError(
            f"{place}: a blob is {spell_shape(shape)} but holds {count:,} values. The file is corrupt."
        )
    return np.frombuffer(raw, dtype).astype(np.float32, copy=False).reshape(shape)
