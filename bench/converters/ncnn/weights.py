"""Reads and writes ncnn's .bin files, which hold each layer's arrays one after another, without sizes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.agent.backends.ncnn_files import Layer, text_of
from bench.core.graph import Array
from bench.workloads.ncnn_files import FP16_TAG

PARAM, BIN = "net.param", "net.bin"
_TAGS = {0: "<f4", FP16_TAG: "<f2", 0x000D4B38: "i1"}
_ALIGNMENT = 4
Signature = tuple[
    int, float, float, float
]  # the number of values, the largest magnitude, the sum and the least


@dataclass(frozen=True)
class Stored:
    values: Array
    is_tagged: bool = False  # whether four bytes before it give its type; otherwise it is fp32

    def chunks(self) -> Iterator[bytes]:
        if self.is_tagged:
            tag = next(tag for tag, dtype in _TAGS.items() if self.values.dtype == dtype)
            yield tag.to_bytes(_ALIGNMENT, "little")
        yield self.values.tobytes()
        yield bytes(-self.values.nbytes % _ALIGNMENT)


def read_weights(layers: Sequence[Layer], path: Path) -> dict[str, list[Stored]]:
    """Returns the arrays of each layer. Only ncnn knows which those are, so its layers ask for them."""
    import ncnn

    content, arrays, place = np.memmap(path, np.uint8, "r"), list[Stored](), 0

    class Reader(ncnn.ModelBin):  # type: ignore[misc]
        def load(self, count: int, kind: int) -> Any:
            nonlocal place
            is_tagged, dtype = kind == 0, "<f4"
            if is_tagged:
                dtype = _TAGS[int.from_bytes(content[place : place + _ALIGNMENT].tobytes(), "little")]
                place += _ALIGNMENT
            values = np.frombuffer(content, dtype, count, place)
            place += values.nbytes + -values.nbytes % _ALIGNMENT
            arrays.append(Stored(values, is_tagged))
            return ncnn.Mat(count)

    net, reader, found = ncnn.Net(), Reader(), {}
    if net.load_param_mem(text_of(layers)):
        raise ValueError("ncnn refuses the settings of a layer that pnnx wrote")
    for layer, loaded in zip(layers, net.layers(), strict=True):
        first = len(arrays)
        loaded.load_model(reader)
        found[layer.name] = arrays[first:]
    return found


def write_net(folder: Path, layers: Sequence[Layer], weights: Mapping[str, Sequence[Stored]]) -> None:
    (folder / PARAM).write_text(text_of(layers))
    with (folder / BIN).open("wb") as file:
        for layer in layers:
            for stored in weights[layer.name]:
                file.writelines(stored.chunks())


def signature_of(values: Array) -> Signature:
    """Returns what tells one layer's weights from another's, in whatever order they are laid out."""
    size = float(np.abs(values).max()) or 1.0
    return values.size, size, float(values.sum(dtype=np.float64)), float(values.min())


def signatures_in(layers: Sequence[Layer], path: Path) -> list[tuple[str, Signature]]:
    """Returns a layer's name and a signature for each of its kernels and matrices."""
    weights = read_weights(layers, path).items()
    return [(name, signature_of(own.values)) for name, arrays in weights for own in arrays if own.is_tagged]


def pad_if_empty(path: Path) -> None:
    """A network without weights has an empty file, which can be neither mapped nor uploaded."""
    os.truncate(path, path.stat().st_size or _ALIGNMENT)
