"""Turns a detector's outputs into boxes. It knows the heads of DETR and of YOLO."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bench.core.graph import Array
from bench.data.processing import library_of
from bench.frontends.processors import Processor

YOLO_BOXES = 300  # as many as Ultralytics keeps of one picture
MIN_SCORE = 0.001
_MAX_OVERLAP = 0.7
_MAX_CANDIDATES = 30_000


@dataclass(frozen=True)
class Boxes:
    corners: Array  # left, top, right and bottom
    scores: Array
    classes: Array

    def only(self, chosen: Array) -> "Boxes":
        return Boxes(self.corners[chosen], self.scores[chosen], self.classes[chosen])

    def best(self, count: int) -> "Boxes":
        return self.only(np.argsort(-self.scores, kind="stable")[:count])


@dataclass(frozen=True)
class Detr:
    """Gives boxes as shares of the width and height of what the network sees."""

    logits: str
    boxes: str
    classes: int
    has_no_object: bool  # whether a last score stands for no object, under a softmax
    most_boxes: int
    processor: Processor | None = None  # if its library is installed, that reads the outputs
    is_inferred: bool = False  # whether only the scores and the data speak for `has_no_object`

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.logits, self.boxes

    def decode(self, outputs: Mapping[str, Array]) -> Boxes:
        logits, boxes = outputs[self.logits], outputs[self.boxes]
        if library := library_of(self.processor):
            found = Boxes(*library.boxes({**outputs, "logits": logits, "pred_boxes": boxes}))
        elif self.has_no_object:
            shares = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, :-1]
            found = Boxes(_corners(boxes), shares.max(axis=1), shares.argmax(axis=1))
        else:
            queries, classes = np.indices(logits.shape).reshape(2, -1)
            found = Boxes(_corners(boxes)[queries], np.exp(-np.logaddexp(0, -logits)).ravel(), classes)
        return found.best(self.most_boxes)


@dataclass(frozen=True)
class Yolo:
    """Gives boxes in the input's pixels. It passes over key points and mask coefficients."""

    output: str
    classes: int  # 0 if a final head does not say
    labels: Sequence[Sequence[str]]
    most_boxes: int
    is_final: bool = False  # whether the network itself has chosen its boxes and their classes
    has_objectness: bool = False  # as up to YOLOv7, whose rows are the candidates
    is_transposed: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def decode(self, outputs: Mapping[str, Array]) -> Boxes:
        rows = outputs[self.output].T if self.is_transposed else outputs[self.output]
        if self.is_final:
            found = rows[rows[:, 4] > MIN_SCORE]
            return Boxes(found[:, :4], found[:, 4], found[:, 5].round().astype(int)).best(self.most_boxes)
        scores = rows[:, 5:] * rows[:, 4:5] if self.has_objectness else rows[:, 4:]
        places, classes = np.nonzero(scores[:, : self.classes] > MIN_SCORE)
        boxes = Boxes(_corners(rows[places, :4]), scores[places, classes], classes)
        return boxes.only(_without_overlaps(boxes))


def _corners(centred: Array) -> Array:
    return np.concatenate([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2], axis=1)


def _without_overlaps(boxes: Boxes) -> Array:
    """Returns the indices that non-maximum suppression keeps within each class, best first."""
    left, kept = np.argsort(-boxes.scores, kind="stable")[:_MAX_CANDIDATES], list[int]()
    corners, areas = boxes.corners, (boxes.corners[:, 2:] - boxes.corners[:, :2]).prod(axis=1)
    while len(left) and len(kept) < YOLO_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(corners[left, 2:], corners[best, 2:]) - np.maximum(
            corners[left, :2], corners[best, :2]
        )
        shared = sides.clip(0).prod(axis=1)
        is_apart = shared <= _MAX_OVERLAP * (areas[left] + areas[best] - shared)
        left = left[is_apart | (boxes.classes[left] != boxes.classes[best])]
    return np.array(kept, int)
