"""Reads PyTorch's tensors out of a .safetensors file, as the blobs of Caffe layers."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from bench.core.errors import BenchError
from bench.core.files import require_file
from bench.core.graph import MAX_PROTOBUF_BYTES, Array
from bench.frontends.impostors import refuse_impostor


def read_state_dict(path: Path) -> dict[str, list[Array]]:
    """Returns each PyTorch module's tensors as the blobs of the Caffe layer with the same name.

    A batch norm's weight and bias go to the Scale layer named NAME/scale.
    """
    refuse_impostor(path, "weights")
    require_file(path, "weights file", MAX_PROTOBUF_BYTES)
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
