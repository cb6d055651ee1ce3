"""Detection: COCO's mean average precision."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.graph import Array
from bench.core.sizes import HEIGHT, WIDTH
from bench.data.coco import BoxedScenes, find_annotations, read_coco
from bench.data.folders import read_loose
from bench.data.pictures import Place, Size, Unreadable
from bench.data.processing import preparer_for
from bench.data.recipe import sides_of
from bench.data.scenes import Scenes
from bench.data.sets import Batch, ItemSet
from bench.frontends.processor_steps import family_of
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.categories import Categories
from bench.tasks.head_choice import has_a_head, head_of, require_a_head
from bench.tasks.heads import Detr, Yolo
from bench.tasks.metrics import resampled
from bench.tasks.precision_recall import Matching
from bench.workloads.workload import Workload

_SAME_ASPECT = 0.05


class Detection(Task):
    dataset: BoxedScenes

    def __init__(self, workload: Workload, data: Path) -> None:
        require_extra("tasks", "Scoring a detector", "pycocotools")
        require_a_head(workload)  # a net that is no detector is refused before its data is read
        self.dataset = BoxedScenes(data, workload)
        coco = self.dataset.coco
        if not coco.annotations:
            raise BenchError(f"{data}: it has no boxes, so there is nothing to score. Give an annotated set.")
        _require_whole_pictures_alone(workload, self.dataset)
        categories = Categories(coco, data)
        head = self._head = head_of(workload, self.dataset, categories.counts)
        labels = head.labels if isinstance(head, Yolo) else workload.card.labels
        self._ids = categories.ids_for(head.classes, labels if len(labels) == head.classes else ())
        # RT-DETR takes a mask, and never reads it.
        is_blind = workload.post_processor and family_of(workload.post_processor) == "RTDetr"
        self._sees_padding = isinstance(head, Yolo) or not self.dataset.masks or bool(is_blind)
        summary = workload.summary()
        self._batched = {
            name for name, shape in summary.outputs.items() if len(shape) > 1 and shape[0] == summary.batch
        }
        sizes = [(picture.width, picture.height) for picture in coco.images]
        self.cache_key = f"boxes {head} {self._sees_padding} {self._ids} {sizes}"

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task:
            return workload.card.task == "detection"
        summary = workload.summary()
        has_pictures = any(len(spec.shape) == 4 for spec in summary.inputs.values())
        is_a_detector = has_pictures and has_a_head(summary.outputs)
        return bool(is_a_detector and find_annotations(data)) or (
            has_pictures and data.suffix.lower() == ".json"
        )

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        """Returns the smallest input that holds each picture at the size that its preprocessing gives it."""
        spec = next(filter(sides_of, workload.summary().inputs.values()), None)
        if not (spec and workload.recipe) or workload.is_seeded:
            return {}
        if workload.recipe.has_steps and workload.recipe.resize != "fit":
            return {}
        # Our steps are quicker than the library, and are there only if they agree with it.
        recipe = workload.recipe.steps if workload.recipe.has_steps else workload.recipe
        preparer = preparer_for(workload.name, spec.batch_first(), recipe, workload.mean_image)
        if not preparer.has_own_sizes:
            return {}
        coco, folder = read_coco(data)
        sizes: list[Size] = []
        own_size = cache(preparer.own_size)
        for picture in coco.images:
            with suppress(
                OSError, Unreadable, Image.DecompressionBombError
            ):  # it is reported when it is read
                known = (picture.width, picture.height) if picture.width and picture.height else None
                sizes.append(own_size(known or _size_of(folder / picture.file_name)))
        return (
            {HEIGHT: max(size[1] for size in sizes), WIDTH: max(size[0] for size in sizes)} if sizes else {}
        )

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if find_annotations(path) or not path.is_dir():
            return BoxedScenes(path, workload)
        return Scenes(path, workload, path, read_loose(path, False))

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        rows = np.zeros((len(batch.places), self._head.most_boxes, 6))
        for row, place in enumerate(batch.places):
            own = {name: outputs[name][row].astype(np.float64) for name in outputs if name in self._batched}
            if any(np.isnan(own[name]).any() or np.isposinf(own[name]).any() for name in self._head.outputs):
                rows[row] = np.nan
                continue
            boxes = self._head.decode(own)
            corners = self._as_shares(boxes.corners, self.dataset.place_of(place)) * np.tile(
                self.dataset.sizes[place], 2
            )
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
        yield from self._notes_on_the_head(sheet)
        if (found := scores.by_name.get("map50")) and max(found.value, found.reference or 0) < 1:
            if isinstance(self._head, Detr) and self._head.processor and self.dataset.recipe.processor:
                yield "Almost no box is found. The weights may be untrained, or for other categories."
            else:
                yield (
                    "Almost no box is found. The net may have a head that bench does not know, need another "
                    "--preprocess, or have other classes than these categories."
                )

    def _notes_on_the_head(self, sheet: Sheet) -> Iterator[str]:
        if not isinstance(head := self._head, Detr):
            return
        if head.is_inferred:
            how = (
                "a softmax whose last class is no object"
                if head.has_no_object
                else "a sigmoid for each class"
            )
            yield (
                f"Nothing that came with the net says how to read its scores, so bench inferred {how}. "
                "With the model's folder or hf:REPO, --preprocess settles that."
            )
        sides = self.dataset.sides[::-1]
        padded = sum(self.dataset.place_of(place)[2:] != sides for place in sheet.places)
        if padded and self._sees_padding and not self.dataset.masks:
            yield (
                f"An engine has one input size, so bench padded {padded:,} of the pictures. The net takes no "
                "mask and sees that padding, which lowers its score. --resize squash usually costs less."
            )
        aspects = np.array([np.divide(*self.dataset.sizes[place]) for place in sheet.places])
        stretched = np.count_nonzero(abs(aspects * sides[1] / sides[0] - 1) > _SAME_ASPECT)
        if stretched and self.dataset.is_stretched:
            yield (
                f"An engine has one input size and this net takes no mask, so bench stretched {stretched:,} "
                "of the pictures. It may score lower than in its library, which gives each its own size."
            )

    def _as_shares(self, corners: Array, place: Place) -> Array:
        """Returns a head's corners as shares of the picture's width and height."""
        if not self._sees_padding:
            return corners
        pixels = corners if isinstance(self._head, Yolo) else corners * np.tile(self.dataset.sides[::-1], 2)
        shares: Array = (pixels - (place.left, place.top) * 2) / ((place.width, place.height) * 2)
        return shares.clip(0, 1) if isinstance(self._head, Yolo) else shares  # each as its library does


def _require_whole_pictures_alone(workload: Workload, scenes: Scenes) -> None:
    if scenes.is_cropped:
        raise BenchError(
            f"{workload.name}: its processor crops pictures, which loses boxes. Give --resize squash."
        )
    fed = {scenes.input_name, *scenes.masks, *workload.given}
    if others := [name for name in workload.summary().inputs if name not in fed]:
        raise BenchError(
            f'{workload.name}: the data has no values for its input "{others[0]}". Give them with --input.'
        )


def _size_of(path: Path) -> Size:
    with Image.open(path) as picture:
        return picture.size
