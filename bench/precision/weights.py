"""Rounds a matrix of weights to integers, with a scale and a zero point for each group in a row.

Given the products of a layer's inputs, it rounds so that the layer's outputs change least. That is the method
of GPTQ (Frantar and others, 2022): the error of each column is taken up by the columns that are still exact.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bench.core.graph import Array

_SHARES = (1.07, 1.03, 1.0, 0.96, 0.92, 0.88, 0.83, 0.76)  # of a group's range, for the integers to cover
_DAMPING = 0.07  # keeps the fit from trusting directions that a short text has hardly shown
_BLOCK = 64  # the columns whose errors are passed on together
_PIECE_VALUES = 2**21  # rows are independent, so a large matrix is rounded in pieces to save memory


@dataclass(frozen=True)
class QuantizedMatrix:
    """Each weight is (integer - zero point) × scale."""

    integers: Array  # outputs × inputs, in uint8, from 0 to 2**bits - 1
    scales: Array  # outputs × groups, in float32. A scale may be negative.
    zero_points: Array  # outputs × groups, in uint8
    bits: int

    @property
    def group_size(self) -> int:
        return int(self.integers.shape[1] // self.scales.shape[1])

    @property
    def is_symmetric(self) -> bool:
        """Whether every zero point is 2**(bits - 1), which a runtime need not store."""
        return bool((self.zero_points == 2 ** (self.bits - 1)).all())

    @property
    def packed_bytes(self) -> int:
        count = self.integers.size + (0 if self.is_symmetric else self.zero_points.size)
        return count * self.bits // 8 + self.scales.nbytes

    def without(self, rows: int) -> "QuantizedMatrix":
        """Returns all but the first rows."""
        return QuantizedMatrix(self.integers[rows:], self.scales[rows:], self.zero_points[rows:], self.bits)

    def dequantized(self) -> Array:
        groups = self.integers.reshape(*self.scales.shape, -1).astype(np.float32)
        groups -= self.zero_points[..., None]
        groups *= self.scales[..., None]
        return groups.reshape(self.integers.shape)


@dataclass(frozen=True)
class Grid:
    """The form of a quantised matrix."""

    bits: int
    group_size: int
    is_symmetric: bool


@dataclass(frozen=True)
class Fit:
    """What rounding needs to know of a layer's inputs."""

    importance: Tensor  # the mean square of each input
    order: Tensor  # the most important columns go first, while the most others are left to make up for them
    spread: Tensor  # in that order, how much of a column's error each later column takes

    @classmethod
    def of(cls, products: Tensor) -> "Fit":
        """`products` is the sum of x xᵀ over the layer's inputs x."""
        importance = products.diagonal() + _DAMPING * (products.diagonal().mean().item() or 1)
        order = importance.argsort(descending=True, stable=True)
        backwards = order.flip(0)
        damped = products[backwards][:, backwards]
        damped.diagonal().copy_(importance[backwards])
        # This gives the upper Cholesky factor of the inverse, without finding the inverse.
        upper = torch.linalg.cholesky(damped).flip(0, 1)
        spread = torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True)
        return cls(importance, order, spread / spread.diagonal()[:, None])


def quantized_matrix(matrix: Tensor, grid: Grid, fit: Fit | None = None) -> QuantizedMatrix:
    """Rounds outputs × inputs. Without `fit`, each weight goes to the nearest integer."""
    count = max(1, _PIECE_VALUES // matrix.shape[1])
    pieces = [_rounded(rows, grid, fit) for rows in torch.split(matrix, count)]
    integers, scales, zero_points = (torch.cat(part).numpy() for part in zip(*pieces, strict=True))
    return QuantizedMatrix(integers, scales, zero_points, grid.bits)


def _rounded(rows: Tensor, grid: Grid, fit: Fit | None) -> tuple[Tensor, Tensor, Tensor]:
    groups = rows.reshape(len(rows), -1, grid.group_size)
    if fit is None:
        scales, zeros = _scales(groups.amin(2), groups.amax(2), grid)
        integers = _nearest(groups, scales, zeros, grid).flatten(1)
    else:
        scales, zeros = _best_scales(groups, fit.importance.reshape(groups.shape[1:]), grid)
        integers = _compensated(rows, scales, zeros, grid, fit)
    return integers.to(torch.uint8), scales, zeros.to(torch.uint8)


def _scales(low: Tensor, high: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Returns the scales and zero points that cover these ranges."""
    low, high, middle = low.clamp(max=0), high.clamp(min=0), 2 ** (grid.bits - 1)
    if grid.is_symmetric:  # there is one more integer below the middle, so the larger end goes there
        scales = torch.where(high > -low, high, low) / -middle
    else:
        scales = (high - low) / (2 * middle - 1)
    scales = torch.where(scales.abs() < torch.finfo(scales.dtype).tiny, 1, scales)
    return scales, torch.full_like(scales, middle) if grid.is_symmetric else (-low / scales).round()


def _nearest(groups: Tensor, scales: Tensor, zeros: Tensor, grid: Grid) -> Tensor:
    return (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 2**grid.bits - 1)


def _best_scales(groups: Tensor, importance: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Rounds for several ranges, and keeps the one that comes closest once its scale has been fitted."""
    low, high, trials = groups.amin(2), groups.amax(2), []
    for share in _SHARES:
        scales, zeros = _scales(low * share, high * share, grid)
        signed = _nearest(groups, scales, zeros, grid).sub_(zeros[..., None])
        weighted = signed * importance
        overlap, energy = (weighted * groups).sum(2), (weighted * signed).sum(2)
        scales = torch.where(overlap == 0, scales, overlap / energy)  # by least squares
        trials.append((scales, zeros, overlap * scales))
    scales, zeros, explained = (torch.stack(part, 2) for part in zip(*trials, strict=True))
    best = explained.argmax(2, keepdim=True)
    return scales.gather(2, best)[..., 0], zeros.gather(2, best)[..., 0]


def _compensated(rows: Tensor, scales: Tensor, zeros: Tensor, grid: Grid, fit: Fit) -> Tensor:
    columns, group_of = rows.T[fit.order], (fit.order // grid.group_size).tolist()
    steps, lowest, highest = (
        part.T.contiguous().unbind() for part in (scales, -zeros, 2**grid.bits - 1 - zeros)
    )
    signed = torch.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        end = min(start + _BLOCK, len(columns))
        for index in range(start, end):
            group, column = group_of[index], columns[index]
            integers = torch.div(column, steps[group], out=signed[index]).round_()
            integers.clamp_(lowest[group], highest[group])
            column.addcmul_(integers, steps[group], value=-1)  # which leaves its error
            columns[index + 1 : end].addr_(fit.spread[index, index + 1 : end], column, alpha=-1)
        columns[end:].addmm_(fit.spread[start:end, end:].T, columns[start:end], alpha=-1)
    return signed[fit.order.argsort()].T + zeros.repeat_interleave(grid.group_size, 1)
