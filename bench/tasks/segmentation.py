"""Segmentation: the mean intersection over union of the classes, at the masks' own size."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto
from PIL import Image

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.data.folders import read_loose
from bench.data.masks import IGNORED, MaskedScenes, find_folders
from bench.data.processing import library_of
from bench.data.recipe import has_channels_last
from bench.data.resizing import stretch
from bench.data.scenes import Scenes
from bench.data.sets import Batch, ItemSet
from bench.frontends.processors import skips_label_zero
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.metrics import resampled
from bench.workloads.workload import Workload

_QUERY_CLASSES, _QUERY_MASKS = "class_queries_logits", "masks_queries_logits"  # as MaskFormer names them
_LOWEST = -1e30  # minus infinity would become NaN between two pixels
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


class Segmentation(Task):
    dataset: MaskedScenes

    def __init__(self, workload: Workload, data: Path) -> None:
        summary = workload.summary()
        if not (maps := _maps_of(workload)):
            found = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in summary.outputs.items())
            raise BenchError(
                f"{workload.name}: it gives {found}, and no map of classes. Name one with --output."
            )
        self._output, shape = maps[0], summary.outputs[maps[0]]
        self._is_channels_last = len(shape) == 4 and any(map(has_channels_last, summary.inputs.values()))
        planes = 1 if len(shape) == 3 else shape[3 if self._is_channels_last else 1]
        ending = workload.frontend.graph(None).skeleton.graph
        element = next(
            value.type.tensor_type.elem_type for value in ending.output if value.name == self._output
        )
        self._has_indices = self._output in summary.index_outputs or element not in _FLOATS
        is_a_share = any(node.op_type == "Sigmoid" for node in ending.node[-2:])
        self._threshold = 0.5 if is_a_share else 0.0
        self._classes = (len(workload.card.labels) or IGNORED) if self._has_indices else max(2, planes)
        processor = workload.post_processor
        library = library_of(processor)
        self._library = library if library and library.segments else None
        self._has_queries = bool(self._library) and {_QUERY_CLASSES, _QUERY_MASKS} <= summary.outputs.keys()
        if self._has_queries:
            self._classes = summary.outputs[_QUERY_CLASSES][-1] - 1
        elif (
            len(shape) == 3
            and not self._has_indices
            and any(len(summary.outputs[name]) == 4 for name in maps)
        ):
            raise BenchError(
                f"{workload.name}: it seems to give a mask for each query or box, which only MaskFormer's "
                "processor can join. Give --preprocess that, or name a map of classes with --output."
            )
        elif planes == 1 or self._has_indices or self._is_channels_last:
            self._library = None  # it takes only a plane of scores for each class
        if processor and skips_label_zero(processor):  # a package has the processor, and no card
            workload = replace(workload, card=replace(workload.card, skips_label_zero=True))
        self.dataset = MaskedScenes(data, workload, self._classes)

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task:
            return workload.card.task == "segmentation"
        return bool(find_folders(data) and _maps_of(workload))

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        if not path.is_dir():
            raise BenchError(f"{path}: no such folder. Give {flag} a folder of pictures.")
        folder = (find_folders(path) or (path,))[0]
        return Scenes(path, workload, folder, read_loose(folder, False))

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
                shared, *sizes = (
                    np.bincount(part, minlength=self._classes)
                    for part in (truth[found == truth], truth, found)
                )
                rows[row] = shared, sum(sizes) - shared
        return rows

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        theirs = None if sheet.reference is None else _mean_overlap(sheet.reference)
        return {"miou": resampled(_mean_overlap(sheet.engine), theirs, len(sheet.places))}

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[str]:
        if self.dataset.is_cropped:
            yield (
                "The net's own processor crops each picture, and its library stretches the answer over the "
                "whole of it. This score does the same. With --resize squash, the net sees whole pictures."
            )

    def _classes_of(self, outputs: Mapping[str, Array], place: int) -> Array:
        is_padded = self.dataset.place_of(place)[2:] != self.dataset.sides[::-1]
        width, height = self.dataset.sizes[place]
        if self._has_queries and is_padded:
            raise BenchError("The library cannot join the masks of a padded picture. Give --resize squash.")
        if self._library and not is_padded:
            named = outputs if self._has_queries else {"logits": outputs[self._output].clip(_LOWEST)}
            return self._library.classes(named, (height, width))
        planes = outputs[self._output].clip(_LOWEST)
        planes = (
            planes.transpose(2, 0, 1) if self._is_channels_last else planes.reshape(-1, *planes.shape[-2:])
        )
        return self._best_classes(planes, place)

    def _best_classes(self, planes: Array, place: int) -> Array:
        """Stretches the part of the scores that the picture covers to its size, and takes the best class."""
        size, (left, top, width, height) = self.dataset.sizes[place], self.dataset.place_of(place)
        down, across = np.divide(planes.shape[1:], self.dataset.sides)
        box = (
            left * across,
            top * down,
            min((left + width) * across, planes.shape[2]),
            min((top + height) * down, planes.shape[1]),
        )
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
    outputs = workload.summary().outputs.items()
    return [
        name for name, shape in outputs if len(shape) in (3, 4) and sum(size > 1 for size in shape[1:]) > 1
    ]


def _mean_overlap(rows: Array) -> Callable[[Array], float]:
    def score(weights: Array) -> float:
        shared, union = np.tensordot(weights, np.nan_to_num(rows), 1)
        return float(np.mean(shared[union > 0] / union[union > 0])) if union.any() else math.nan

    return score
