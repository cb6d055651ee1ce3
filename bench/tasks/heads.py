"""Turns the outputs of DETR's and YOLO's heads into boxes, and refuses a head that it would read wrongly."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.agent.steps.boxes import Found, best_first, detr_boxes, final_boxes, no_numbers, yolo_boxes
from bench.agent.steps.processors import boxes_by_processor
from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array, Shape
from bench.data.picture_steps import processor_setup
from bench.data.pictures import PADDED
from bench.data.processing import library_of
from bench.data.scenes import WholePictures
from bench.data.steps import POSTPROCESS, Step, on_each
from bench.frontends.base import noted_labels
from bench.frontends.processor_steps import SIGMOID_DETECTORS, SOFTMAX_DETECTORS, family_of
from bench.frontends.processors import Processor
from bench.tasks.outputs import first_tables, wrong_outputs
from bench.workloads.workload import Workload

YOLO_BOXES = 300  # as many as Ultralytics keeps of one picture
MIN_SCORE = 0.001
_MAX_OVERLAP = 0.7
_COCO_CLASSES, _COCO_NUMBERS = 80, 91
_DETR_BOXES = 100
_MASK_COEFFICIENTS = 32
_ROUNDING = 0.01
_OTHERWISE = "score the outputs yourself with --task agreement --save-outputs DIR"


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
    queries: int = field(default=0, repr=False)

    @property
    def outputs(self) -> list[str]:
        return [self.logits, self.boxes]

    def step(self) -> Step:
        names, count = {"logits": self.logits, "boxes": self.boxes}, self.most_boxes
        family = family_of(self.processor) if self.processor else ""
        if self.processor and family not in (*SOFTMAX_DETECTORS, *SIGMOID_DETECTORS):
            setup, modules = processor_setup(self.processor)
            return on_each(POSTPROCESS, boxes_by_processor, processor=setup, **names, count=count).needing(
                *modules
            )
        if family in SIGMOID_DETECTORS:
            count = SIGMOID_DETECTORS[family] or self.queries
        return on_each(POSTPROCESS, detr_boxes, **names, softmax=self.has_no_object, count=count)

    def decode(self, outputs: Mapping[str, Array]) -> Found:
        if not (library := library_of(self.processor)):
            return dict(self.step().run(outputs))
        if not all((outputs[name] < np.inf).all() for name in self.outputs):
            return no_numbers()
        named = {**outputs, "logits": outputs[self.logits], "pred_boxes": outputs[self.boxes]}
        boxes, scores, classes = library.boxes(named)
        best = best_first(scores, self.most_boxes)
        return {"boxes": boxes[best], "scores": scores[best], "classes": classes[best]}


@dataclass(frozen=True)
class Yolo:
    """Gives boxes in the input's pixels. It passes over key points and mask coefficients."""

    output: str
    classes: int  # 0 if a final head does not say
    labels: Sequence[Sequence[str]]
    most_boxes: int = YOLO_BOXES
    is_final: bool = False  # whether the network itself has chosen its boxes and their classes
    has_objectness: bool = False  # as up to YOLOv7, whose rows are the candidates
    is_transposed: bool = False

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def step(self) -> Step:
        if self.is_final:
            return on_each(POSTPROCESS, final_boxes, output=self.output, min_score=MIN_SCORE)
        return on_each(
            POSTPROCESS,
            yolo_boxes,
            output=self.output,
            classes=self.classes,
            transposed=self.is_transposed,
            objectness=self.has_objectness,
            min_score=MIN_SCORE,
            max_overlap=_MAX_OVERLAP,
            count=YOLO_BOXES,
        )

    def decode(self, outputs: Mapping[str, Array]) -> Found:
        return dict(self.step().run(outputs))


def seems_a_detector(workload: Workload) -> bool:
    """Returns whether more than a table's shape says so, since many tables look like YOLO's."""
    outputs, recipe = workload.summary().outputs, workload.recipe
    is_padded = bool(recipe and recipe.resize in PADDED) or workload.card.preset == "yolo"
    is_yolo = _table_of(outputs) and (is_padded or "names" in (workload.frontend.card.notes or {}))
    return bool(workload.sides and (_queries_of(outputs) or is_yolo))


def has_a_head(outputs: Mapping[str, Shape]) -> bool:
    return bool(_queries_of(outputs) or _table_of(outputs))


def require_a_head(workload: Workload) -> None:
    if not has_a_head(workload.summary().outputs):
        remedy = f"Name that head's tensors with --output, or {_OTHERWISE}."
        raise wrong_outputs(workload, f"which is not the head of DETR or YOLO. {remedy}")


def head_of(workload: Workload, scenes: WholePictures, counts: Collection[int]) -> Detr | Yolo:
    """`counts` are the numbers of classes that the data may have."""
    outputs = workload.summary().outputs
    if names := _queries_of(outputs):
        return _detr(workload, names, counts, scenes)
    table = _table_of(outputs)
    assert table
    sample = first_tables(workload, scenes).get(table)
    head = _yolo(workload, table, counts, sample)
    problem = None if sample is None else _why_not_yolo(head, sample, min(scenes.sides))
    if problem:
        raise BenchError(
            f'{workload.name}: "{table}" is not a head that bench can read, because {problem}. '
            f"Export it with Ultralytics' metadata and decoded boxes, or {_OTHERWISE}."
        )
    return head


def _queries_of(outputs: Mapping[str, Shape]) -> tuple[str, str] | None:
    """Returns the outputs that have the scores and the box of each query."""
    tables = {name: shape[1:] for name, shape in outputs.items() if len(shape) == 3}
    candidates = [name for name, shape in tables.items() if shape[1] == 4]
    for boxes in sorted(candidates, key=lambda name: "box" not in name):
        others = (name for name, shape in tables.items() if name != boxes and shape[0] == tables[boxes][0])
        if logits := min(others, key=lambda name: (name != "logits", "logit" not in name), default=None):
            return logits, boxes
    return None


def _table_of(outputs: Mapping[str, Shape]) -> str | None:
    tables = {name: shape[1:] for name, shape in outputs.items() if len(shape) == 3}
    return next((name for name, (a, b) in tables.items() if b == 6 or (a != b and min(a, b) > 4)), None)


def _detr(workload: Workload, names: tuple[str, str], counts: Collection[int], scenes: WholePictures) -> Detr:
    logits, boxes = names
    _, queries, width = workload.summary().outputs[logits]
    labels = len(workload.card.labels)
    by_labels = {labels: False, labels + 1: True}.get(width) if labels else None
    processor = workload.post_processor
    by_processor = _takes_a_softmax(processor, workload, names) if processor else None
    most = max(queries, _DETR_BOXES)
    # A config.json whose labels fit the scores knows better than a processor, which may be borrowed.
    if processor and by_processor is not None and by_labels in (None, by_processor):
        if family_of(processor) in SIGMOID_DETECTORS and not processor.is_installed:
            most = SIGMOID_DETECTORS[family_of(processor)] or queries
        return Detr(logits, boxes, width - by_processor, by_processor, most, processor, queries=queries)
    if by_labels is not None:
        return Detr(logits, boxes, width - by_labels, by_labels, most)
    found = first_tables(workload, scenes)
    if boxes in found and abs(found[boxes]).max() > 2:
        raise BenchError(
            f'{workload.name}: "{boxes}" is in pixels, while DETR gives shares of the picture. bench reads '
            f"no other head with two outputs. Choose others with --output, or {_OTHERWISE}."
        )
    is_softmax = _seems_a_softmax(width, counts, found.get(logits))
    if is_softmax is None:
        raise BenchError(
            f"{workload.name}: nothing says whether its {width} scores go through a softmax or a sigmoid. "
            "Give --preprocess the model's folder or hf:REPO."
        )
    return Detr(logits, boxes, width - is_softmax, is_softmax, most, is_inferred=True)


def _takes_a_softmax(processor: Processor, workload: Workload, names: tuple[str, str]) -> bool | None:
    """Returns None if the processor is not a detector's, or is not known."""
    if not (library := library_of(processor)):
        family = family_of(processor)
        return family in SOFTMAX_DETECTORS if family in (*SOFTMAX_DETECTORS, *SIGMOID_DETECTORS) else None
    if not library.detects:
        return None
    outputs = {name: np.zeros(shape[1:]) for name, shape in workload.summary().outputs.items()}
    logits = outputs[names[0]]
    logits[:, -1] = 1
    _, _, classes = library.boxes(outputs | {"logits": logits, "pred_boxes": outputs[names[1]]})
    return logits.shape[1] - 1 not in classes  # under a softmax, the last score stands for no object


def _seems_a_softmax(width: int, counts: Collection[int], logits: Array | None) -> bool | None:
    """Most queries find nothing. A softmax says so with its last score, and a sigmoid with low scores."""
    if width in (_COCO_NUMBERS, _COCO_NUMBERS + 1) and not {width - 1, width}.intersection(counts):
        return width > _COCO_NUMBERS
    are_low = None
    if logits is not None and width > 1:
        is_last_best = np.mean(logits.argmax(axis=1) == width - 1) > 0.5
        are_low = np.mean(logits.max(axis=1) < 0) > 0.5
        if is_last_best != are_low:
            return bool(is_last_best)
    fits_softmax, fits_sigmoid = (classes in (*counts, _COCO_CLASSES) for classes in (width - 1, width))
    if fits_softmax != fits_sigmoid:
        return fits_softmax
    return not are_low if fits_softmax and are_low is not None else None


def _yolo(workload: Workload, table: str, counts: Collection[int], sample: Array | None) -> Yolo:
    outputs = workload.summary().outputs
    notes = workload.frontend.card.notes or {}
    if notes.get("task") == "obb":
        raise BenchError(
            f"{workload.name}: its boxes are rotated, which bench cannot score. Instead, {_OTHERWISE}."
        )
    labels = noted_labels(notes) or workload.card.labels
    _, first, second = outputs[table]
    extras = _extra_columns(outputs, notes)
    is_noted_as_final = notes.get("end2end") == "True" or "'nms': True" in notes.get("args", "")
    if second - extras == 6 and (is_noted_as_final or _has_class_numbers(first, sample)):
        return Yolo(table, len(labels), labels, first, is_final=True)
    is_transposed = first < second
    scores = min(first, second) - extras - 4
    if labels:
        has_objectness = scores == len(labels) + 1
    else:
        is_without = scores in (*counts, _COCO_CLASSES) and scores - 1 not in counts
        has_objectness = not is_transposed and scores > 1 and not is_without
    classes = scores - has_objectness
    if classes < 1 or (labels and classes != len(labels)):
        raise BenchError(
            f'{workload.name}: "{table}" is {spell_shape(outputs[table])}, which does not fit a YOLO head'
            f"{f' of {len(labels)} classes' if labels else ''}. Check --output, or {_OTHERWISE}."
        )
    if not labels and classes not in (*counts, _COCO_CLASSES) and classes - 1 in counts:
        raise BenchError(
            f"{workload.name}: it gives {classes} values for {classes - 1} categories, so one may be the "
            'angle of a rotated box. If it is a class, list all the classes under "categories".'
        )
    return Yolo(table, classes, labels, has_objectness=has_objectness, is_transposed=is_transposed)


def _extra_columns(outputs: Mapping[str, Shape], notes: Mapping[str, str]) -> int:
    """Returns how many values follow a box's scores: a pose's key points, or a mask's coefficients."""
    if "kpt_shape" in notes:
        return math.prod(map(int, re.findall(r"\d{1,6}", notes["kpt_shape"])[:2]))
    prototypes = [shape for shape in outputs.values() if len(shape) == 4]
    if len(prototypes) == 1 and notes.get("task") != "detect":
        return prototypes[0][1]
    return _MASK_COEFFICIENTS if notes.get("task") == "segment" else 0


def _has_class_numbers(rows: int, sample: Array | None) -> bool:
    """Whether the last of six columns is a class's number, rather than the score of one class or of two."""
    if sample is None:
        return rows <= YOLO_BOXES
    is_whole = abs(sample[:, 5] - sample[:, 5].round()).max() < _ROUNDING
    is_ordered = (sample[:, 2:4] >= sample[:, :2] - _ROUNDING)[sample[:, 4] > MIN_SCORE]
    return bool(is_whole and (is_ordered.mean() > 0.9 if is_ordered.size else rows <= YOLO_BOXES))


def _why_not_yolo(head: Yolo, sample: Array, side: int) -> str | None:
    rows = sample.T if head.is_transposed else sample
    scores = rows[:, 4:5] if head.is_final else rows[:, 4 : 4 + head.has_objectness + head.classes]
    if scores.min() < -_ROUNDING or scores.max() > 1 + _ROUNDING:
        return "its scores are not all from 0 to 1, so some may be logits, key points, angles or masks"
    boxes = rows[scores.max(axis=1) > MIN_SCORE, :4]
    if boxes.size and abs(boxes).max() < max(2, side / 32):
        return "its boxes are not in the input's pixels"
    return None
