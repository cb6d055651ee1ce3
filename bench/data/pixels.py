"""Converts between a network's input and the bytes of the pixels that it was normalised from."""

from dataclasses import dataclass

import numpy as np

from bench.agent.steps.normalizing import normalize
from bench.core.graph import Array, Shape


@dataclass(frozen=True)
class Normalizing:
    """The input `name` is (pixel - mean) * scale / std. Pixels are RGB or grey, with the channels last."""

    name: str
    mean: tuple[float, ...]  # like `std`, one for each channel, in the network's order
    scale: float
    std: tuple[float, ...]
    is_bgr: bool
    has_channels_last: bool

    def shape_of_pixels(self, shape: Shape) -> Shape:
        return tuple(shape) if self.has_channels_last else (shape[0], *shape[2:], shape[1])

    @property
    def factors(self) -> list[float]:
        return [self.scale / deviation for deviation in self.std]

    def applied(self, pixels: Array, dtype: str) -> Array:
        settings = self.mean, self.scale, self.std, self.is_bgr, self.has_channels_last
        values: Array = normalize(list(pixels), self.name, dtype, *settings)[self.name]
        return values

    def undone(self, values: Array) -> Array:
        """Returns the pixels as floats. They are whole numbers only if the values came from a picture."""
        last = values if self.has_channels_last else np.moveaxis(values, 1, 3)
        pixels: Array = last / np.array(self.factors, np.float32) + np.array(self.mean, np.float32)
        return pixels[..., ::-1] if self.is_bgr else pixels

    def nearest(self, values: Array) -> Array:
        """Returns the nearest input that a picture can give."""
        return self.applied(np.rint(self.undone(values)).clip(0, 255).astype(np.uint8), values.dtype.name)
