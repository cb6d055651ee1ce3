"""Gives a module random weights with which every layer matters to its outputs.

A library's own initialisation suits training, not checking: it starts residual branches at zero, and without
trained statistics a deep network's activations vanish.
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from bench.frontends.torch.network import Network, evaluating
from bench.inputs.seeding import uniform

RULES = 1  # part of a seeded network's hash; increase it when the values change
_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd)
_LOUDEST = 1.4  # of the seeded inputs
_STEPS_PER_DOUBLING = 4  # scales are rounded, so that machines that sum in different orders agree on them


def with_seeded_weights(network: Network) -> Network:
    with evaluating(network.module):
        for path, module in network.module.named_modules():
            own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            for name, tensor in own:
                if spread := _centre_and_bound(module, name, tensor):
                    centre, bound = spread
                    values = uniform(f"weights/{path}.{name}", tuple(tensor.shape), bound)
                    tensor.copy_(torch.from_numpy(values.reshape(-1)).reshape(tensor.shape)).add_(centre)
        _rescale(network)
    return replace(network, is_seeded=True)


def _centre_and_bound(module: nn.Module, name: str, tensor: Tensor) -> tuple[float, float] | None:
    if not tensor.is_floating_point():
        return None
    if name in ("running_mean", "running_var"):
        return (0, 0.1) if name == "running_mean" else (1, 0.2)
    if not isinstance(tensor, nn.Parameter):
        return None
    if isinstance(module, nn.Embedding) or "table" in name:
        return 0, 1
    if "bias" in name or "beta" in name:
        return 0, 0.1
    if sum(size > 1 for size in tensor.shape) <= 1 and not isinstance(module, _WEIGHTED):
        return (1, 0.2) if name == "weight" else (0.3, 0.1)  # a norm's gain, or a residual branch's
    return 0, math.sqrt(3 / (tensor.numel() // len(tensor)))


def _rescale(network: Network) -> None:
    """Scales each convolution and linear layer, in one pass, so that its output has a size of about 1."""
    tables = (module for module in network.module.modules() if isinstance(module, nn.Embedding))
    done = {id(table.weight) for table in tables}  # a language model's last layer shares its table

    def rescale(module: nn.Linear, inputs: object, output: Tensor) -> Tensor:
        size = float(output.square().mean().sqrt())
        if id(module.weight) in done or not 0 < size < math.inf:
            return output
        done.add(id(module.weight))
        factor = 2 ** (round(-math.log2(size) * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)
        for parameter in module.parameters(recurse=False):
            parameter.mul_(factor)
        return output.mul_(factor)

    with ExitStack() as hooks:
        for module in network.module.modules():
            if isinstance(module, _WEIGHTED):
                hooks.enter_context(module.register_forward_hook(rescale))
        network.run(network.shapes(1, {}), _LOUDEST)
