"""Detection: COCO's mean average precision, from pycocotools and again for resampled pictures."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bench.agent.steps.boxes import from_input_pixels, from_shares
from bench.agent.steps.items import split_outputs
from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.core.sizes import HEIGHT, WIDTH
from bench.data.coco import Box, Coco, DetectionSet, Picture, find_annotations, read_coco
from bench.data.items import Unreadable, read_loose
from bench.data.pictures import Size
from bench.data.processing import preparer_for
from bench.data.recipe import sides_of
from bench.data.scenes import WholePictures, without_pictures
from bench.data.sets import Batch, ItemSet
from bench.data.steps import POSTPROCESS, Answer, Step, StepPlan, labels_file, on_batch, on_each
from bench.frontends.base import Card
from bench.frontends.processor_steps import family_of
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.heads import Detr, Yolo, has_a_head, head_of, require_a_head
from bench.tasks.metrics import resampled
from bench.workloads.workload import Workload

_MAX_BOXES = 100  # COCO counts no more of one class in one picture
# COCO numbers its 80 classes from 1 to 90, with gaps. YOLO numbers them from 0, without.
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_SAME_ASPECT = 0.05


class Matching:
    """Pairs found boxes with true ones. pycocotools does that once, and gives the score of the set itself."""

    def __init__(self, truths: Sequence[Sequence[Box]], found: Array, categories: Sequence[int]) -> None:
        """`found` has, for each picture and box, its left, top, width, height, score and category."""
        from pycocotools.cocoeval import COCOeval

        true, ours = [], []
        for picture, (boxes, rows) in enumerate(zip(truths, found, strict=True)):
            true += [_entry(picture, box.category_id, box.bbox, iscrowd=box.iscrowd) for box in boxes]
            ours += [_entry(picture, int(r[5]), r[:4].tolist(), score=float(r[4])) for r in rows if r[4] > 0]
        count = len(truths)
        with redirect_stdout(io.StringIO()):
            run = COCOeval(_indexed(true, count, categories), _indexed(ours, count, categories), "bbox")
            run.params.areaRng, run.params.areaRngLbl = [[0, np.inf]], ["all"]
            run.params.maxDets = [_MAX_BOXES]
            run.evaluate()
            run.accumulate()
        self._precision, self._recalls = run.eval["precision"], run.params.recThrs
        self._categories = []
        for start in range(0, len(run.evalImgs), count):
            if entries := [entry for entry in run.evalImgs[start : start + count] if entry]:
                self._categories.append(_CategoryMatches(entries, count))

    def score(self, weights: Array, overlaps: slice) -> float:
        """Returns the mAP, over these of the ten thresholds, if each picture counts `weights` times."""
        if (weights == 1).all():
            precisions = self._precision[overlaps][self._precision[overlaps] > -1]
        else:
            present = [one for one in self._categories if one.truths @ weights]
            precisions = [one.precision(weights, overlaps, self._recalls) for one in present]
        return float(np.mean(precisions)) if len(precisions) else np.nan


class _CategoryMatches:
    def __init__(self, entries: list[dict[str, Any]], pictures: int) -> None:
        order = np.argsort(-np.concatenate([entry["dtScores"] for entry in entries]), kind="stable")
        self._owners = np.concatenate([np.full(len(e["dtScores"]), e["image_id"]) for e in entries])[order]
        matched = np.hstack([entry["dtMatches"] for entry in entries])[:, order] > 0
        ignored = np.hstack([entry["dtIgnore"] for entry in entries])[:, order] > 0
        self._hits, self._counted = matched & ~ignored, ~ignored
        self.truths = np.zeros(pictures)
        for entry in entries:
            self.truths[entry["image_id"]] = np.count_nonzero(entry["gtIgnore"] == 0)

    def precision(self, weights: Array, overlaps: slice, recalls: Array) -> float:
        hits = np.cumsum(self._hits[overlaps] * weights[self._owners], axis=1)
        counted = np.cumsum(self._counted[overlaps] * weights[self._owners], axis=1)
        best = np.maximum.accumulate((hits / counted.clip(1))[:, ::-1], axis=1)[:, ::-1]
        reached = hits / (self.truths @ weights)
        curves = [np.append(b, 0)[np.searchsorted(r, recalls)] for b, r in zip(best, reached, strict=True)]
        return float(np.mean(curves))


def _entry(picture: int, category: int, box: Sequence[float], **more: float) -> dict[str, Any]:
    return {"image_id": picture, "category_id": category, "bbox": list(box), "area": box[2] * box[3], **more}


def _indexed(entries: list[dict[str, Any]], pictures: int, categories: Sequence[int]) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": picture} for picture in range(pictures)],
        "categories": [{"id": category} for category in categories],
        "annotations": [{"id": number, **entry} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco


class Categories:
    """Pairs a detector's classes with a set's categories. The first may only group the others (Roboflow)."""

    def __init__(self, coco: Coco, path: Path) -> None:
        self._path = path
        self._all = sorted(coco.categories, key=lambda category: category.id)
        first, file = self._all[0], find_annotations(path)
        used = {box.category_id for box in coco.annotations}
        is_spare = first.id == 0 and 0 not in used and file is not None and file.suffix.lower() == ".json"
        is_background = first.name.strip("_ ").lower() == "background"
        has_members = any(other.supercategory == first.name for other in self._all[1:])
        is_a_group = is_spare and (is_background or has_members)
        self._real = self._all[1:] if is_a_group else self._all
        # A net with one class too few can only lack the first, if that has no boxes and the last has some.
        may_be_a_group = is_a_group or (is_spare and self._all[-1].id in used)
        # The numbers of classes that a network may have, if it was trained on these categories.
        self.counts = {len(self._all), len(self._all) - may_be_a_group}

    def ids_for(self, classes: int, labels: Sequence[Sequence[str]]) -> dict[int, int]:
        """Returns the category for each class that the data has. `classes` is 0 if the count is not known."""
        numbers = Card(labels=labels).classes
        names = [(one.name.strip().lower(), one.id) for one in self._real]
        named = {numbers[name]: own for name, own in names if name in numbers}
        if len(named) == len(self._real) or any(number != own for number, own in named.items()):
            return named
        listed, ids = [one.id for one in self._all], [one.id for one in self._real]
        if classes in self.counts:
            return dict(enumerate(listed[-classes:]))
        is_coco = ids == _COCO_IDS or any((one.id, one.name.lower()) == (1, "person") for one in self._real)
        if not classes and not is_coco:
            return dict(enumerate(ids))
        if classes in (0, len(_COCO_IDS)) and set(ids) <= set(_COCO_IDS) and (is_coco or ids[-1] >= classes):
            return {number: own for number, own in enumerate(_COCO_IDS) if own in ids}
        if named or (ids[-1] < classes and (classes != len(_COCO_IDS) or ids[0] == 0)):
            return {own: own for own in ids if own < classes}
        raise BenchError(
            f"{self._path}: it lists {len(ids)} categories and the net has {classes} classes, so they "
            'cannot be paired. List all the net\'s classes under "categories", in their order.'
        )


class Detection(Task):
    dataset: DetectionSet

    def __init__(self, workload: Workload, data: Path) -> None:
        require_extra("tasks", "Scoring a detector", "pycocotools")
        require_a_head(workload)  # a net that is no detector is refused before its data is read
        self.dataset = DetectionSet(data, workload)
        coco = self.dataset.coco
        if not coco.annotations:
            raise BenchError(f"{data}: it has no boxes, so there is nothing to score. Give an annotated set.")
        _require_whole_pictures_alone(workload, self.dataset)
        categories = Categories(coco, data)
        head = self._head = head_of(workload, self.dataset, categories.counts)
        labels = head.labels if isinstance(head, Yolo) else workload.card.labels
        self._ids = categories.ids_for(head.classes, labels if len(labels) == head.classes else ())
        self._sees_padding, self._batched = _sees_padding(workload, self.dataset, head), _batched(workload)
        sizes = [(picture.width, picture.height) for picture in coco.images]
        self.cache_key = f"boxes {head} {self._sees_padding} {self._ids} {sizes}"

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task:
            return workload.card.task == "detection"
        summary = workload.summary()
        has_pictures = any(len(spec.shape) == 4 for spec in summary.inputs.values())
        has_boxes = has_pictures and has_a_head(summary.outputs) and find_annotations(data) is not None
        return has_boxes or (has_pictures and data.suffix.lower() == ".json")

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
            with suppress(OSError, Unreadable, Image.DecompressionBombError):  # reported when it is read
                sizes.append(own_size(_size_of(picture, folder)))
        if not sizes:
            return {}
        return {HEIGHT: max(size[1] for size in sizes), WIDTH: max(size[0] for size in sizes)}

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if find_annotations(path) or not path.is_dir():
            return DetectionSet(path, workload)
        return WholePictures(path, workload, path, read_loose(path, False))

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        answers, placing = [], _placing_step(self._head, self._sees_padding)
        for row, place in enumerate(batch.places):
            found = self._head.decode({name: outputs[name][row] for name in outputs if name in self._batched})
            answers.append(placing.run(found, self.dataset.note_of(place, self.dataset.sides_in(batch))))
        return self.rows_of(batch.places, answers)

    def steps(self) -> StepPlan:
        return _box_steps(self._head, self._sees_padding, self._batched)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        require_a_head(workload)
        if workload.recipe and workload.recipe.resize == "fit":  # each picture then gets its own size
            ranges = workload.ranges
            workload = workload.with_dims(
                {name: ranges[name].most for name in (HEIGHT, WIDTH) if name in ranges}
            )
        scenes = without_pictures(workload)
        _require_whole_pictures_alone(workload, scenes)
        head = head_of(workload, scenes, ())
        scenes.is_upright = isinstance(head, Yolo)  # as Ultralytics reads them
        return scenes.steps() | _box_steps(head, _sees_padding(workload, scenes, head), _batched(workload))

    def class_names(self) -> dict[int, str]:
        names = {category.id: category.name for category in self.dataset.coco.categories}
        return {number: names[own] for number, own in self._ids.items()}

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        rows = np.zeros((len(places), self._head.most_boxes, 6))
        for row, answer in zip(rows, answers, strict=True):
            starts, ends = np.hsplit(answer["boxes"], 2)
            ids = np.array([self._ids.get(number, -1) for number in answer["classes"].tolist()])
            found = np.column_stack([starts, ends - starts, answer["scores"], ids])[ids >= 0]
            row[: len(found)] = found
            if np.isnan(answer["scores"]).any():
                row[:] = np.nan
        return rows

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        truths = [self.dataset.boxes[place] for place in sheet.places]
        categories = sorted({box.category_id for boxes in truths for box in boxes})
        if not categories:
            return {}
        ours, theirs = sheet.each(lambda found: Matching(truths, found, categories))

        def over(overlaps: slice) -> Metric:
            reference = partial(theirs.score, overlaps=overlaps) if theirs else None
            return resampled(partial(ours.score, overlaps=overlaps), reference, len(truths))

        return {"map": over(slice(None)), "map50": over(slice(1))}

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        coco, recipe = self.dataset.coco, self.dataset.applied_recipe
        used = {box.category_id for box in coco.annotations}.difference(self._ids.values())
        if unknown := [one.name or str(one.id) for one in coco.categories if one.id in used]:
            yield Warn.UNKNOWN_CATEGORIES(names=", ".join(unknown[:8]))
        if isinstance(self._head, Detr):
            yield from self._detr_warnings(self._head, sheet)
        found = scores.by_name.get("map50")
        if found and max(found.value, found.reference or 0) < 1:
            if isinstance(self._head, Detr) and self._head.processor and recipe.processor:
                yield Warn.NO_BOXES_FROM_ITS_LIBRARY()
            else:
                yield Warn.NO_BOXES()

    def _detr_warnings(self, head: Detr, sheet: Sheet) -> Iterator[Notice]:
        if head.is_inferred:
            how = "a sigmoid for each class"
            if head.has_no_object:
                how = "a softmax whose last class is no object"
            yield Warn.HEAD_INFERRED(how=how)
        sides = self.dataset.sides[::-1]
        padded = sum(map(self.dataset.is_padded, sheet.places))
        if padded and self._sees_padding and self.dataset.has_own_sizes:
            yield Warn.STILL_PADDED(count=padded)
        elif padded and self._sees_padding and not self.dataset.masks:
            yield Warn.PICTURES_PADDED(count=padded)
        aspects = np.array([np.divide(*self.dataset.sizes[place]) for place in sheet.places])
        stretched = np.count_nonzero(abs(aspects * sides[1] / sides[0] - 1) > _SAME_ASPECT)
        if stretched and self.dataset.is_stretched:
            yield Warn.PICTURES_STRETCHED(count=stretched)


def _batched(workload: Workload) -> list[str]:
    summary = workload.summary()
    return [name for name, shape in summary.outputs.items() if len(shape) > 1 and shape[0] == summary.batch]


def _sees_padding(workload: Workload, scenes: WholePictures, head: Detr | Yolo) -> bool:
    # RT-DETR takes a mask, and never reads it.
    is_blind = workload.post_processor and family_of(workload.post_processor) == "RTDetr"
    return isinstance(head, Yolo) or not scenes.masks or bool(is_blind)


def _placing_step(head: Detr | Yolo, sees_padding: bool) -> Step:
    if isinstance(head, Yolo):
        return on_each(POSTPROCESS, from_input_pixels)
    return on_each(POSTPROCESS, from_shares, of_padding_too=sees_padding)


def _box_steps(head: Detr | Yolo, sees_padding: bool, batched: list[str]) -> StepPlan:
    """A library's processor may read any of the outputs that are `batched`."""
    step = head.step()
    split = on_batch(POSTPROCESS, split_outputs, names=batched if step.setup else head.outputs)
    files = labels_file(head.labels) if isinstance(head, Yolo) else {}
    return StepPlan(after=[split, step, _placing_step(head, sees_padding)], files=files)


def _require_whole_pictures_alone(workload: Workload, scenes: WholePictures) -> None:
    if scenes.is_cropped:
        raise BenchError(
            f"{workload.name}: its processor crops pictures, which loses boxes. Give --resize squash."
        )
    fed = {scenes.input_name, *scenes.masks, *workload.given}
    if others := [name for name in workload.summary().inputs if name not in fed]:
        raise BenchError(
            f'{workload.name}: the data has no values for its input "{others[0]}". Give them with --input.'
        )


def _size_of(picture: Picture, folder: Path) -> Size:
    if picture.width and picture.height:
        return picture.width, picture.height
    with Image.open(folder / picture.file_name) as opened:
        return opened.size
