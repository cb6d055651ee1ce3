"""Adds the pooling of a sentence-transformer to its encoder, so that the engine gives the embedding."""

from pathlib import Path

import torch
from torch import Tensor, nn

from bench.core.errors import BenchError
from bench.core.files import MIB, leaves_its_folder, read_json
from bench.frontends.configs import read_config
from bench.frontends.torch.weights import read_weights

STAGES = "modules.json"
_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "lasttoken": "lasttoken"}


class Pooling(nn.Module):
    def __init__(self, modes: list[str]) -> None:
        super().__init__()
        self.modes = modes

    def extra_repr(self) -> str:
        return ", ".join(self.modes)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return torch.cat(
            [self._pooled(mode, states, mask.unsqueeze(-1).to(states.dtype)) for mode in self.modes], 1
        )

    def _pooled(self, mode: str, states: Tensor, mask: Tensor) -> Tensor:
        if mode == "cls":
            return states[:, 0]
        if mode == "max":
            return (states + (mask - 1) * 1e4).amax(1)
        if mode == "lasttoken":
            mask = mask * (1 - nn.functional.pad(mask[:, 1:], (0, 0, 0, 1)))
        return (states * mask).sum(1) / mask.sum(1).clamp(min=1)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class SentenceEncoder(nn.Module):
    def __init__(self, transformer: nn.Module, folder: Path, is_trained: bool) -> None:
        super().__init__()
        self.transformer, self.head = transformer, nn.Sequential()
        for stage in read_json(folder / STAGES, "list of stages", MIB, "Download or save it again."):
            kind, home = stage["type"].rpartition(".")[2], folder / stage["path"]
            if kind not in ("Transformer", "Pooling", "Normalize", "Dense") or leaves_its_folder(
                stage["path"]
            ):
                raise BenchError(f"{folder / STAGES}: its stage {kind} is not known. Give model.py:FUNCTION.")
            if kind == "Pooling":
                self.pooling = Pooling(_modes_in(home / "config.json"))
            elif kind != "Transformer":
                self.head.append(Normalize() if kind == "Normalize" else _dense(home, is_trained))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        states = self.transformer(**inputs).last_hidden_state
        return {"embedding": self.head(self.pooling(states, inputs["attention_mask"]))}


def _modes_in(path: Path) -> list[str]:
    config = read_config(path)
    old = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if "mode_" in key and is_on]
    named = config.get("pooling_mode") or old
    named = [named] if isinstance(named, str) else named
    modes = [mode for mode, former in _MODES.items() if mode in named or former in named]
    if not 0 < len(modes) == len(named):
        raise BenchError(f"{path}: the pooling {', '.join(named)} is not known. Give model.py:FUNCTION.")
    return modes


def _dense(home: Path, is_trained: bool) -> nn.Module:
    config = read_config(home / "config.json")
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
    if is_trained:
        stored = read_weights(home / "model.safetensors")
        linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in stored.items()})
    return nn.Sequential(linear, getattr(nn, config["activation_function"].rpartition(".")[2])())
