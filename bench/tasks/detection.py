"""Detection: COCO's mean average precision."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench.core.errors import BenchError, spell_shape
from bench.core.extras import require_extra
from bench.core.graph import Array
from bench.core.sizes import HEIGHT, WIDTH
from bench.data.coco import BoxedScenes, Category, find_annotations, read_coco
from bench.data.folders import read_loose
from bench.data.pictures import Size, fitted
from bench.data.scenes import Scenes
from bench.data.sets import Batch, ItemSet
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.heads import MAX_BOXES, Detr, Yolo, head_of
from bench.tasks.metrics import resampled
from bench.tasks.precision_recall import Matching
from bench.workloads.workload import Workload

# COCO numbers its 80 classes from 1 to 90, with gaps. YOLO numbers them from 0, without.
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class Detection(Task):
    dataset: BoxedScenes

    def __init__(self, workload: Workload, data: Path) -> None:
        require_extra("tasks", "Scoring a detector", "pycocotools")
        _head_of(workload)  # a net that is no detector is refused before its data is read
        self.dataset = BoxedScenes(data, workload)
        coco = self.dataset.coco
        if not coco.annotations:
            raise BenchError(f"{data}: it has no boxes, so there is nothing to score. Give an annotated set.")
        self._head = _head_of(workload, len(coco.categories))
        self._ids = self._category_ids(workload, coco.categories)
        self.cache_key = f"detection {self._head} {self._ids} {[(p.width, p.height) for p in coco.images]}"

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task:
            return workload.card.task == "detection"
        summary = workload.summary()
        has_pictures = any(len(spec.shape) == 4 for spec in summary.inputs.values())
        is_a_detector = has_pictures and head_of(summary.outputs, 0, 0)
        return bool(is_a_detector and find_annotations(data)) or (
            has_pictures and data.suffix.lower() == ".json"
        )

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        """Returns the smallest input that holds each picture at the size that DETR's library gives it."""
        if not workload.recipe or workload.recipe.resize != "fit" or workload.is_seeded:
            return {}
        coco, folder = read_coco(data)
        sizes: list[Size] = []
        for picture in coco.images:
            with suppress(
                OSError, Image.DecompressionBombError
            ):  # such a picture is reported when it is read
                known = (picture.width, picture.height) if picture.width and picture.height else None
                sizes.append(fitted(known or _size_of(folder / picture.file_name), *workload.recipe.size))
        return (
            {HEIGHT: max(size[1] for size in sizes), WIDTH: max(size[0] for size in sizes)} if sizes else {}
        )

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if find_annotations(path) or not path.is_dir():
            return BoxedScenes(path, workload)
        return Scenes(path, workload, path, read_loose(path, False))

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        rows = np.zeros((len(batch.places), MAX_BOXES, 6))
        for row, place in enumerate(batch.places):
            own = {name: outputs[name][row].astype(np.float64) for name in self._head.outputs}
            if any(np.isnan(values).any() or np.isposinf(values).any() for values in own.values()):
                rows[row] = np.nan
                continue
            boxes = self._head.decode(own)
            corners, size = boxes.corners, np.tile(self.dataset.sizes[place], 2)
            if isinstance(self._head, Yolo):
                left, top, width, height = self.dataset.place_of(place)
                corners = ((corners - (left, top) * 2) / ((width, height) * 2)).clip(0, 1)
            corners = corners * size
            ids = np.array([self._ids.get(number, -1) for number in boxes.classes])
            found = np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2], boxes.scores, ids])[
                ids >= 0
            ]
            rows[row, : len(found)] = found
        return rows

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        truths = [self.dataset.boxes_of(place) for place in sheet.places]
        categories = sorted({box.category_id for boxes in truths for box in boxes})
        if not categories:
            return {}
        ours, theirs = (
            None if side is None else Matching(truths, side, categories)
            for side in (sheet.engine, sheet.reference)
        )
        assert ours
        return {
            name: resampled(
                partial(ours.score, overlaps=part),
                partial(theirs.score, overlaps=part) if theirs else None,
                len(truths),
            )
            for name, part in (("map", slice(None)), ("map50", slice(1)))
        }

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        coco = self.dataset.coco
        used = {box.category_id for box in coco.annotations}.difference(self._ids.values())
        if unknown := [
            category.name or str(category.id) for category in coco.categories if category.id in used
        ]:
            yield f"The net has no class for {', '.join(unknown[:8])}, so those boxes count as missed."
        if (found := scores.by_name.get("map50")) and max(found.value, found.reference or 0) < 1:
            yield "Almost no box is found. Check --preprocess, and that the categories are the net's classes."

    def _category_ids(self, workload: Workload, categories: Sequence[Category]) -> dict[int, int]:
        """Returns the data's category for each of the network's classes that the data has."""
        classes, ids = self._head.classes or len(workload.card.labels), sorted(one.id for one in categories)
        names = workload.card.classes
        named = {
            names[one.name.strip().lower()]: one.id for one in categories if one.name.strip().lower() in names
        }
        if len(named) == len(categories) or (named and any(number != own for number, own in named.items())):
            return named
        is_coco = ids == _COCO_IDS or any((one.id, one.name.lower()) == (1, "person") for one in categories)
        if classes == len(ids) or (not classes and not is_coco):
            return dict(enumerate(ids))
        if classes in (0, len(_COCO_IDS)) and set(ids) <= set(_COCO_IDS) and (is_coco or ids[-1] >= classes):
            return {number: own for number, own in enumerate(_COCO_IDS) if own in ids}
        if named or (ids[-1] < classes and (classes != len(_COCO_IDS) or ids[0] == 0)):
            return {own: own for own in ids if own < classes}
        raise BenchError(
            f"{self.dataset.path}: it lists {len(ids)} categories and the net has {classes} classes, so they "
            'cannot be paired. List all the net\'s classes under "categories", in their order.'
        )


def _head_of(workload: Workload, listed_classes: int = 0) -> Detr | Yolo:
    outputs = workload.summary().outputs
    if head := head_of(outputs, len(workload.card.labels), listed_classes):
        return head
    found = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in outputs.items())
    raise BenchError(
        f"{workload.name}: it gives {found}, which is not the head of DETR or YOLO. Name that head's tensors "
        "with --output, or score the outputs yourself with --task agreement --save-outputs DIR."
    )


def _size_of(path: Path) -> Size:
    with Image.open(path) as picture:
        return picture.size
