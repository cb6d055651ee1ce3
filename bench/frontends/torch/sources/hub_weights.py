"""Finds and loads the trained weights of a model of transformers."""

from pathlib import Path
from typing import Any

import torch

from bench.core.errors import BenchError, counted
from bench.frontends import hub
from bench.frontends.base import Source
from bench.frontends.torch.weights import read_weights

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
# Plain attention exports as the matrix products and softmax that TensorRT fuses.
OPTIONS: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}


def download(repository: str, with_weights: bool) -> Path:
    return hub.folder_of(repository, *hub.SETTINGS, *(hub.WEIGHTS if with_weights else ()))


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*hub.WEIGHTS[:2], *_PICKLES))


def weights_file(folder: Path) -> Path:
    return folder / hub.WEIGHTS[0]


def require_weights(folder: Path, source: Source) -> None:
    if not any(any(folder.glob(pattern)) for pattern in hub.WEIGHTS[:2]):
        raise BenchError(
            f"{source.definition}: it has no model.safetensors, and weights in a pickle are never loaded. "
            "If you trust them, load the model yourself, save it with save_pretrained, and give that folder."
        )


def trained(kind: Any, config: Any, folder: Path, source: Source) -> Any:
    where = {"state_dict": read_weights(source.weights)} if source.weights else {"use_safetensors": True}
    model, report = kind.from_pretrained(
        None if source.weights else folder, config=config, output_loading_info=True, **where, **OPTIONS
    )
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None  # a checkpoint that was trained without it
    elif missing:
        raise BenchError(
            f"{source.weights or source.definition}: it lacks {counted(len(missing), 'tensor')} "
            f'of {kind.__name__}, first "{missing[0]}". Give the weights of this very network.'
        )
    return model
