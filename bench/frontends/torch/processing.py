"""Calls the image processors of timm, torchvision and transformers, and the post-processing of the last."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from bench.agent.steps.processors import image_processor, post_processed, timm_transform
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.frontends.processors import Processor, Sides, of_transformers
from bench.frontends.torch.network import explained

_PRESETS = ("ImageClassification", "SemanticSegmentation", "VideoClassification")


class Running:
    """A library's own object, built from the settings that are recorded."""

    def __init__(self, processor: Processor) -> None:
        build = {"timm": _of_timm, "torchvision": _of_torchvision, "transformers": _of_transformers}
        with explained(f"Loading {processor.title} fails", "Give --preprocess a preset."):
            self._object = build[processor.library](processor)
            is_of_transformers = processor.library == "transformers"
            self.processor = description_of(self._object) if is_of_transformers else processor
        self.detects = hasattr(self._object, "post_process_object_detection")
        self.segments = hasattr(self._object, "post_process_semantic_segmentation")

    def prepare(self, picture: Image.Image, **settings: Any) -> tuple[Array, Sides]:
        """Returns the planes of a picture, and the height and width of the part that is not padding."""
        mask = None
        if self.processor.library == "transformers":
            made = self._object(picture, return_tensors="pt", **settings)
            tensor, mask = made["pixel_values"], made.get("pixel_mask")
        elif self.processor.name == "VideoClassification":
            tensor = self._object(torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None])[:, 0]
        else:
            tensor = self._object(picture)
        planes: Array = np.asarray(tensor)
        if planes.shape[-3:-2] not in ((1,), (3,)) or np.prod(planes.shape[:-3]) != 1:
            raise ValueError("it cuts a picture into patches or tiles")
        planes = planes.reshape(planes.shape[-3:])
        if mask is None:
            return planes, (len(planes[0]), len(planes[0, 0]))
        covered = np.asarray(mask).reshape(planes.shape[1:])
        return planes, (int(covered.any(axis=1).sum()), int(covered.any(axis=0).sum()))

    def boxes(self, outputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        """Returns the corners, as shares of the picture, the scores and the classes of one item's boxes."""
        found = self._read("post_process_object_detection", outputs, threshold=0.0, target_sizes=[(1, 1)])
        return found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy()

    def classes(self, outputs: Mapping[str, Array], sides: Sides) -> Array:
        """Returns the class of each pixel of one item."""
        return np.asarray(self._read("post_process_semantic_segmentation", outputs, target_sizes=[sides]))

    def _read(self, method: str, outputs: Mapping[str, Array], **settings: Any) -> Any:
        with explained(f"The outputs do not suit {self.processor.title}", "Check --output."):
            return post_processed(getattr(self._object, method), outputs, **settings)


def running(processor: Processor) -> Running:
    return _running(json.dumps(processor.table))


@lru_cache(maxsize=16)
def _running(table: str) -> Running:
    return Running(Processor(**json.loads(table)))


def description_of(processor: Any) -> Processor:
    """Returns the class and all the settings of an image processor of transformers."""
    return of_transformers(json.loads(processor.to_json_string()))


def _of_timm(processor: Processor) -> Any:
    return timm_transform(processor.settings)


def _of_torchvision(processor: Processor) -> Any:
    from torchvision.transforms import InterpolationMode, _presets

    if processor.name not in _PRESETS:
        raise BenchError(f'torchvision has no preset "{processor.name}". Choose from {", ".join(_PRESETS)}.')
    settings = processor.settings | {"interpolation": InterpolationMode(processor.settings["interpolation"])}
    preset = getattr(_presets, processor.name)(**settings)
    # Its constructor takes only the side of a square, while its steps take any size.
    vars(preset).update({key: size for key, size in settings.items() if key.endswith("_size")})
    return preset


def _of_transformers(processor: Processor) -> Any:
    return image_processor(processor.name, processor.settings)
