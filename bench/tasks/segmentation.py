"""Segmentation: the mean intersection over union of the classes, at the masks' own size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bench.agent.steps import masks
from bench.agent.steps.items import split_outputs
from bench.agent.steps.processors import mask_by_processor
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.data.items import read_loose
from bench.data.picture_steps import processor_setup
from bench.data.pictures import PADDED
from bench.data.processing import library_of
from bench.data.recipe import has_channels_last
from bench.data.scenes import IGNORED, SegmentationSet, WholePictures, find_folders, without_pictures
from bench.data.sets import Batch, ItemSet
from bench.data.steps import POSTPROCESS, Answer, Step, StepPlan, on_batch, on_each
from bench.frontends.processor_steps import SEGMENTERS, family_of
from bench.frontends.processors import skips_label_zero
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet, Task
from bench.tasks.metrics import mean_ratio_of, resampled
from bench.tasks.outputs import holds_indices, threshold_of, wrong_outputs
from bench.workloads.workload import Workload

_QUERY_CLASSES, _QUERY_MASKS = "class_queries_logits", "masks_queries_logits"  # as MaskFormer names them
_QUERY_OUTPUTS = _QUERY_CLASSES, _QUERY_MASKS


class _MapHead:
    """Knows which output gives the classes of the pixels, and how."""

    def __init__(self, workload: Workload) -> None:
        summary = workload.summary()
        if not (maps := _maps_of(workload)):
            raise wrong_outputs(workload, "and no map of classes. Name one with --output.")
        self.output, shape = maps[0], summary.outputs[maps[0]]
        self._is_channels_last = len(shape) == 4 and any(map(has_channels_last, summary.inputs.values()))
        channel_axis = 3 if self._is_channels_last else 1
        planes = 1 if len(shape) == 3 else shape[channel_axis]
        self._has_indices = holds_indices(workload, self.output)
        self.classes = (len(workload.card.labels) or IGNORED) if self._has_indices else max(2, planes)
        processor = workload.post_processor
        library = library_of(processor)
        self.library = library if library and library.segments else None
        self.has_queries = bool(self.library) and {*_QUERY_OUTPUTS} <= summary.outputs.keys()
        if self.has_queries:
            self.classes = summary.outputs[_QUERY_CLASSES][-1] - 1
        elif len(shape) == 3 and not self._has_indices and any(len(summary.outputs[m]) == 4 for m in maps):
            raise BenchError(
                f"{workload.name}: it seems to give a mask for each query or box, which only MaskFormer's "
                "processor can join. Give --preprocess that, or name a map of classes with --output."
            )
        elif planes == 1 or self._has_indices or self._is_channels_last:
            self.library = None  # it takes only a plane of scores for each class
        is_binary = planes == 1 and not (self._has_indices or self.has_queries)
        self._threshold = threshold_of(workload, self.output, is_a_map=True) if is_binary else 0.0
        # The output for each name that the library reads.
        self.names = {name: name for name in _QUERY_OUTPUTS} if self.has_queries else {"logits": self.output}

    def own_step(self, is_padded: bool) -> Step:
        """Returns the step that makes a mask without the library."""
        if self.has_queries:
            raise BenchError("The library cannot join the masks of a padded picture. Give --resize squash.")
        settings = {"output": self.output, "channels_last": self._is_channels_last, "padded": is_padded}
        if self._has_indices:
            return on_each(POSTPROCESS, masks.mask_of_indices, **settings)
        step = on_each(POSTPROCESS, masks.mask_of_scores, **settings, threshold=self._threshold)
        opencv = on_each(POSTPROCESS, masks.mask_of_scores_with_opencv, **step.settings)
        return step if is_padded else step.or_faster(opencv.needing("cv2"))

    def steps(self, scenes: WholePictures) -> StepPlan:
        is_padded = scenes.applied_recipe.resize in PADDED
        processor = self.library.processor if self.library else None
        if processor and not is_padded and (self.has_queries or family_of(processor) not in SEGMENTERS):
            setup, modules = processor_setup(processor)
            step = on_each(POSTPROCESS, mask_by_processor, processor=setup, names=self.names).needing(
                *modules
            )
        else:
            step = self.own_step(is_padded)
        return StepPlan(after=[on_batch(POSTPROCESS, split_outputs, names=list(self.names.values())), step])


class Segmentation(Task):
    dataset: SegmentationSet

    def __init__(self, workload: Workload, data: Path) -> None:
        self._head = _MapHead(workload)
        processor = workload.post_processor
        if processor and skips_label_zero(processor):  # a package has the processor, and no card
            workload = replace(workload, card=replace(workload.card, skips_label_zero=True))
        self.dataset = SegmentationSet(data, workload, self._head.classes)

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
        rows = []
        for row, place in enumerate(batch.places):
            own = {name: outputs[name][row] for name in self._head.names.values()}
            rows.append(self._overlaps(place, self._mask_of(own, place)))
        return np.array(rows)

    def steps(self) -> StepPlan:
        return self._head.steps(self.dataset)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        head, scenes = _MapHead(workload), without_pictures(workload)
        return scenes.steps() | head.steps(scenes)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        return np.array(
            [self._overlaps(place, own["mask"]) for place, own in zip(places, answers, strict=True)]
        )

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        counts = sheet.mapped(np.nan_to_num)
        overlaps = counts.each(lambda rows: mean_ratio_of(rows[:, 0], rows[:, 1], if_empty=math.nan))
        return {"miou": resampled(*overlaps, len(sheet.places))}

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        if self.dataset.is_cropped:
            yield Warn.MASKS_STRETCHED()

    def _mask_of(self, outputs: Mapping[str, Array], place: int) -> Array:
        head, note = self._head, self.dataset.note_of(place, self.dataset.sides)
        is_padded = note["region"][2:] != note["input"]
        if not head.library or is_padded:
            return np.asarray(head.own_step(is_padded).run(outputs, note)["mask"])
        named = {
            own: outputs[name].astype(np.float32).clip(masks.LOWEST_SCORE) for own, name in head.names.items()
        }
        if not all((values < np.inf).all() for values in named.values()):
            return np.asarray(masks.no_mask(note)["mask"])
        return head.library.classes(named, note["size"][::-1])

    def _overlaps(self, place: int, mask: Array) -> Array:
        """Returns, for each class, the pixels in the intersection and in the union."""
        classes = self._head.classes
        if mask.min() < 0:
            return np.full((2, classes), np.nan)
        truth = self.dataset.mask_of(place)
        found, truth = mask[truth >= 0].astype(int).clip(0, classes - 1), truth[truth >= 0]
        count = partial(np.bincount, minlength=classes)
        shared = count(truth[found == truth])
        return np.array([shared, count(truth) + count(found) - shared], float)


def _maps_of(workload: Workload) -> list[str]:
    shapes = {name: shape for name, shape in workload.summary().outputs.items() if len(shape) in (3, 4)}
    return [name for name, shape in shapes.items() if sum(size > 1 for size in shape[1:]) > 1]
