"""Writes Caffe layers as text, and keeps the weights that go with them."""

from collections.abc import Container, Sequence

import numpy as np

from bench.core.graph import Array
from bench.frontends.caffe.text import quote


def dims(shape: Sequence[int]) -> str:
    return " ".join(f"dim: {size}" for size in shape)


class StockWriter:
    def __init__(self, taken: Container[str]) -> None:
        self.weights: dict[str, list[Array]] = {}
        self.names: list[str] = []
        self._lines: list[str] = []
        self._taken = taken
        self._blob_count = 0

    def text(self) -> str:
        return "\n".join(self._lines)

    @property
    def last_layer(self) -> str:
        return self.names[-1]

    def blob(self) -> str:
        self._blob_count += 1
        name = f"lowered{self._blob_count}"
        return self.blob() if name in self._taken else name

    def layer(
        self,
        kind: str,
        bottoms: Sequence[str],
        tops: Sequence[str],
        options: str,
        weights: Sequence[Array] = (),
    ) -> None:
        # Number the layers, because Caffe looks up weights by name and the user's layer names may repeat.
        name = f"layer{len(self._lines)}"
        self.names.append(name)
        wiring = [f"bottom: {quote(blob)}" for blob in bottoms] + [f"top: {quote(blob)}" for blob in tops]
        self._lines.append(f'layer {{ name: "{name}" type: "{kind}" {" ".join(wiring)} {options} }}')
        if weights:
            self.weights[name] = [np.asarray(blob, np.float32) for blob in weights]

    def apply(self, kind: str, *bottoms: str, options: str = "", weights: Sequence[Array] = ()) -> str:
        """Adds a layer with one new top blob, and returns that blob. `options` go in the type's own block."""
        section = "inner_product" if kind == "InnerProduct" else kind.lower()
        top = self.blob()
        self.layer(kind, bottoms, [top], f"{section}_param {{ {options} }}" if options else "", weights)
        return top

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.apply("Reshape", x, options=f"shape {{ {dims(shape)} }}")

    def power(self, x: str, power: float = 1, scale: float = 1, shift: float = 0) -> str:
        return self.apply("Power", x, options=f"power: {power} scale: {scale} shift: {shift}")

    def eltwise(self, operation: str, *bottoms: str) -> str:
        return self.apply("Eltwise", *bottoms, options=f"operation: {operation}")

    def head(self, x: str, axis: int, size: int) -> str:
        """Slices off and returns the first `size` entries along an axis, which must be longer than `size`."""
        tops = [self.blob(), self.blob()]
        self.layer("Slice", [x], tops, f"slice_param {{ axis: {axis} slice_point: {size} }}")
        return tops[0]
