"""Steps that give a picture the size of a network's input.

One step chooses the size, and notes the picture's own `size` and its `resized` one, each as a width and a
height. The next resizes it, and crops it. That notes the size of the `input`, and the `region` of it that the
picture covers, as a left, top, width and height. If that may leave a border, a third step fills it.
"""

from typing import Any, Dict, List, Sequence, Tuple

import numpy as np

from .decoding import Picture
from .items import Array, Unreadable

Note = Dict[str, Any]
Size = Tuple[int, int]  # a width and a height
MAX_RESIZED_PIXELS = 10**8
_PILLOW_ONE = 2**22  # 1.0 in Pillow's fixed-point weights
_ROWS_AT_ONCE = 16


def note_size(picture: Picture, note: Note) -> Size:
    size: Size = (picture.shape[1], picture.shape[0]) if isinstance(picture, np.ndarray) else picture.size
    note["size"] = size
    return size


def size_exactly(picture: Picture, note: Note, width: int, height: int) -> Picture:
    note_size(picture, note)
    note["resized"] = width, height
    return picture


def size_by_short_side(picture: Picture, note: Note, side: int) -> Picture:
    """The shorter side gets this length, and the picture keeps its shape."""
    size = note_size(picture, note)
    note["resized"] = tuple(own * side // min(size) for own in size)
    return picture


def size_by_box(picture: Picture, note: Note, width: int, height: int, cover: bool) -> Picture:
    """The picture keeps its shape, and just covers this box or just fits inside it."""
    size = note_size(picture, note)
    ratio = (min if cover else max)(size[0] / width, size[1] / height)
    note["resized"] = tuple(max(1, round(side / ratio)) for side in size)
    return picture


def size_for_letterbox(picture: Picture, note: Note, width: int, height: int) -> Picture:
    """The picture keeps its shape and just fits inside the input, with YOLO's rounding."""
    size = note_size(picture, note)
    factor = min(width / size[0], height / size[1])
    note["resized"] = tuple(max(1, round(side * factor)) for side in size)
    return picture


def fitted(size: Size, shortest: int, longest: int, multiple: int = 1) -> Size:
    """Returns the size with this shorter side, unless the longer would pass `longest`, as DETR does."""
    short = min(shortest, longest * min(size) / max(size))
    sides = round(short), max(size) if round(short) == min(size) else int(short * max(size) / min(size))
    sides = sides[0] - sides[0] % multiple, sides[1] - sides[1] % multiple
    return sides if size[0] < size[1] else sides[::-1]


def size_between(
    picture: Picture, note: Note, shortest: int, longest: int, multiple: int, width: int, height: int
) -> Picture:
    """The picture gets DETR's size, or a smaller one if that would not fit in an input of this size."""
    size = note_size(picture, note)
    across, down = fitted(size, shortest, longest, multiple)
    if across > width or down > height:
        across, down = (int(side * min(width / size[0], height / size[1])) for side in size)
    note["resized"] = max(1, across), max(1, down)
    return picture


def visible_part(note: Note, width: int, height: int, align: str) -> Tuple[int, int, int, int]:
    """Returns the left, top, right and bottom of the part of the resized picture that the input shows.

    `align` is "corner", or says how the middle is rounded when cropping: "down" or "nearest".
    """
    across, down = note["resized"]
    if across * down > MAX_RESIZED_PIXELS:
        raise Unreadable(f"it would be resized to {down}×{across}")
    spare = (0, 0) if align == "corner" else ((across - width) / 2, (down - height) / 2)
    left, top = (round(half) if align == "nearest" and half > 0 else int(half) for half in spare)
    note["input"] = width, height
    note["region"] = max(-left, 0), max(-top, 0), min(across, width), min(down, height)
    left, top = max(left, 0), max(top, 0)
    return left, top, left + min(across, width), top + min(down, height)


def with_border(pixels: Array, note: Note, fill: Sequence[int]) -> Array:
    """Puts the picture in its region of the input, with this colour around it."""
    width, height = note["input"]
    if pixels.shape[:2] == (height, width):
        return pixels
    left, top, across, down = note["region"]
    canvas = np.empty((height, width, pixels.shape[2]), np.uint8)
    row = np.tile(np.array(fill, np.uint8), (width, 1))  # whole rows are copied faster than pixels
    canvas[:top] = canvas[top + down :] = row
    canvas[:, :left], canvas[:, left + across :] = row[:left], row[left + across :]
    canvas[top : top + down, left : left + across] = pixels
    return canvas


def pad_pictures(pictures: List[Array], notes: List[Note], width: int, height: int) -> List[Array]:
    """Pads below and to the right, up to the batch's largest picture and to at least this size."""
    size = max(width, *(one.shape[1] for one in pictures)), max(height, *(one.shape[0] for one in pictures))
    for note in notes:
        note["input"] = size
    return [with_border(one, note, [0] * one.shape[2]) for one, note in zip(pictures, notes)]


def resize_with_pillow(
    picture: Picture, note: Note, width: int, height: int, align: str, interpolation: str
) -> Array:
    from PIL import Image

    left, top, right, bottom = visible_part(note, width, height, align)
    if isinstance(picture, np.ndarray):
        if note["resized"] == note["size"]:
            return np.atleast_3d(picture[top:bottom, left:right])
        picture = Image.fromarray(picture)
    # Resizing only the part that is kept would be quicker, but it rounds some pixels the other way.
    picture = picture.resize(note["resized"], getattr(Image, interpolation.upper()))
    return np.atleast_3d(np.asarray(picture.crop((left, top, right, bottom))))


def resize_like_pillow(
    picture: Picture, note: Note, width: int, height: int, align: str, interpolation: str
) -> Array:
    """Gives the pixels of Pillow's resize on a device that lacks it. It goes across, and then down."""
    left, top, right, bottom = visible_part(note, width, height, align)
    pixels = np.atleast_3d(np.asarray(picture)).swapaxes(0, 1)
    pixels = smoothed_rows(pixels, note["resized"][0], left, right, interpolation).swapaxes(0, 1)
    return smoothed_rows(pixels, note["resized"][1], top, bottom, interpolation)


def smoothed_rows(pixels: Array, new: int, start: int, end: int, interpolation: str) -> Array:
    """Resizes the first axis to `new` rows as Pillow does, and returns those from `start` to `end`."""
    old = len(pixels)
    if old == new:
        return pixels[start:end]
    if interpolation == "nearest":
        return pixels[nearest_places(0, old, new)[start:end]]
    scale = max(old / new, 1)
    reach = {"bilinear": 1, "bicubic": 2, "lanczos": 3}[interpolation] * scale
    centres = (np.arange(start, end)[:, None] + 0.5) * (old / new)
    firsts, lasts = ((centres + side + 0.5).astype(int).clip(0, old) for side in (-reach, reach))
    rows = np.empty((end - start, *pixels.shape[1:]), np.uint8)
    for row in range(0, len(rows), _ROWS_AT_ONCE):  # a few rows draw on few, so their matrix is small
        some = slice(row, row + _ROWS_AT_ONCE)
        places = np.arange(firsts[row, 0], lasts[some].max())
        weights = filter_weights(abs((places - centres[some] + 0.5) * (1 / scale)), interpolation)
        weights *= (places >= firsts[some]) & (places < lasts[some])
        weights = weights / weights.sum(axis=1, keepdims=True) * _PILLOW_ONE
        weights = np.trunc(weights + np.copysign(0.5, weights)) / _PILLOW_ONE
        sources = np.ascontiguousarray(pixels[places[0] : places[-1] + 1], np.float64)
        sums = weights.dot(sources.reshape(len(places), -1))
        sums += 0.5
        rows[some] = sums.clip(0, 255, out=sums).reshape(rows[some].shape)
    return rows


def filter_weights(distances: Array, interpolation: str) -> Array:
    if interpolation == "bilinear":
        return np.maximum(1 - distances, 0)
    if interpolation == "lanczos":
        return np.sinc(distances) * np.sinc(distances / 3) * (distances < 3)
    near = (1.5 * distances - 2.5) * distances * distances + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * -0.5
    return np.where(distances < 1, near, far * (distances < 2))


def nearest_places(start: float, end: float, count: int) -> Array:
    """Returns the source of each of `count` pixels that span from `start` to `end`, rounded as by Pillow."""
    steps = np.full(count, (end - start) / count)
    steps[0] = start + steps[0] / 2
    return steps.cumsum().astype(int)


def resize_like_opencv(picture: Picture, note: Note, width: int, height: int, align: str) -> Array:
    """Gives the pixels of OpenCV's bilinear resize, which does not smooth, and rounds as these shifts do."""
    left, top, right, bottom = visible_part(note, width, height, align)
    pixels = np.atleast_3d(np.asarray(picture))
    if note["resized"] == pixels.shape[1::-1]:
        return pixels[top:bottom, left:right]
    (old_height, old_width, channels), (new_width, new_height) = pixels.shape, note["resized"]
    columns, across = (part[:, left:right] for part in neighbours(old_width, new_width, True))
    rows, down = (part[:, top:bottom] for part in neighbours(old_height, new_height, False))
    # With a column for each channel of each pixel, numpy's inner loops are long.
    columns = (columns[..., None] * channels + np.arange(channels)).reshape(2, -1)
    across, lines = across.repeat(channels, axis=1), pixels.reshape(old_height, -1)
    resized = np.empty((bottom - top, columns.shape[1]), np.uint8)
    for start in range(0, len(resized), 2 * _ROWS_AT_ONCE):  # these stay in the processor's cache
        some = slice(start, start + 2 * _ROWS_AT_ONCE)
        needed, places = np.unique(rows[:, some].ravel(), return_inverse=True)
        sources = lines[needed].astype(np.int32)
        mixed = (sources.take(columns[0], 1) * across[0] + sources.take(columns[1], 1) * across[1]) >> 4
        upper, lower = mixed[places.reshape(2, -1)] * down[:, some, None] >> 16
        resized[some] = (upper + lower + 2) >> 2
    return resized.reshape(len(resized), -1, channels)


def neighbours(old: int, new: int, has_plain_edges: bool) -> Tuple[Array, Array]:
    """Returns the two source positions beside each output position along one axis, and their weights."""
    places = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if has_plain_edges:
        places = places.clip(0, old - 1)
    before = np.floor(places)
    shares = np.stack([1 - (places - before), places - before])
    positions = np.stack([before, before + 1]).clip(0, old - 1).astype(int)
    return positions, np.rint(shares * 2048).astype(np.int32)  # OpenCV's weights have 11 fractional bits


def resize_with_opencv(picture: Picture, note: Note, width: int, height: int, align: str) -> Array:
    import cv2

    left, top, right, bottom = visible_part(note, width, height, align)
    pixels = np.asarray(picture)
    if note["resized"] != note["size"]:
        pixels = cv2.resize(pixels, note["resized"], interpolation=cv2.INTER_LINEAR)
    return np.atleast_3d(pixels[top:bottom, left:right])
