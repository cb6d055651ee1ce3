"""Finds the linear layers of a model of transformers, which exporters and quantisers know by their paths."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the layers by their paths. A subclass may compute something else, so it is left out."""
    return {path: layer for path, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)}


def matrix_of(layer: Any) -> Tensor:
    """Returns a linear layer's weights as outputs × inputs, with no copy."""
    weight: Tensor = layer.weight.detach()
    return weight if isinstance(layer, nn.Linear) else weight.T
