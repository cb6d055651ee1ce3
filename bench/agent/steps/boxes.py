"""Steps that turn a detector's outputs into boxes in the picture's own pixels.

The answer has `boxes`, each a left, top, right and bottom, with their `scores` and `classes`, best first.
"""

from typing import Dict, List

import numpy as np

from .items import Array
from .resizing import Note

Found = Dict[str, Array]
MAX_CANDIDATES = 30000
_FIRST_CANDIDATES = 2048  # these usually fill the answer, which saves sorting the rest
_BOXES_AT_ONCE = 128


def no_numbers() -> Found:
    """Returns the answer for outputs that hold NaN or infinity."""
    return {"boxes": np.full((1, 4), np.nan), "scores": np.full(1, np.nan), "classes": np.full(1, -1)}


def corners_of(centred: Array) -> Array:
    centres, halves = centred[:, :2], centred[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def best_first(scores: Array, count: int) -> Array:
    """Returns the indices of the highest scores. The lower index wins a tie."""
    if len(scores) <= count:
        return np.argsort(-scores, kind="mergesort")
    best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return best[np.argsort(-scores[best], kind="mergesort")[:count]]


def detr_boxes(outputs: Dict[str, Array], logits: str, boxes: str, softmax: bool, count: int) -> Found:
    """Gives boxes as shares of the width and height. Under a softmax, the last score means no object."""
    values, centred = outputs[logits].astype(np.float32), outputs[boxes].astype(np.float64)
    if not (values.max() < np.inf and centred.max() < np.inf):
        return no_numbers()
    if softmax:
        shares = np.exp(values - values.max(axis=1, keepdims=True))
        scores = shares[:, :-1].max(axis=1) / shares.sum(axis=1)
        queries = best_first(scores, count)
        scores, classes = scores[queries], values[queries, :-1].argmax(axis=1)
    else:
        queries, classes = np.divmod(best_first(values.ravel(), count), values.shape[1])
        scores = np.exp(-np.logaddexp(0, -values[queries, classes].astype(np.float64)))
    return {"boxes": corners_of(centred[queries]), "scores": scores, "classes": classes}


def final_boxes(outputs: Dict[str, Array], output: str, min_score: float) -> Found:
    """Reads a YOLO that chooses its boxes itself. Each row is a box's corners, its score and its class."""
    rows = outputs[output].astype(np.float64)
    if not (rows < np.inf).all():
        return no_numbers()
    rows = rows[rows[:, 4] > min_score]
    rows = rows[best_first(rows[:, 4], len(rows))]
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "classes": rows[:, 5].round().astype(int)}


def yolo_boxes(
    outputs: Dict[str, Array],
    output: str,
    classes: int,
    transposed: bool,
    objectness: bool,
    min_score: float,
    max_overlap: float,
    count: int,
) -> Found:
    """Gives boxes in the input's pixels, after non-maximum suppression. A box may be of several classes."""
    rows = np.asarray(outputs[output].T if transposed else outputs[output], np.float32)
    if not rows[:, : 4 + objectness].max() < np.inf:
        return no_numbers()
    if objectness:  # no class can score more than its box does
        rows = rows[rows[:, 4] > min_score]
    table = rows[:, 5 : 5 + classes] * rows[:, 4:5] if objectness else rows[:, 4 : 4 + classes]
    every = table.T.ravel()  # this is no copy if each class has a row of the output
    passing = np.flatnonzero(~(every <= min_score))  # NaN passes too, which saves a search for it
    scores = every[passing]
    if not np.isfinite(scores).all():
        return no_numbers()
    for limit in (_FIRST_CANDIDATES, MAX_CANDIDATES):
        best = passing[best_first(scores, limit)]
        kinds, places = np.divmod(best, max(len(rows), 1))
        boxes = corners_of(rows[places, :4].astype(np.float64))
        kept = without_overlaps(boxes, kinds, max_overlap, count)
        if len(kept) == count or len(passing) <= limit:
            break
    return {"boxes": boxes[kept], "scores": every[best[kept]], "classes": kinds[kept]}


def without_overlaps(boxes: Array, classes: Array, max_overlap: float, count: int) -> Array:
    """Returns the first boxes that no earlier kept box of their class overlaps. They come best first."""
    sides = boxes.T.astype(np.float32)
    # A row each for the lefts, tops, rights, bottoms, areas and classes.
    areas = np.maximum(sides[2:] - sides[:2], 0).prod(axis=0)
    table = np.vstack([sides, areas, classes.astype(np.float32)])
    kept: List[int] = []
    for start in range(0, len(boxes), _BOXES_AT_ONCE):
        some = np.arange(start, min(start + _BOXES_AT_ONCE, len(boxes)))
        some = some[~overlaps(table[:, kept], table[:, some], max_overlap).any(axis=0)]
        covers = np.triu(overlaps(table[:, some], table[:, some], max_overlap), 1)
        is_kept = np.ones(len(some), bool)
        for index in np.flatnonzero(covers.any(axis=1)):
            if is_kept[index]:
                is_kept[covers[index]] = False
        kept += some[is_kept].tolist()
        if len(kept) >= count:
            break
    return np.array(kept[:count], int)


def overlaps(first: Array, second: Array, limit: float) -> Array:
    """Returns, for each pair of boxes, whether they share a class and more than this part of their union."""
    first, second = np.ascontiguousarray(first)[..., None], np.ascontiguousarray(second)
    shared, height = np.minimum(first[2], second[2]), np.minimum(first[3], second[3])
    shared -= np.maximum(first[0], second[0])
    height -= np.maximum(first[1], second[1])
    shared *= np.maximum(height, 0, out=height)  # it is negative for some that lie apart
    # The union is the sum of their areas without what they share.
    part = limit / (1 + limit)
    return (shared > part * first[4] + part * second[4]) & (first[5] == second[5])


def from_input_pixels(found: Found, note: Note) -> Found:
    """Moves boxes from the input to the picture, and cuts them off at its edges, as YOLO does."""
    left, top, width, height = note["region"]
    shares = (found["boxes"] - (left, top) * 2) / ((width, height) * 2)
    return dict(found, boxes=shares.clip(0, 1) * np.tile(note["size"], 2))


def from_shares(found: Found, note: Note, of_padding_too: bool) -> Found:
    """Moves boxes to the picture's pixels, from shares of the picture or of the whole input."""
    shares = found["boxes"]
    if of_padding_too:
        left, top, width, height = note["region"]
        shares = (shares * np.tile(note["input"], 2) - (left, top) * 2) / ((width, height) * 2)
    return dict(found, boxes=shares * np.tile(note["size"], 2))
