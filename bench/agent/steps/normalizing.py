"""Steps that turn a batch of resized pictures into a network's inputs."""

from typing import Any, Callable, Dict, List, Sequence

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
    split: Callable[[Array], Sequence[Array]] = lambda pixels: np.moveaxis(pixels, -1, 0),
) -> Dict[str, Array]:
    """Gives the input `name` (pixel - mean) * scale / std. Each channel has its own mean and deviation."""
    batch = np.empty((len(pictures), len(std), *pictures[0].shape[:-1]), np.float32)
    for pixels, planes in zip(pictures, batch):
        # One plane at a time stays in the processor's cache.
        for values, plane, shift, deviation in zip(split(pixels)[:: -1 if bgr else 1], planes, mean, std):
            plane[...] = values
            if isinstance(shift, np.ndarray) or shift:
                plane -= np.asarray(shift, np.float32)
            if scale != 1:
                plane *= np.float32(scale)
            if deviation != 1:
                plane /= np.float32(deviation)
    return {name: np.ascontiguousarray(np.moveaxis(batch, 1, -1) if channels_last else batch, dtype)}


def normalize_with_opencv(pictures: List[Array], **settings: Any) -> Dict[str, Array]:
    """Does as `normalize`. OpenCV is quicker at taking the channels apart, or at leaving them together."""
    import cv2

    if not settings["channels_last"]:
        return normalize(pictures, split=cv2.split, **settings)
    every_byte = np.repeat(np.arange(256, dtype=np.uint8), pictures[0].shape[2]).reshape(1, 256, -1)
    table = normalize([every_byte], **{**settings, "dtype": "float32"})[settings["name"]][0]
    batch = np.empty((len(pictures), *pictures[0].shape), np.float32)
    for pixels, values in zip(pictures, batch):
        cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if settings["bgr"] else pixels, table, dst=values)
    return {settings["name"]: batch.astype(settings["dtype"], copy=False)}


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
