"""Reads which image processor of timm, torchvision or transformers a model has, and with what settings."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, with_config

from bench.core.validation import ONE_OR_MANY, validate
from bench.frontends.base import Card
from bench.frontends.hub import optional_config

Sides = tuple[int, int]
Fields = dict[str, Any]
IMAGENET: Fields = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_OF_TIMM: Fields = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    **IMAGENET,
}
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_MAX_SIDE = 8192


@with_config(extra="forbid")
@dataclass(frozen=True)
class Processor:
    """A library's way to prepare pictures, in the form that results and packages store."""

    library: Literal["transformers", "timm", "torchvision"]
    name: str  # its class or function, or "" if a file does not say
    settings: Fields  # the keywords that it takes

    @property
    def title(self) -> str:
        return f"the {self.name or 'image processor'} of {self.library}"

    @property
    def is_installed(self) -> bool:
        return all(find_spec(module) for module in ("torch", "torchvision", self.library))

    @property
    def table(self) -> Fields:
        return dict(json.loads(json.dumps(asdict(self))))

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=self.settings | settings)


def of_timm(config: Mapping[str, Any], sides: Sides | None) -> Fields | None:
    """Returns the fields of `Preprocessing` for a `pretrained_cfg`, if the network takes pictures."""
    if sides is None:
        return None
    settings = {key: config.get(key) or usual for key, usual in _OF_TIMM.items()}
    settings["input_size"] = (settings["input_size"][0], *sides)
    return {"processor": Processor("timm", "create_transform", settings).table}


def of_transformers(config: Mapping[str, Any]) -> Processor:
    """Returns the processor that the content of a preprocessor_config.json describes."""
    named = str(next((config[key] for key in _TYPE_KEYS if config.get(key)), ""))
    name = re.sub(r"(FeatureExtractor|ImageProcessor(Fast|Pil))$", "ImageProcessor", named)
    settings = {
        key: value
        for key, value in config.items()
        if value is not None and key not in (*_TYPE_KEYS, "processor_class") and not key.startswith("_")
    }
    return Processor("transformers", name, settings)


def card_of_timm(config: Mapping[str, Any], sides: Sides | None) -> Card:
    return Card(preprocessing=of_timm(config, sides), sorts_naturally=True)


def card_of_torchvision(steps: Any, sides: Sides, family: str) -> Card:
    """`steps` is what the `transforms` of torchvision's weights returns."""
    settings = {"resize_size": steps.resize_size, "mean": steps.mean, "std": steps.std}
    settings["interpolation"] = steps.interpolation.value
    if family != "segmentation":
        settings["crop_size"] = steps.crop_size
    return Card(preprocessing={"processor": Processor("torchvision", type(steps).__name__, settings).table})


def card_of_processor(processor: Processor, sides: Sides | None) -> Card:
    return Card(
        preprocessing={"processor": processor.table} if sides else None,
        post_processor=processor,
        skips_label_zero=skips_label_zero(processor),
    )


def skips_label_zero(processor: Processor) -> bool:
    return bool(processor.settings.get("do_reduce_labels") or processor.settings.get("reduce_labels"))


def card_of_pictures(config: Fields, path: Path, sides: Sides | None) -> Card | None:
    """Returns what a configuration file says about pictures, or None if it is about something else."""
    if timm := config.get("pretrained_cfg", config if "input_size" in config else None):
        labels = [(name,) for name in config.get("label_names", ())]
        return Card(labels=labels).over(card_of_timm(_checked(timm, path) if sides else timm, sides))
    config = config.get("image_processor", config)  # as in a processor_config.json
    if "model_type" in config or not config.keys() & {"image_mean", "do_resize", *_TYPE_KEYS}:
        return None
    processor = of_transformers(_checked(config, path) if sides else config)
    if not processor.name:  # transformers then chooses the class by the model's type
        kind = optional_config(path.with_name("config.json")).get("model_type")
        processor = processor.changed(model_type=kind) if kind else processor
    return card_of_processor(processor, sides)


def _without_nulls(size: Any) -> Any:
    return {key: side for key, side in size.items() if side} if isinstance(size, dict) else size


_Positive = Annotated[float, Field(gt=0)]
_Side = Annotated[int, Field(gt=0, le=_MAX_SIDE)]
_SIZES: dict[type, Any] = {
    dict: Annotated[dict[str, _Side], BeforeValidator(_without_nulls)],
    list: list[_Side],
}
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("mean", "image_mean"), Annotated[list[float], ONE_OR_MANY]),
    **dict.fromkeys(("std", "image_std"), Annotated[list[_Positive], ONE_OR_MANY]),
    "crop_pct": Annotated[float, Field(ge=0.1)],
    "rescale_factor": _Positive,
    "max_size": _Side,
    "resample": int,
}


def _checked(config: Fields, path: Path) -> Fields:
    """Returns the configuration with its settings for pictures in their proper types."""
    checked = dict(config)
    for key, value in config.items():
        if key in ("size", "crop_size", "pad_size"):
            kind = _SIZES.get(type(value), _Side)
        else:
            kind = bool if key.startswith("do_") else _SETTINGS.get(key)
        if kind and value is not None:
            table = dict[str, kind]  # type: ignore[valid-type]
            checked |= validate(table, {key: value}, str(path), "Correct it, or download the file again.")
    for key in ("image_mean", "image_std"):
        if checked.get(key) is not None and not isinstance(config[key], list):
            checked[key] = checked[key][0]  # to transformers, a list of one means a picture of one channel
    return checked
