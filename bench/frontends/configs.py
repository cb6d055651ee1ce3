"""Translates the configuration files of timm and Hugging Face into preprocessing and labels.

These are plain JSON, so an ONNX file can use them without PyTorch.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from bench.core.errors import BenchError
from bench.core.files import MIB, read_json
from bench.core.validation import ONE_OR_MANY, validate
from bench.frontends.card import Card
from bench.frontends.tokenizing import Tokenizer

Sides = tuple[int, int]
Fields = dict[str, Any]
IMAGENET: Fields = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_CONVNEXT_SQUASHES_FROM = 384
_TASKS = {
    "ForImageClassification": "classification",
    "ForSequenceClassification": "text-classification",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "Model": "embedding",
}


def read_config(path: Path) -> Fields:
    config = read_json(path, "configuration file", 64 * MIB, "Download or save it again.")
    if not isinstance(config, dict):
        raise BenchError(f"{path}: this is not a configuration of timm or Hugging Face. Check the path.")
    return config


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


def card_of_model(config: Mapping[str, Any]) -> Card:
    """Returns the task and the labels that a Hugging Face config.json gives."""
    kind = "".join(config.get("architectures") or ())
    task = next(
        (task for ending, task in _TASKS.items() if kind.removesuffix("WithTeacher").endswith(ending)), None
    )
    names = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    listed = [names.get(number, "") for number in range(len(names))]
    return Card(None if "LMHead" in kind else task, [(name, name.partition(",")[0]) for name in listed])


def card_of_files(files: Mapping[str, Path], sides: Sides | None) -> Card:
    """Reads the configuration files of a saved model, which are given by their usual names."""
    card = Card()
    for name, path in files.items():
        if name == "tokenizer.json":
            card = Card(tokenizer=partial(Tokenizer.read, path), tokenizer_file=path).over(card)
            continue
        try:
            card = _card_of(path, sides).over(card)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BenchError(f"{path}: a setting has the wrong form ({error!r}). Save it again.") from None
    return card


def _card_of(path: Path, sides: Sides | None) -> Card:
    config = read_config(path)
    timm = config.get("pretrained_cfg", config if "input_size" in config else None)
    if timm:
        labels = [(name,) for name in config.get("label_names", ())]
        return Card(labels=labels, preprocessing=sides and of_timm(_checked(timm, path), sides))
    if config.keys() & {"image_mean", "image_processor_type", "feature_extractor_type", "do_resize"}:
        config = _checked(config, path)
        skips = bool(config.get("do_reduce_labels") or config.get("reduce_labels"))
        return Card(preprocessing=sides and of_processor(config, sides), skips_label_zero=skips)
    return card_of_model(config)
