"""Downloads a model's files from the Hugging Face hub. It asks for no code and no pickle."""

import os
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.extras import require_extra

PREFIX = "hf:"
SETTINGS = ("*.json", "*.txt", "*.model")
WEIGHTS = ("model.safetensors", "model-*.safetensors", "*_Dense/model.safetensors")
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
