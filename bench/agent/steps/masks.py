"""Steps that turn a segmenter's output into a `mask`, with the class of each of the picture's own pixels."""

from typing import Callable, Dict, Optional, Sequence, Tuple

import numpy as np

from .items import Array
from .resizing import Note, Size, nearest_places

Edges = Tuple[float, float, float, float]  # a left, top, right and bottom
LOWEST_SCORE = -1e30  # minus infinity would become NaN between two pixels


def no_mask(note: Note) -> Dict[str, Array]:
    """Returns the answer for an output that holds NaN or infinity."""
    return {"mask": np.full(note["size"][::-1], -1, np.int8)}


def planes_of(values: Array, channels_last: bool) -> Array:
    planes = values.transpose(2, 0, 1) if channels_last else values
    return planes.reshape(-1, *planes.shape[-2:])


def covered_part(planes: Array, note: Note, padded: bool) -> Edges:
    """Returns the part of the planes that stands for the picture."""
    rows, columns = planes.shape[1:]
    if not padded:
        return 0, 0, columns, rows
    left, top, width, height = note["region"]
    across, down = columns / note["input"][0], rows / note["input"][1]
    return left * across, top * down, min((left + width) * across, columns), min((top + height) * down, rows)


def mask_of_indices(
    outputs: Dict[str, Array], note: Note, output: str, channels_last: bool, padded: bool
) -> Dict[str, Array]:
    """Resizes an output that already has the class of each pixel."""
    planes = planes_of(outputs[output], channels_last)
    if not planes.max() < np.inf:
        return no_mask(note)
    left, top, right, bottom = covered_part(planes, note, padded)
    classes = np.maximum(planes[0], 0).astype(np.uint8 if planes.max() < 256 else np.int32)
    classes = classes.take(nearest_places(top, bottom, note["size"][1]), 0, mode="clip")
    return {"mask": classes.take(nearest_places(left, right, note["size"][0]), 1, mode="clip")}


def stretch(plane: Array, part: Edges, size: Size) -> Array:
    """Resizes this part of a plane to a width and height, as PyTorch does."""
    for axis, start, end, count in ((1, part[0], part[2], size[0]), (0, part[1], part[3], size[1])):
        last = plane.shape[axis] - 1
        places = (start + (np.arange(count) + 0.5) * (end - start) / count - 0.5).clip(0, last)
        before = places.astype(int)
        share = np.expand_dims(places - before, 1 - axis).astype(np.float32)
        near, far = plane.take(before, axis), plane.take(before + 1, axis, mode="clip")
        near *= 1 - share
        far *= share
        plane = np.add(near, far, out=near)
    return plane


def stretch_with_opencv(plane: Array, part: Edges, size: Size) -> Array:
    """Does as `stretch`, if the part is the whole plane."""
    import cv2

    return cv2.resize(plane, size, interpolation=cv2.INTER_LINEAR)


def mask_of_scores(
    outputs: Dict[str, Array],
    note: Note,
    output: str,
    channels_last: bool,
    padded: bool,
    threshold: float,
    resize: Optional[Callable[[Array, Edges, Size], Array]] = None,
) -> Dict[str, Array]:
    """Stretches each class's scores to the picture, and takes the best. A lone one must pass `threshold`."""
    planes = np.ascontiguousarray(planes_of(outputs[output], channels_last), np.float32)
    if not planes.max() < np.inf:
        return no_mask(note)
    if planes.min() < LOWEST_SCORE:
        planes = np.maximum(planes, LOWEST_SCORE)
    part, size, resize = covered_part(planes, note, padded), tuple(note["size"]), resize or stretch
    if len(planes) == 1:
        return {"mask": (resize(planes[0], part, size) > threshold).astype(np.uint8)}
    first, *others = contenders(planes) if planes[0].size < size[0] * size[1] else range(len(planes))
    best = resize(planes[first], part, size)
    mask = np.full(best.shape, first, np.uint8 if len(planes) <= 256 else np.int32)
    for number in others:
        scores = resize(planes[number], part, size)
        # The numbers rise, so the larger is the newer. This is much quicker than assigning through a mask.
        np.maximum(mask, (scores > best) * mask.dtype.type(number), out=mask)
        np.maximum(best, scores, out=best)
    return {"mask": mask}


def mask_of_scores_with_opencv(
    outputs: Dict[str, Array], note: Note, output: str, channels_last: bool, padded: bool, threshold: float
) -> Dict[str, Array]:
    return mask_of_scores(outputs, note, output, channels_last, padded, threshold, stretch_with_opencv)


def contenders(planes: Array) -> Sequence[int]:
    """Returns the classes that may be the best somewhere, which in most pictures are few.

    A stretched score lies between the four around it. So a class cannot win between four places if its
    highest score there is below another's lowest.
    """
    if min(planes.shape[1:]) < 2:
        return range(len(planes))

    def around(plane: Array, pick: np.ufunc) -> Array:
        rows = pick(plane[1:], plane[:-1])
        return pick(rows[:, 1:], rows[:, :-1])

    floor = around(planes[0], np.minimum)
    for plane in planes[1:]:
        np.maximum(floor, around(plane, np.minimum), out=floor)
    return [number for number, plane in enumerate(planes) if (around(plane, np.maximum) >= floor).any()]
