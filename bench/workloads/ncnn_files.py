"""Finds the weights of an ncnn .param file, and the precision that the two hold."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bench.agent.backends.ncnn_files import MAX_BYTES, is_quantized, read_param
from bench.agent.errors import Failure
from bench.core.errors import BenchError
from bench.core.files import MIB, require_file

_MAX_WEIGHT_BYTES = 16 * 1024 * MIB
FP16_TAG = 0x01306B47  # comes before each array in fp16. As a weight in fp32 it would be 3e-38


def read_ncnn(path: Path) -> dict[str, Any]:
    """Damage is left for the device to report, so that it fails only the file's own cells."""
    require_file(path, ".param file", MAX_BYTES)
    beside = [path.with_suffix(suffix) for suffix in (".bin", ".BIN", ".Bin")]
    if not (weights := next((file for file in beside if file.exists()), None)):
        raise BenchError(f"{path}: its weights must be beside it, as {beside[0].name}. Copy that file too.")
    require_file(weights, "file of weights", _MAX_WEIGHT_BYTES)
    if not (words := weights.stat().st_size // 4):
        return {}
    with suppress(Failure):
        if any(map(is_quantized, read_param(path.read_bytes()))):
            return {"weights": weights, "precision": "int8"}
    if FP16_TAG in np.memmap(weights, "<u4", "r", shape=words):
        return {"weights": weights, "precision": "fp16", "has_half_weights": True}
    return {"weights": weights}
