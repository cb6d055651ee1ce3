"""Reproduces the bilinear resizes of OpenCV and PyTorch. Unlike Pillow's, they shrink without smoothing."""

import numpy as np

from bench.core.graph import Array

_ONE = 2048  # 1.0 in OpenCV's fixed-point weights, which have 11 fractional bits


def resize_as_opencv(pixels: Array, height: int, width: int) -> Array:
    """Resizes a uint8 array of shape (height, width, channels).

    The bit shifts round as OpenCV does, so the output is identical to OpenCV's.
    """
    (left, right), (of_left, of_right) = _neighbours(pixels.shape[1], width, True)
    total = np.int32(2)
    for rows, share in zip(*_neighbours(pixels.shape[0], height, False), strict=True):
        lines = pixels[rows]
        across = lines[:, left] * of_left[:, None] + lines[:, right] * of_right[:, None]
        total = total + (share[:, None, None] * (across >> 4) >> 16)
    return np.asarray(total >> 2, np.uint8)


def stretch(plane: Array, box: tuple[float, float, float, float], size: tuple[int, int]) -> Array:
    """Resizes a plane's part between a left, top, right and bottom to a width and height, as PyTorch does."""
    for axis, start, end, count in ((1, box[0], box[2], size[0]), (0, box[1], box[3], size[1])):
        last = plane.shape[axis] - 1
        places = (start + (np.arange(count) + 0.5) * (end - start) / count - 0.5).clip(0, last)
        before = places.astype(int)
        share = np.expand_dims(places - before, 1 - axis).astype(np.float32)
        plane = plane.take(before, axis) * (1 - share) + plane.take((before + 1).clip(0, last), axis) * share
    return plane


def _neighbours(old: int, new: int, has_plain_edges: bool) -> tuple[Array, Array]:
    """Returns the two source positions beside each output position along one axis, and their weights."""
    places = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if has_plain_edges:
        places = places.clip(0, old - 1)
    before = np.floor(places)
    shares = np.stack([1 - (places - before), places - before])
    return np.stack([before, before + 1]).clip(0, old - 1).astype(int), np.rint(shares * _ONE).astype(
        np.int32
    )
