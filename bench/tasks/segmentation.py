"""Segmentation: the mean intersection over union of the classes, at the masks' own size."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from onnx import TensorProto
from PIL import Image

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.data.folders import read_loose
from bench.data.masks import IGNORED, MaskedScenes, find_folders
from bench.data.recipe import has_channels_last
from bench.data.scenes import Scenes
from bench.data.sets import Batch, ItemSet
from bench.results.schema import Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.metrics import resampled
from bench.workloads.workload import Workload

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
            planes = outputs[self._output][row].astype(np.float32)
            planes = (
                planes.transpose(2, 0, 1)
                if self._is_channels_last
                else planes.reshape(-1, *planes.shape[-2:])
            )
            if (planes < np.inf).all():
                truth = self.dataset.mask_of(place)
                found, truth = (
                    self._classes_of(planes, place)[truth >= 0].clip(0, self._classes - 1),
                    truth[truth >= 0],
                )
                shared, *sizes = (
                    np.bincount(part, minlength=self._classes)
                    for part in (truth[found == truth], truth, found)
                )
                rows[row] = shared, sum(sizes) - shared
        return rows

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        theirs = None if sheet.reference is None else _mean_overlap(sheet.reference)
        return {"miou": resampled(_mean_overlap(sheet.engine), theirs, len(sheet.places))}

    def _classes_of(self, planes: Array, place: int) -> Array:
        """Stretches the part of the scores that the picture covers to its size, and takes the best class."""
        size, (left, top, width, height) = self.dataset.sizes[place], self.dataset.place_of(place)
        down, across = np.divide(planes.shape[1:], self.dataset.sides)
        box = (
            left * across,
            top * down,
            min((left + width) * across, planes.shape[2]),
            min((top + height) * down, planes.shape[1]),
        )
        how = Image.Resampling.NEAREST if self._has_indices else Image.Resampling.BILINEAR
        stretched = (
            np.asarray(Image.fromarray(plane).resize(size, how, box)) for plane in planes.clip(-1e30)
        )
        best, found = next(stretched), np.zeros(size[::-1], int)
        if len(planes) == 1:
            return (best if self._has_indices else best > self._threshold).astype(int)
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
