"""Steps that turn a batch of resized pictures into a network's inputs."""

from typing import Any, Dict, List, Sequence

import numpy as np

from .items import Array, read_arrays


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
            if np.any(mean[channel]):
                plane -= np.asarray(mean[channel], np.float32)
            if scale != 1:
                plane *= np.float32(scale)
            if std[channel] != 1:
                plane /= np.float32(std[channel])
    return {name: np.ascontiguousarray(np.moveaxis(batch, 1, -1) if channels_last else batch, dtype)}


def normalize_with_opencv(
    pictures: List[Array],
    name: str,
    dtype: str,
    mean: Sequence[float],
    scale: float,
    std: Sequence[float],
    bgr: bool,
    channels_last: bool,
) -> Dict[str, Array]:
    """Does as `normalize`, by looking each byte up in a table of its 256 results."""
    import cv2

    tables = np.arange(256, dtype=np.float32) - np.array(mean, np.float32)[:, None]
    tables = tables * np.float32(scale) / np.array(std, np.float32)[:, None]
    height, width, channels = pictures[0].shape
    shape = (height, width, channels) if channels_last else (channels, height, width)
    batch = np.empty((len(pictures), *shape), np.float32)
    for pixels, values in zip(pictures, batch):
        if channels_last:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if bgr else pixels
            cv2.LUT(pixels, np.ascontiguousarray(tables.T[None]), dst=values)
        else:
            for plane, table, out in zip(cv2.split(pixels)[:: -1 if bgr else 1], tables, values):
                cv2.LUT(plane, table, dst=out)
    return {name: batch.astype(dtype, copy=False)}


def read_mean_image(content: bytes) -> Array:
    return read_arrays(content)[""]


def blank_padding(
    inputs: Dict[str, Array], notes: List[Dict[str, Any]], name: str, channels_last: bool
) -> Dict[str, Array]:
    """Puts zeros below each picture and to its right, as DETR does after normalising."""
    for values, note in zip(inputs[name], notes):
        planes, (_, _, width, height) = (
            np.moveaxis(values, -1, 0) if channels_last else values,
            note["region"],
        )
        planes[..., height:, :] = planes[..., width:] = 0
    return inputs


def add_pixel_mask(
    inputs: Dict[str, Array], notes: List[Dict[str, Any]], name: str, dtype: str
) -> Dict[str, Array]:
    """Adds the input that is 1 where a picture is, and 0 on its padding."""
    masks = np.zeros((len(notes), *notes[0]["input"][::-1]), dtype)
    for mask, note in zip(masks, notes):
        left, top, width, height = note["region"]
        mask[top : top + height, left : left + width] = 1
    return {**inputs, name: masks}


def stack_pixels(pictures: List[Array], name: str) -> Dict[str, Array]:
    """Gives the input `name` the pictures' bytes, for an engine that normalises them itself."""
    return {name: np.stack(pictures)}
