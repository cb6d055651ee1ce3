"""Segmentation: the mean intersection over union of the classes, at the masks' own size."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.data.items import read_loose
from bench.data.processing import library_of
from bench.data.recipe import has_channels_last
from bench.data.scenes import IGNORED, SegmentationSet, WholePictures, find_folders
from bench.data.sets import Batch, ItemSet
from bench.frontends.processors import skips_label_zero
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.metrics import mean_ratio_of, resampled
from bench.tasks.outputs import holds_indices, threshold_of, wrong_outputs
from bench.workloads.workload import Workload

_QUERY_CLASSES, _QUERY_MASKS = "class_queries_logits", "masks_queries_logits"  # as MaskFormer names them
_LOWEST = -1e30  # minus infinity would become NaN between two pixels


class Segmentation(Task):
    dataset: SegmentationSet

    def __init__(self, workload: Workload, data: Path) -> None:
        summary = workload.summary()
        if not (maps := _maps_of(workload)):
            raise wrong_outputs(workload, "and no map of classes. Name one with --output.")
        self._output, shape = maps[0], summary.outputs[maps[0]]
        self._is_channels_last = len(shape) == 4 and any(map(has_channels_last, summary.inputs.values()))
        channel_axis = 3 if self._is_channels_last else 1
        planes = 1 if len(shape) == 3 else shape[channel_axis]
        self._has_indices = holds_indices(workload, self._output)
        self._classes = (len(workload.card.labels) or IGNORED) if self._has_indices else max(2, planes)
        processor = workload.post_processor
        library = library_of(processor)
        self._library = library if library and library.segments else None
        self._has_queries = bool(self._library) and {_QUERY_CLASSES, _QUERY_MASKS} <= summary.outputs.keys()
        if self._has_queries:
            self._classes = summary.outputs[_QUERY_CLASSES][-1] - 1
        elif len(shape) == 3 and not self._has_indices and any(len(summary.outputs[m]) == 4 for m in maps):
            raise BenchError(
                f"{workload.name}: it seems to give a mask for each query or box, which only MaskFormer's "
                "processor can join. Give --preprocess that, or name a map of classes with --output."
            )
        elif planes == 1 or self._has_indices or self._is_channels_last:
            self._library = None  # it takes only a plane of scores for each class
        is_binary = planes == 1 and not (self._has_indices or self._has_queries)
        self._threshold = threshold_of(workload, self._output, is_a_map=True) if is_binary else 0.0
        if processor and skips_label_zero(processor):  # a package has the processor, and no card
            workload = replace(workload, card=replace(workload.card, skips_label_zero=True))
        self.dataset = SegmentationSet(data, workload, self._classes)

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task:
            return workload.card.task == "segmentation"
        return bool(find_folders(data) and _maps_of(workload))

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if not path.is_dir():
            raise BenchError(f"{path}: no such folder. Give {flag} a folder of pictures.")
        folders = find_folders(path)
        folder = folders[0] if folders else path
        return WholePictures(path, workload, folder, read_loose(folder, False))

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        """Returns, for each picture and class, the pixels in the intersection and in the union."""
        rows = np.full((len(batch.places), 2, self._classes), np.nan)
        for row, place in enumerate(batch.places):
            names = (_QUERY_CLASSES, _QUERY_MASKS) if self._has_queries else (self._output,)
            own = {name: outputs[name][row].astype(np.float32) for name in names}
            if all((values < np.inf).all() for values in own.values()):
                truth = self.dataset.mask_of(place)
                found = self._classes_of(own, place)[truth >= 0].clip(0, self._classes - 1)
                truth = truth[truth >= 0]
                count = partial(np.bincount, minlength=self._classes)
                shared = count(truth[found == truth])
                rows[row] = shared, count(truth) + count(found) - shared
        return rows

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        counts = sheet.mapped(np.nan_to_num)
        overlaps = counts.each(lambda rows: mean_ratio_of(rows[:, 0], rows[:, 1], if_empty=math.nan))
        return {"miou": resampled(*overlaps, len(sheet.places))}

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        if self.dataset.is_cropped:
            yield Warn.MASKS_STRETCHED()

    def _classes_of(self, outputs: Mapping[str, Array], place: int) -> Array:
        is_padded = self.dataset.is_padded(place)
        width, height = self.dataset.sizes[place]
        if self._has_queries and is_padded:
            raise BenchError("The library cannot join the masks of a padded picture. Give --resize squash.")
        if self._library and not is_padded:
            named = outputs if self._has_queries else {"logits": outputs[self._output].clip(_LOWEST)}
            return self._library.classes(named, (height, width))
        planes = outputs[self._output].clip(_LOWEST)
        if self._is_channels_last:
            planes = planes.transpose(2, 0, 1)
        return self._best_classes(planes.reshape(-1, *planes.shape[-2:]), place)

    def _best_classes(self, planes: Array, place: int) -> Array:
        """Stretches the part of the scores that the picture covers to its size, and takes the best class."""
        size, (left, top, width, height) = self.dataset.sizes[place], self.dataset.regions[place]
        down, across = np.divide(planes.shape[1:], self.dataset.sides)
        right = min((left + width) * across, planes.shape[2])
        bottom = min((top + height) * down, planes.shape[1])
        box = left * across, top * down, right, bottom
        if self._has_indices:
            return np.asarray(Image.fromarray(planes[0]).resize(size, Image.Resampling.NEAREST, box), int)
        stretched = (stretch(plane, box, size) for plane in planes)
        best, found = next(stretched), np.zeros(size[::-1], int)
        if len(planes) == 1:
            return (best > self._threshold).astype(int)
        for number, plane in enumerate(stretched, 1):
            found[plane > best] = number
            best = np.maximum(best, plane)
        return found


def _maps_of(workload: Workload) -> list[str]:
    shapes = {name: shape for name, shape in workload.summary().outputs.items() if len(shape) in (3, 4)}
    return [name for name, shape in shapes.items() if sum(size > 1 for size in shape[1:]) > 1]


def stretch(plane: Array, box: tuple[float, float, float, float], size: tuple[int, int]) -> Array:
    """Resizes a plane's part between a left, top, right and bottom to a width and height, as PyTorch does."""
    for axis, start, end, count in ((1, box[0], box[2], size[0]), (0, box[1], box[3], size[1])):
        last = plane.shape[axis] - 1
        places = (start + (np.arange(count) + 0.5) * (end - start) / count - 0.5).clip(0, last)
        before = places.astype(int)
        share = np.expand_dims(places - before, 1 - axis).astype(np.float32)
        plane = plane.take(before, axis) * (1 - share) + plane.take((before + 1).clip(0, last), axis) * share
    return plane
