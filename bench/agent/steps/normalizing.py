"""Steps that turn a batch of resized pictures into a network's inputs."""

from typing import Dict, List, Sequence

import numpy as np

from .items import Array


def normalize(
    pictures: List[Array],
    name: str,
    dtype: str,
    mean: Array,
    scale: float,
    std: Sequence[float],
    bgr: bool,
    channels_last: bool,
) -> Dict[str, Array]:
    """Gives the input `name` (pixel - mean) * scale / std. Each channel has its own mean and deviation."""
    channels = pictures[0].shape[-1]
    batch = np.empty((len(pictures), channels, *pictures[0].shape[:-1]), np.float32)
    for pixels, planes in zip(pictures, batch):
        for channel, plane in enumerate(planes):
            # One plane at a time stays in the processor's cache.
            plane[...] = pixels[..., channels - 1 - channel if bgr else channel]
            plane -= np.asarray(mean[channel], np.float32)
            plane *= np.float32(scale)
            plane /= np.float32(std[channel])
    return {name: np.ascontiguousarray(np.moveaxis(batch, 1, -1) if channels_last else batch, dtype)}


def stack_pixels(pictures: List[Array], name: str) -> Dict[str, Array]:
    """Gives the input `name` the pictures' bytes, for an engine that normalises them itself."""
    return {name: np.stack(pictures)}
