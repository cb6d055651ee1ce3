"""Gives a model's linear layers 8-bit or 4-bit weights, for PyTorch's own kernels on a CPU.

Those kernels are quick only in bf16, so each product's input and output are rounded to that.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.frontends.torch.linear_layers import linear_layers, matrix_of
from bench.precision.weights import QuantizedMatrix

_BLOCK = 16  # the kernels take inputs and outputs in whole blocks of this size
_SMALLEST_GROUP = 32


class _Quantized(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        # Some models read the type of `weight`. An export leaves out its values, which nothing uses.
        self.weight, self.bias, self.outputs = layer.weight, layer.bias, len(matrix_of(layer))

    def product(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, values: Tensor) -> Tensor:
        found = self.product(values.flatten(0, -2).bfloat16().contiguous())[:, : self.outputs].float()
        found = found.reshape(*values.shape[:-1], self.outputs)
        return found if self.bias is None else torch.add(found, self.bias)


class _EightBits(_Quantized):
    """The kernel has one scale for each row."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        matrix = matrix_of(layer)
        self.scales = nn.Buffer((matrix.abs().amax(1) / 127).clamp_min(1e-30).bfloat16())
        steps = (matrix / self.scales[:, None]).round_().clamp_(-127, 127)
        self.integers = nn.Buffer(steps.to(torch.int8).contiguous())

    def product(self, rows: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(rows, self.integers, self.scales)


class _FourBits(_Quantized):
    def __init__(self, layer: Any, matrix: QuantizedMatrix) -> None:
        super().__init__(layer)
        padding = (0, -self.outputs % _BLOCK), (0, 0)
        integers, scales, zeros = (
            torch.from_numpy(np.pad(own, padding))
            for own in (matrix.integers, matrix.scales, matrix.zero_points)
        )
        self.group_size, self.integers = (
            matrix.group_size,
            nn.Buffer(integers[:, ::2] | integers[:, 1::2] << 4),
        )
        # The kernel computes (integer - 8) × scale + offset.
        self.scales = nn.Buffer(
            torch.stack([scales.T, ((8.0 - zeros) * scales).T], 2).bfloat16().contiguous()
        )

    def product(self, rows: Tensor) -> Tensor:
        # Each kind of CPU has its own layout. The program is right as it stands, and the agent packs it once.
        integers = torch.stack([self.integers & 15, self.integers >> 4], 2).flatten(1).int()
        packed = torch._convert_weight_to_int4pack_for_cpu(integers, 1)
        return torch._weight_int4pack_mm_for_cpu(rows, packed, self.group_size, self.scales)


def quantize_layers(
    model: nn.Module, in_4_bits: Mapping[str, QuantizedMatrix]
) -> tuple[list[str], list[str]]:
    """Returns the paths of the layers that it replaced, and of the others. Those not in 4 bits get 8."""
    replaced, kept = [], []
    for path, layer in linear_layers(model).items():
        matrix = in_4_bits.get(path)
        if matrix and matrix.bits == 4 and matrix.group_size >= _SMALLEST_GROUP:
            model.set_submodule(path, _FourBits(layer, matrix))
        elif matrix_of(layer).shape[1] % _BLOCK == 0:
            model.set_submodule(path, _EightBits(layer))
        else:
            kept.append(path)
            continue
        replaced.append(path)
    return replaced, kept


def saved_bytes(layer: nn.Module) -> int:
    """Returns how many fewer bytes a call of this layer reads than it would in fp32."""
    if not isinstance(layer, _Quantized):
        return 0
    return int(layer.weight.nbytes - sum(buffer.nbytes for buffer in layer.buffers()))
