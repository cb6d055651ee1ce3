"""Reads what a GGUF file, which is llama.cpp's format, says about its weights."""

import logging
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.extras import require_extra

SUFFIX = ".gguf"
_MAGIC = b"GGUF"
_FLOATS = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
_EMBEDDINGS, _OUTPUT = "token_embd.weight", "output.weight"
_NOT_READ_BY_A_STEP = ("position_embd.", "per_layer_token_embd.")


@dataclass(frozen=True)
class Contents:
    precision: str  # that of its narrowest matrices. Any of fewer than 8 bits count as int4
    scheme: str  # such as q4_k_m
    vocabulary: int
    quantized_matrices: int
    mean_bits: float  # of a weight in the matrices of its layers
    group_size: int  # how many weights share a block in most of those
    step_bytes: int  # the weights that are read for each token


def read_gguf(path: Path) -> Contents:
    reader = _reader(path)
    if _value(reader, "split.count", 1) > 1:
        raise BenchError(
            f"{path}: this is one part of a model. Join the parts with `llama-gguf-split --merge`."
        )
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) > 1 and tensor.n_elements]
    layers = [tensor for tensor in matrices if "blk." in tensor.name]
    if not layers or _EMBEDDINGS not in (tensor.name for tensor in matrices):
        raise BenchError(
            f"{path}: it holds no whole language model, but perhaps an adapter or a projector. Give the "
            "model's own file."
        )
    narrowest = min(matrices, key=lambda tensor: tensor.n_bytes / tensor.n_elements)
    type_name, is_narrow = narrowest.tensor_type.name, narrowest.n_bytes < narrowest.n_elements
    weights = Counter[Any]()
    for tensor in layers:
        weights[tensor.tensor_type] += tensor.n_elements
    return Contents(
        precision=_FLOATS.get(type_name) or ("int4" if is_narrow else "int8"),
        scheme=_scheme_of(reader) or type_name.lower(),
        vocabulary=int(tensors.get(_OUTPUT, tensors[_EMBEDDINGS]).shape[-1]),
        quantized_matrices=sum(tensor.tensor_type.name not in _FLOATS for tensor in matrices),
        mean_bits=8 * sum(tensor.n_bytes for tensor in layers) / weights.total(),
        group_size=_block_size(weights.most_common(1)[0][0]),
        step_bytes=_step_bytes(reader, tensors),
    )


def _reader(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise BenchError(
                f"{path}: this is not a GGUF file. It may be a web page or a pointer of Git LFS, so download "
                "it again."
            )
    require_extra("llamacpp", str(path), "gguf")
    import gguf

    logging.getLogger("gguf").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):  # a size that overflows
            return gguf.GGUFReader(path)
    except (ArithmeticError, LookupError, MemoryError, RuntimeWarning, TypeError, ValueError):
        raise BenchError(
            f"{path}: this GGUF file is cut short or damaged. Copy it again. If it is whole, its format is "
            "newer than the reader's, so run: pip install --upgrade gguf"
        ) from None


def _value(reader: Any, key: str, default: int) -> int:
    value = reader.fields[key].contents() if key in reader.fields else default
    return value if isinstance(value, int) else default


def _scheme_of(reader: Any) -> str | None:
    from gguf import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2].lower() for kind in LlamaFileType}
    return names.get(_value(reader, "general.file_type", -1))


def _block_size(tensor_type: Any) -> int:
    from gguf import GGML_QUANT_SIZES

    return GGML_QUANT_SIZES[tensor_type][0]


def _step_bytes(reader: Any, tensors: dict[str, Any]) -> int:
    """A step reads one row of the embeddings, unless they also give the logits, and only some experts."""
    unread = (*_NOT_READ_BY_A_STEP, _EMBEDDINGS) if _OUTPUT in tensors else _NOT_READ_BY_A_STEP
    counts = {key.rpartition(".")[2]: _value(reader, key, 0) for key in reader.fields if ".expert_" in key}
    share = counts.get("expert_used_count", 1) / (counts.get("expert_count") or 1)
    read = (tensor for name, tensor in tensors.items() if not name.startswith(unread))
    return round(sum(tensor.n_bytes * (share if "_exps." in tensor.name else 1) for tensor in read))
