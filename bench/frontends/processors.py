"""Reads how timm and Hugging Face prepare a model's pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from bench.core.validation import ONE_OR_MANY, validate
from bench.frontends.card import Card

Sides = tuple[int, int]
Fields = dict[str, Any]
IMAGENET: Fields = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_CONVNEXT_SQUASHES_FROM = 384


def normalizing(mean: Sequence[float], std: Sequence[float], white: float = 255) -> Fields:
    """Returns the preprocessing for a mean and deviation that apply once pixels are divided by `white`."""
    shifts = [round(white * value, 6) for value in mean]
    return {"channels": "RGB", "mean": shifts, "scale": 1 / white, "std": list(std)}


def cropping(sides: Sides, share: float, interpolation: str) -> Fields:
    """Returns the resizing after which the centre crop, of `sides`, takes this share of the shorter side."""
    size = [int(side / share) for side in sides]
    kind = "short-side" if sides[0] == sides[1] else "squash"
    return {"resize": kind, "size": size, "interpolation": interpolation, "crop_rounding": "nearest"}


def of_timm(config: Mapping[str, Any], sides: Sides) -> Fields:
    fields = cropping(sides, config.get("crop_pct") or 0.875, config.get("interpolation", "bicubic"))
    fields |= {"resize": "squash"} if config.get("crop_mode") == "squash" else {}
    return fields | normalizing(*(config.get(key, usual) for key, usual in IMAGENET.items()))


def of_processor(config: Mapping[str, Any], sides: Sides) -> Fields:
    """Returns what an image processor does, scaled to an input of these sides."""
    size, crop = (_sizes(config.get(key)) for key in ("size", "crop_size"))
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    share, is_cropped = config.get("crop_pct") or 1, bool(crop and config.get("do_center_crop", True))
    fields: Fields = {"resize": "squash", "size": list(sides)}
    if "longest_edge" in size or "max_size" in config:
        shortest, longest = (
            size.get("shortest_edge", max(sides)),
            size.get("longest_edge", config.get("max_size")),
        )
        fields = {"resize": "fit", "size": [shortest, longest or max(sides)]}
    elif is_cropped:
        shortest = size.get("shortest_edge") or size["height"]
        fields = cropping(sides, 1, "") | {"size": [side * shortest // min(crop.values()) for side in sides]}
        fields |= {} if "shortest_edge" in size else {"resize": "squash"}
    elif "shortest_edge" in size and share < 1 and size["shortest_edge"] < _CONVNEXT_SQUASHES_FROM:
        fields = cropping(sides, share, "")
    fields |= {"interpolation": _FILTERS.get(config.get("resample", 2), "bilinear"), "crop_rounding": "down"}
    white = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    is_normalized = config.get("do_normalize", "MobileViT" not in kind)
    mean, std = (config.get("image_mean", 0.5), config.get("image_std", 0.5)) if is_normalized else (0, 1)
    mean, std = (one if isinstance(one, list | tuple) else [one] for one in (mean, std))
    fields |= normalizing(mean, std, white)
    return fields | ({"channels": "BGR"} if config.get("do_flip_channel_order") else {})


def _sizes(size: Any) -> dict[str, int]:
    if isinstance(size, int | float | str):
        size = {"shortest_edge": size}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=False))
    return {key: value for key, value in dict(size or {}).items() if value}


_Positive = Annotated[float, Field(gt=0)]
_SETTINGS: dict[tuple[str, ...], Any] = {
    ("mean", "image_mean"): Annotated[list[float], ONE_OR_MANY],
    ("std", "image_std"): Annotated[list[_Positive], ONE_OR_MANY],
    ("crop_pct", "rescale_factor"): _Positive,
    ("size", "crop_size"): Annotated[dict[str, Annotated[int, Field(gt=0)]], BeforeValidator(_sizes)],
    ("max_size", "resample"): int,
    ("do_center_crop", "do_rescale", "do_normalize", "do_flip_channel_order", "do_reduce_labels"): bool,
}


def _checked(config: Fields, path: Path) -> Fields:
    """Returns the configuration with its settings for pictures in their proper types."""
    for keys, kind in _SETTINGS.items():
        given = {key: config[key] for key in keys if config.get(key) is not None}
        table = dict[str, kind]  # type: ignore[valid-type]
        config = config | validate(table, given, str(path), "Correct it, or download the file again.")
    return config


def card_of_pictures(config: Fields, path: Path, sides: Sides | None) -> Card | None:
    """Returns what a configuration file says about pictures, or None if it is about something else."""
    timm = config.get("pretrained_cfg", config if "input_size" in config else None)
    if timm:
        labels = [(name,) for name in config.get("label_names", ())]
        return Card(labels=labels, preprocessing=sides and of_timm(_checked(timm, path), sides))
    if config.keys() & {"image_mean", "image_processor_type", "feature_extractor_type", "do_resize"}:
        config = _checked(config, path)
        skips = bool(config.get("do_reduce_labels") or config.get("reduce_labels"))
        return Card(preprocessing=sides and of_processor(config, sides), skips_label_zero=skips)
    return None


def card_of_timm(config: Mapping[str, Any], sides: Sides | None) -> Card:
    return Card(preprocessing=sides and of_timm(config, sides))


def card_of_torchvision(steps: Any, sides: Sides, family: str) -> Card:
    """`steps` is what the `transforms` of torchvision's weights returns."""
    crop = getattr(steps, "crop_size", steps.resize_size)
    fields = cropping(sides, 1, steps.interpolation.value) | normalizing(steps.mean, steps.std)
    resized = (steps.resize_size[0], steps.resize_size[-1])
    fields["size"] = [
        side * whole // part for side, whole, part in zip(sides, resized, (crop[0], crop[-1]), strict=True)
    ]
    is_squashed = family == "segmentation" or len(steps.resize_size) > 1
    return Card(preprocessing=fields | ({"resize": "squash"} if is_squashed else {}))
