"""Turns a detector's outputs into boxes. It knows the heads of DETR and of YOLO."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bench.core.graph import Array, Shape

MAX_BOXES = 100  # COCO counts no more for one picture
_MIN_SCORE = 0.001
_MAX_OVERLAP = 0.7
_MAX_CANDIDATES = 30_000
_COCO_CLASSES = 80


@dataclass(frozen=True)
class Boxes:
    corners: Array  # left, top, right and bottom
    scores: Array
    classes: Array

    def best(self, chosen: Array | None = None) -> "Boxes":
        order = (np.argsort(-self.scores, kind="stable") if chosen is None else chosen)[:MAX_BOXES]
        return Boxes(self.corners[order], self.scores[order], self.classes[order])


@dataclass(frozen=True)
class Detr:
    """Gives boxes as shares of the picture's own width and height."""

    logits: str
    boxes: str
    classes: int
    has_no_object: bool  # whether a last score stands for no object, under a softmax

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.logits, self.boxes

    def decode(self, outputs: Mapping[str, Array]) -> Boxes:
        logits, corners = outputs[self.logits], _corners(outputs[self.boxes])
        if self.has_no_object:
            shares = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, :-1]
            return Boxes(corners, shares.max(axis=1), shares.argmax(axis=1)).best()
        queries, classes = np.indices(logits.shape).reshape(2, -1)
        return Boxes(corners[queries], np.exp(-np.logaddexp(0, -logits)).ravel(), classes).best()


@dataclass(frozen=True)
class Yolo:
    """Gives boxes in the input's pixels."""

    output: str
    classes: int | None  # None if the network itself has chosen its boxes and their classes
    has_objectness: bool = False  # as up to YOLOv7, whose rows are the candidates
    is_transposed: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def decode(self, outputs: Mapping[str, Array]) -> Boxes:
        rows = outputs[self.output].T if self.is_transposed else outputs[self.output]
        if self.classes is None:
            found = rows[rows[:, 4] > _MIN_SCORE]
            return Boxes(found[:, :4], found[:, 4], found[:, 5].round().astype(int)).best()
        scores = rows[:, 5:] * rows[:, 4:5] if self.has_objectness else rows[:, 4:]
        places, classes = np.nonzero(scores > _MIN_SCORE)
        boxes = Boxes(_corners(rows[places, :4]), scores[places, classes], classes)
        return boxes.best(_without_overlaps(boxes))


def head_of(outputs: Mapping[str, Shape], known_classes: int, listed_classes: int) -> Detr | Yolo | None:
    """Recognises a head by its outputs' shapes. The counts come from the network's labels and the data."""
    tables = {name: shape[1:] for name, shape in outputs.items() if len(shape) == 3}
    likely = (known_classes,) if known_classes else (listed_classes, _COCO_CLASSES)
    for boxes in sorted(
        (name for name, shape in tables.items() if shape[1] == 4), key=lambda n: "box" not in n
    ):
        others = (name for name, shape in tables.items() if name != boxes and shape[0] == tables[boxes][0])
        if logits := min(others, key=lambda name: "logit" not in name, default=None):
            has_no_object = tables[logits][1] not in likely
            return Detr(logits, boxes, tables[logits][1] - has_no_object, has_no_object)
    for name, (first, second) in tables.items():
        if second == 6 and first <= 3 * MAX_BOXES:
            return Yolo(name, None)
        if 4 < first < second:
            return Yolo(name, first - 4, is_transposed=True)
        if first > second > 4:
            has_objectness = second - 4 not in likely and second > 5
            return Yolo(name, second - 4 - has_objectness, has_objectness)
    return None


def _corners(centred: Array) -> Array:
    return np.concatenate([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2], axis=1)


def _without_overlaps(boxes: Boxes) -> Array:
    """Returns the indices that non-maximum suppression keeps within each class, best first."""
    left, kept = np.argsort(-boxes.scores, kind="stable")[:_MAX_CANDIDATES], list[int]()
    corners, areas = boxes.corners, (boxes.corners[:, 2:] - boxes.corners[:, :2]).prod(axis=1)
    while len(left) and len(kept) < MAX_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(corners[left, 2:], corners[best, 2:]) - np.maximum(
            corners[left, :2], corners[best, :2]
        )
        shared = sides.clip(0).prod(axis=1)
        is_apart = shared <= _MAX_OVERLAP * (areas[left] + areas[best] - shared)
        left = left[is_apart | (boxes.classes[left] != boxes.classes[best])]
    return np.array(kept, int)
