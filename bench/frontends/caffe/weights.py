"""Reads learned blobs from a file, and matches them to a net's layers by name, as Caffe does.

The file is a .caffemodel in any version of the format, including the C3D forks', or PyTorch's .safetensors.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from bench.core.errors import BenchError, did_you_mean, spell_shape
from bench.core.files import require_file
from bench.core.graph import MAX_PROTOBUF_BYTES, Array, Shape
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.layer import place
from bench.frontends.caffe.scope import Scope, Values
from bench.frontends.wrong_files import refuse_wrong_file

_PROBLEMS_SHOWN = 5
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


def read_weights(path: Path) -> dict[str, list[Array]]:
    """Returns the blobs of each layer that has any, by layer name and in the file's order."""
    refuse_wrong_file(path, "weights")
    require_file(path, "weights file", MAX_PROTOBUF_BYTES)
    return _read_state_dict(path) if path.suffix.lower() == ".safetensors" else _read_caffemodel(path)


def _read_state_dict(path: Path) -> dict[str, list[Array]]:
    """Returns each PyTorch module's tensors as the blobs of the Caffe layer with the same name.

    A batch norm's weight and bias go to the Scale layer named NAME/scale.
    """
    try:
        tensors = load_file(path)
    except (SafetensorError, TypeError) as error:
        raise BenchError(f"{path}: not a whole safetensors file ({error}). Download it again.") from None

    def blobs(module: str, *kinds: str) -> list[Array]:
        names = (f"{module}.{kind}" for kind in kinds)
        return [tensors[name].astype(np.float32, copy=False) for name in names if name in tensors]

    layers = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
        if statistics := blobs(module, "running_mean", "running_var"):
            layers[module] = [*statistics, np.ones(1, np.float32)]
        if learned := blobs(module, "weight", "bias"):
            layers[f"{module}/scale" if statistics else module] = learned
    return layers


@cache
def _messages() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="weights.proto")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def _read_caffemodel(path: Path) -> dict[str, list[Array]]:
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
    refuse_wrong_file(path, "model")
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


def match_weights(conversion: Conversion, stored: Mapping[str, Sequence[Array]], path: Path) -> Values:
    learners = [step for step in conversion.steps if step.parameters]
    by_name = {step.layer.name: step for step in reversed(learners)}
    values: dict[str, Array] = {}
    problems: list[tuple[Scope, str]] = []
    # Follow the file's order, because Caffe keeps the last copy of a shared blob that it loads.
    for name, blobs in stored.items():
        if step := by_name.get(name):
            if problem := _misfit(step, blobs, path):
                problems.append((step, problem))
            values.update(zip((parameter.key for parameter in step.parameters), blobs, strict=False))

    misfits = {step.label for step, _ in problems}
    for step in learners:
        if step.label not in misfits and any(parameter.key not in values for parameter in step.parameters):
            # Spelling hints are slow, so only the problems that will be shown get one.
            spare = stored.keys() - by_name.keys() if len(problems) < _PROBLEMS_SHOWN else set()
            problems.append((step, _absence(step, step.layer.name in stored, spare, path)))
    if problems:
        shown, hidden = problems[:_PROBLEMS_SHOWN], problems[_PROBLEMS_SHOWN:]
        lines = [f"{place(conversion.net.source, step.layer)} {text}" for step, text in shown]
        if hidden:
            lines.append(f"{len(hidden)} more layers do not fit. Are these another net's weights?")
        raise BenchError("\n".join(lines))
    return values


def _significant(shape: Shape) -> Shape:
    """Strips the leading sizes of 1, which old files add to pad a shape to four or five axes."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _needs(step: Scope) -> str:
    return " and ".join(spell_shape(parameter.shape) for parameter in step.parameters)


def _misfit(step: Scope, blobs: Sequence[Array], path: Path) -> str | None:
    if len(blobs) != len(step.parameters):
        held = " and ".join(spell_shape(blob.shape) for blob in blobs)
        return f"has {held} in {path.name}, but needs {_needs(step)}. Check bias_term and the layer's type."
    for blob, parameter in zip(blobs, step.parameters, strict=True):
        if _significant(blob.shape) != _significant(parameter.shape):
            cause = f"{step.describe()}, which needs" if step.bottoms else "it needs"
            return (
                f"has {blob.size:,} weights ({spell_shape(blob.shape)}) in {path.name}, but {cause} "
                f"{math.prod(parameter.shape):,} ({spell_shape(parameter.shape)}). "
                "Check the input size, the layer's options and the pooling layers before it."
            )
    return None


def _absence(step: Scope, name_is_taken: bool, spare: set[str], path: Path) -> str:
    if name_is_taken:
        return f"has the name of an earlier layer, so {path.name} cannot fill it. Rename one of them."
    return (
        f"needs weights of {_needs(step)}, but {path.name} has none under that name."
        f"{did_you_mean(step.layer.name, spare)} Check the layer's name and the file."
    )
