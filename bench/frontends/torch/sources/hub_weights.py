"""Finds and loads the trained weights of a model of transformers."""

import copy
import re
from pathlib import Path
from typing import Any

import torch

from bench.core.errors import BenchError
from bench.frontends import hub
from bench.frontends.base import Source
from bench.frontends.torch.matching import find_weights
from bench.frontends.torch.weights import note_loaded, require_match

_ANY_WEIGHTS = ("model.safetensors*", "model-*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt")
# Plain attention exports as the matrix products and softmax that TensorRT fuses.
OPTIONS: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _ANY_WEIGHTS)


def weights_file(folder: Path) -> Path:
    """Returns the file that the folder's weights start from, which for a sharded model is the index."""
    return hub.weights_in(folder) or folder / hub.WEIGHTS[0]


def require_weights(folder: Path, source: Source) -> None:
    if not hub.weights_in(folder):
        raise BenchError(
            f"{source.definition}: it has no model.safetensors or pytorch_model.bin, whole or sharded. "
            "Give the checkpoint with --weights FILE."
        )


def trained(kind: Any, config: Any, folder: Path, source: Source) -> Any:
    """The library loads the tensors, since it knows their older names and which heads may be left over."""
    with torch.device("meta"):
        wanted = kind._from_config(copy.deepcopy(config), **OPTIONS).state_dict()
    found = find_weights(source.weights or weights_file(folder), wanted)
    state = {name: value for name, value in found.match.state.items() if isinstance(value, torch.Tensor)}
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are reported, and can be listed
        **OPTIONS,
    )
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None  # a checkpoint that was trained without it
    # The library would drop the further layers of a deeper model. A published one is as its authors want it.
    layers = set(map(_without_numbers, wanted)) if source.weights else set()
    deeper = sorted(name for name in report["unexpected_keys"] if _without_numbers(name) in layers)
    reshaped = {name: (stored, own) for name, stored, own in sorted(report["mismatched_keys"])}
    require_match(found, missing, deeper, reshaped)
    note_loaded(model, found, missing)
    return model


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)
