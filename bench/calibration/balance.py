"""Measures the channels of tensors, and chooses the factors by which smoothing divides them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bench.core.graph import Array, Graph
from bench.precision.channels import ChannelGroup, by_input_channel

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)  # how much of the channels' differences moves into the weights
# Limits how far a quiet channel is raised, since it may be louder on other data than on the calibration's.
_MAX_GAIN = 16
_SURPRISE = 3
_WORTHWHILE = 0.8  # smoothing must leave at most this share of the rounding noise


class ChannelMeans:
    """The mean of each channel on axis 1 of one tensor."""

    def __init__(self) -> None:
        self._sums, self._count = np.zeros(1), 0

    def add(self, values: Array) -> None:
        self._sums = self._sums + values.reshape(*values.shape[:2], -1).sum(axis=2).sum(axis=0)
        self._count += values.size // max(1, values.shape[1])

    @property
    def values(self) -> list[float]:
        """The means, or nothing if the tensor holds a marker such as Caffe's -FLT_MAX."""
        means = self._sums / max(1, self._count)
        return [float(f"{mean:.3g}") for mean in means] if (abs(means) < 1e20).all() else []


class ChannelSizes:
    """The largest magnitude and the mean square of each channel of one tensor, over any number of items."""

    def __init__(self, axis: int) -> None:
        self._axis, self._items, self._count = axis, 0, 0
        self._halves = [np.zeros(1), np.zeros(1)]  # the peaks of the even items, and of the odd ones
        self._allowed = self._squares = np.zeros(1)

    def add(self, values: Array) -> None:
        for item in np.split(values, len(values)):
            rows, half = self._by_channel(item), self._items % 2
            self._halves[half] = np.maximum(self._halves[half], np.abs(rows).max(axis=1, initial=0))
            self._squares = self._squares + np.einsum("ij,ij->i", rows, rows)
            self._items, self._count = self._items + 1, self._count + rows.shape[1]

    def allow_for(self, values: Array) -> None:
        """Keeps room for these values in each channel, as far as the tensor's range reaches."""
        peaks = np.abs(self._by_channel(values)).max(axis=1, initial=0)
        self._allowed = np.fmin(peaks, np.maximum(*self._halves).max())

    def _by_channel(self, values: Array) -> Array:
        return np.moveaxis(values, self._axis, 0).reshape(values.shape[self._axis], -1)

    @cached_property
    def peaks(self) -> Array:
        """What each channel may reach on other items.

        A channel that answers to one class is quiet until that class comes. If one half of the items drove
        any channel far past what the other half did, every channel is expected to go that far.
        """
        seen, lower = np.maximum(*self._halves), np.minimum(*self._halves)
        surprise = seen[seen > _SURPRISE * lower].max(initial=0)
        return np.asarray(np.maximum(seen, self._allowed).clip(surprise))

    @property
    def powers(self) -> Array:
        return self._squares / max(1, self._count)


@dataclass(frozen=True)
class _Reader:
    span: slice
    sizes: ChannelSizes
    peaks: Array  # of the weights, by group, output and input channel
    energies: Array  # the sum of the squared weights, likewise
    taps: int

    def noise(self, divisors: Array) -> float:
        """Returns the expected squared error of the output, from rounding the input and the weights."""
        own = divisors[self.span].reshape(len(self.peaks), 1, -1)
        from_inputs = (self.sizes.peaks / own.ravel()).max() ** 2 * (self.energies * own**2).sum()
        powers = (self.sizes.powers.reshape(own.shape) / own**2).sum(axis=2)
        return float(from_inputs + self.taps * ((self.peaks * own).max(axis=2) ** 2 * powers).sum())

    @property
    def signal(self) -> float:
        return float((self.energies * self.sizes.powers.reshape(len(self.peaks), 1, -1)).sum())


def factors_for(graph: Graph, group: ChannelGroup, sizes: Mapping[str, ChannelSizes]) -> list[float] | None:
    """Returns the divisors that leave the least rounding noise, or None if they would gain little."""
    readers = []
    for node in (graph.skeleton.graph.node[index] for index in group.readers):
        kernel, name = by_input_channel(node, graph.weights[node.input[1]]), node.input[0]
        peaks, energies = np.abs(kernel).max(axis=3), np.square(kernel).sum(axis=3)
        readers.append(_Reader(group.spans[name], sizes[name], peaks, energies, kernel.shape[3]))
    if not all(0 < reader.signal < np.inf for reader in readers):
        return None
    loudness, weight = np.zeros((2, group.width))
    for reader in readers:
        columns = (reader.peaks / reader.peaks.max(axis=2, keepdims=True).clip(1e-30)).max(axis=1).ravel()
        loudness[reader.span] = np.maximum(loudness[reader.span], _relative(reader.sizes.peaks))
        weight[reader.span] = np.maximum(weight[reader.span], columns)

    def divisors(strength: float) -> Array:
        found: Array = loudness.clip(1e-6) ** strength / weight.clip(1e-6) ** (1 - strength)
        found = found / found[loudness.argmax()]
        return np.where(loudness > 0, found.clip(1 / _MAX_GAIN, _MAX_GAIN), 1)

    def noise(divisors: Array) -> float:
        return sum(reader.noise(divisors) / reader.signal for reader in readers)

    best = min(map(divisors, _STRENGTHS), key=noise)
    is_worthwhile = noise(best) <= _WORTHWHILE * noise(np.ones(group.width))
    # Round, so that tiny arithmetic differences between CPUs seldom produce different graphs.
    return [float(f"{factor:.2g}") for factor in best] if is_worthwhile else None


def _relative(values: Array) -> Array:
    return np.asarray(values / values.max())
