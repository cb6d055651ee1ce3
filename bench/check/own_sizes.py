"""Runs each batch of a data set at the size of its own items, on a network that takes a range of sizes.

A set pads every item to one size, and tasks read outputs of that size. So the padding is cut off just before
the network, and zeros take its place in the outputs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bench.core.graph import Array, Graph, Shape
from bench.core.net import Summary
from bench.core.sizes import BATCH
from bench.data.sets import Batch, Tensors
from bench.frontends.onnx.opening import opened
from bench.frontends.ranges import Axes, Ranges, Sizes


@dataclass(frozen=True)
class OwnSizes:
    axes: Axes
    ranges: Ranges  # of the sizes that items may differ in, and of the batch
    padded: Summary  # of the network for a whole batch of padded items
    selected: frozenset[str]  # outputs whose size depends on their values, which are left as they are
    pads_on_the_left: bool
    marked_graph: Callable[[], Graph]  # its nodes take any size, and its inputs are yet to be opened

    def open_graph(self) -> Graph:
        return opened(self.marked_graph())

    @property
    def cuts_items(self) -> bool:
        return bool(self.ranges.keys() - {BATCH})

    def cut(self, batch: Batch, feed: Tensors) -> tuple[Batch, Tensors]:
        """Returns the batch with the shapes at which its items run, and the inputs for that."""
        sizes = self.sizes_of(batch)
        feed = {name: self._cut(name, values, sizes) for name, values in feed.items()}
        shapes = {
            name: replace(self.padded.inputs[name], shape=feed[name].shape).batch_first().shape[1:]
            for name in batch.tensors
        }
        return replace(batch, run_at=shapes), feed

    def sizes_of(self, batch: Batch) -> Sizes:
        needed = {BATCH: len(batch.places)}
        for name, shape in (pair for own in batch.shapes for pair in own.items()):
            whole = np.insert(shape, self.padded.inputs[name].batch_axis or 0, 0).tolist()
            for axis, size_name in self.axes.get(name, {}).items():
                needed[size_name] = max(needed.get(size_name, 0), whole[axis])
        return {name: max(own.least, needed[name]) for name, own in self.ranges.items() if name in needed}

    def _cut(self, name: str, values: Array, sizes: Sizes) -> Array:
        kept = [slice(None)] * values.ndim
        for axis, size_name in self.axes.get(name, {}).items():
            if size := sizes.get(size_name):
                is_at_the_end = self.pads_on_the_left and size_name != BATCH
                kept[axis] = slice(-size, None) if is_at_the_end else slice(size)
        return np.asarray(values[tuple(kept)], order="C")

    def with_padding(self, batch: Batch, outputs: Mapping[str, Array]) -> dict[str, Array]:
        rows = self.sizes_of(batch).get(BATCH, self.padded.batch)
        wanted = {name: self.padded.outputs[name] for name in outputs if name in self.padded.outputs}
        # The logits that bench adds have the shape of the output that follows from them.
        alike = {outputs[name].shape: shape for name, shape in wanted.items()}
        padded = dict(outputs)
        for name, values in outputs.items():
            shape = wanted.get(name) or alike.get(values.shape, values.shape)
            fits = len(shape) == values.ndim and np.less_equal(values.shape, shape).all()
            if fits and shape != values.shape and name not in self.selected:
                padded[name] = np.pad(values, self._margins(values.shape, shape, rows))
        return padded

    def _margins(self, own: Shape, wanted: Shape, rows: int) -> list[tuple[int, int]]:
        pairs = list(zip(own, wanted, strict=True))
        batch_axis = pairs.index((rows, self.padded.batch)) if (rows, self.padded.batch) in pairs else None
        return [
            (whole - size, 0) if self.pads_on_the_left and axis != batch_axis else (0, whole - size)
            for axis, (size, whole) in enumerate(pairs)
        ]
