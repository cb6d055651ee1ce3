"""Downloads a model's files from the Hugging Face hub. It asks for no code."""

import os
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.files import MIB, leaves_its_folder, read_json

PREFIX = "hf:"
SETTINGS = ("*.json", "*.txt", "*.model")
# The files that a saved model's weights start from, in the order in which transformers looks for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*")


def folder_of(repository: str, *patterns: str) -> Path:
    """Returns a folder that has the files of NAME or NAME@REVISION, or a local folder of that name."""
    if os.path.isdir(repository):
        return Path(repository)
    require_extra("tasks", f"{PREFIX}{repository}", "huggingface_hub")
    from huggingface_hub import snapshot_download

    name, _, revision = repository.partition("@")
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=list(patterns),
                ignore_patterns=list(_OTHER_RUNTIMES),
            )
        )
    except Exception as error:  # its errors come from several HTTP libraries
        cause = " ".join(str(error).split())[:200]
        raise BenchError(
            f"{PREFIX}{repository}: it cannot be downloaded ({cause}). Check the name and your connection, "
            "log in with `hf auth login` if it is private, or give a saved folder."
        ) from None


def folder_with_weights(repository: str, *patterns: str) -> Path:
    """Returns `folder_of` with the weights too. A .bin file is fetched only where safetensors are lacking."""
    folder = folder_of(
        repository, *patterns, "model.safetensors*", "model-*.safetensors", "*_Dense/model.safetensors"
    )
    if not _has_safetensors(folder):
        folder = folder_of(repository, *patterns, "pytorch_model.bin*", "pytorch_model-*.bin")
    if stages := [stage.name for stage in folder.glob("*_Dense") if not _has_safetensors(stage)]:
        folder = folder_of(repository, *(f"{stage}/pytorch_model.bin" for stage in stages))
    return folder


def _has_safetensors(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHTS[:2])


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)


def shards_of(path: Path) -> list[str]:
    """Returns the names of the files that a sharded model's index lists. Any other file has none."""
    if not path.name.lower().endswith(".index.json"):
        return []
    remedy = "Save or download the model again."
    index = read_json(path, "index of shards", 64 * MIB, remedy)
    places = index.get("weight_map") if isinstance(index, dict) else None
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and not leaves_its_folder(name) for name in names):
        raise BenchError(f'{path}: its "weight_map" does not name files in its folder. {remedy}')
    return sorted(set(names))


def file_and_key(weights: Path) -> tuple[Path, str]:
    """Splits FILE:KEY, which names one of several sets of weights in a checkpoint. The key may be empty."""
    name, _, key = weights.name.rpartition(":")
    is_split = name and not os.path.exists(weights) and os.path.isfile(weights.with_name(name))
    return (weights.with_name(name), key) if is_split else (weights, "")
