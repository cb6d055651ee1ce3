"""Defines a workload's preprocessing, applies the user's changes to it, and reads mean files."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, with_config

from bench.core.errors import BenchError
from bench.core.files import MIB, require_file
from bench.core.graph import Array
from bench.core.net import Input
from bench.core.notices import Notice, Warn
from bench.core.validation import IN_LOWER_CASE, IN_UPPER_CASE, ONE_OR_MANY, validate
from bench.frontends.caffe.weights import read_binaryproto
from bench.frontends.processor_steps import CLIP, cropping, normalizing
from bench.frontends.processors import IMAGENET, Processor, Sides

CHANNEL_COUNTS = (1, 3)
MAX_MEAN_BYTES = 256 * MIB
Changes = Mapping[str, Any]  # keyed by flag name; each value is text or already parsed
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
OWN_STEPS = "give the steps yourself, as in --preprocess imagenet --size 256"
_ADDED_FIELDS = ("fill", "multiple", "processor")  # a result leaves these out where they do nothing
# Each gives the fields of `Preprocessing` for an input of the given height and width.
PRESETS: dict[str, Callable[[Sides], Changes]] = {
    "imagenet": lambda sides: cropping(sides, 0.875, "bilinear") | normalizing(**IMAGENET),
    "inception": lambda sides: cropping(sides, 0.875, "bilinear") | normalizing([0.5], [0.5]),
    "clip": lambda sides: cropping(sides, 1, "bicubic") | normalizing(**CLIP),
    "caffe": lambda sides: {
        "size": [max(256, side) for side in sides],
        "mean": (104, 117, 123),
        "interpolation": "opencv",
    },
    "detr": lambda sides: {"resize": "fit", "size": (800, 1333)} | normalizing(**IMAGENET),
    "yolo": lambda sides: (
        {"resize": "letterbox", "size": sides, "interpolation": "opencv"} | normalizing([0], [1])
    ),
    "raw": lambda sides: {"size": sides if max(sides) > 256 else (256, 256)},
}


Resize = Literal["squash", "short-side", "cover", "contain", "fit", "letterbox"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "opencv"]


def _as_sides(value: object) -> object:
    """Converts a size to a list of sides. A single number means a square."""
    if isinstance(value, str):
        value = re.split("[xX×,]", value)
    sides = [value] if isinstance(value, int) else value
    return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides


def _as_processor(table: dict[str, Any]) -> dict[str, Any]:
    """Checks a processor's table, and converts the decimals that a package's TOML is read with."""
    try:
        return TypeAdapter(Processor).validate_json(json.dumps(table, default=float)).table if table else {}
    except (TypeError, ValueError):
        raise ValueError(
            "it needs a library (transformers, timm or torchvision), a name and settings"
        ) from None


@with_config(extra="forbid")
@dataclass(frozen=True)
class Preprocessing:
    """The settings that turn an image into a network's input.

    The steps are to resize, crop the centre, subtract `mean`, multiply by `scale` and divide by `std`. If
    there is a `processor`, its library makes the tensor, and the steps are our copy of it or are left unset.
    """

    resize: Annotated[Resize, IN_LOWER_CASE] = "squash"
    size: Annotated[tuple[int, int], BeforeValidator(_as_sides)] = (256, 256)
    channels: Annotated[Literal["BGR", "RGB"], IN_UPPER_CASE] = "BGR"
    mean: Annotated[tuple[float, ...], ONE_OR_MANY] = ()
    scale: float = 1.0
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], ONE_OR_MANY] = ()
    mean_file: str | None = None  # used instead of `mean`
    interpolation: Annotated[Interpolation, IN_LOWER_CASE] = "bilinear"
    # Caffe rounds down and torchvision rounds to nearest.
    crop_rounding: Annotated[Literal["down", "nearest"], IN_LOWER_CASE] = "down"
    # The RGB colour around a resized picture that is smaller than the input.
    fill: Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], ONE_OR_MANY] = ()
    multiple: Annotated[int, Field(gt=0)] = 1  # `fit` rounds each side down to a multiple of this
    processor: Annotated[dict[str, Any], AfterValidator(_as_processor)] = field(default_factory=dict)

    @property
    def named_processor(self) -> Processor | None:
        return Processor(**self.processor) if self.processor else None

    @property
    def steps(self) -> "Preprocessing":
        return replace(self, processor={})

    @property
    def has_steps(self) -> bool:
        return not self.processor or self.steps != Preprocessing()


def default_recipe(spec: Input) -> Preprocessing:
    """Returns Caffe's usual ImageNet preprocessing, with a larger size if the network's input needs it."""
    recipe = Preprocessing()
    sides = spec.shape[1:3] if has_channels_last(spec) else spec.shape[-2:]
    if len(spec.shape) >= 4 and max(sides) > max(recipe.size):
        return replace(recipe, size=(sides[0], sides[1]))
    return recipe


def sides_of(spec: Input) -> Sides | None:
    """Returns the height and width of an input of pictures or clips, or None for any other input."""
    shape = spec.batch_first().shape
    if len(shape) not in (4, 5):
        return None
    return (shape[1], shape[2]) if has_channels_last(spec) else (shape[-2], shape[-1])


def has_channels_last(spec: Input) -> bool:
    return len(spec.shape) == 4 and spec.shape[1] not in CHANNEL_COUNTS and spec.shape[3] in CHANNEL_COUNTS


def changed(recipe: Preprocessing, changes: Changes) -> Preprocessing:
    """Returns the preprocessing with other steps, which are then no longer its processor's."""
    processor = recipe.named_processor
    if changes and processor and not recipe.has_steps:
        key, given = next(iter(changes.items()))
        typed = ",".join(map(str, given)) if isinstance(given, list | tuple) else given
        raise BenchError(
            f"--{key}={typed} changes one step, but bench has no copy of the steps of "
            f"{processor.title} with these settings. Leave it out, or {OWN_STEPS}."
        )
    values = asdict(recipe.steps if changes else recipe)
    for key, given in changes.items():
        if key == "mean" and (isinstance(given, Path) or (isinstance(given, str) and not _numbers(given))):
            values |= {"mean": (), "mean_file": str(given)}
        elif key == "mean":
            values |= {"mean": _numbers(given) if isinstance(given, str) else given, "mean_file": None}
        elif isinstance(given, str) and key in _PARSERS:
            values[key] = _PARSERS[key](given) or given
        else:
            values[key] = given
    remedy = "Write as in --mean 104,117,123 --std 58,57,57 --scale 1/255 --size 256 --resize short-side."
    recipe = validate(Preprocessing, values, "The preprocessing", remedy)
    if not np.isfinite([recipe.scale, *recipe.mean, *recipe.std]).all() or not recipe.scale:
        raise BenchError(f"The preprocessing: its numbers must be finite, and the scale not 0. {remedy}")
    return recipe


def units_warning(recipe: Preprocessing) -> Notice | None:
    """Returns a warning if the mean seems to be meant for pixels from 0 to 1, as in PyTorch.

    bench subtracts the mean before scaling, when the pixels still range from 0 to 255.
    """
    if not recipe.mean or not 0 < max(map(abs, recipe.mean)) < 1:
        return None
    flags = f"--mean {','.join(f'{255 * value:.6g}' for value in recipe.mean)} --scale 1/255"
    flags += f" --std {','.join(f'{value:g}' for value in recipe.std)}" if recipe.std else ""
    may_be_swapped = recipe.channels == "BGR" and len(recipe.mean) > 1
    order = " PyTorch's nets also need --channels RGB." if may_be_swapped else ""
    return Warn.MEAN_BELOW_ONE(flags=flags, order=order)


def _numbers(text: str) -> list[float]:
    words = re.split(r"[\s,;]+", text.strip("[]() \t"))
    return [float(word) for word in words] if all(re.fullmatch(_NUMBER, word) for word in words) else []


def _fraction(text: str) -> float | None:
    parts = _numbers(text.replace("/", ",")) if text.count("/") == 1 else []
    return parts[0] / parts[1] if len(parts) == 2 and parts[1] else None


_PARSERS = {"std": _numbers, "size": lambda text: _numbers(re.sub("[xX×]", ",", text)), "scale": _fraction}


def read_mean(path: Path) -> Array:
    """Reads a mean file, and returns it with the channels first and no batch axis."""
    require_file(path, "mean file (or list of numbers, as in --mean 104,117,123)", MAX_MEAN_BYTES)
    if path.suffix.lower() != ".npy":
        mean = read_binaryproto(path)
    else:
        try:
            mean = np.asarray(np.load(path), np.float32)
        except (ValueError, TypeError, EOFError, OSError, MemoryError) as error:
            raise BenchError(f"{path}: not an array of numbers ({error}). Save it with np.save.") from None
    if not mean.size or not np.isfinite(mean).all():
        raise BenchError(f"{path}: this mean is empty, or has NaN or infinity. Compute it again.")
    if mean.ndim > 3 and len(mean) == 1:
        mean = mean[0]
    is_channels_last = mean.ndim == 3 and mean.shape[2] == 3 and mean.shape[0] > 4
    if is_channels_last:
        return mean.transpose(2, 0, 1)
    return mean[None] if mean.ndim == 2 else mean


def recipe_facts(recipe: Preprocessing, mean_image: Array | None) -> dict[str, Any]:
    """Returns the preprocessing in the form that a result stores."""
    if not recipe.has_steps:
        return {"processor": recipe.processor}
    usual = asdict(Preprocessing())
    facts = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in asdict(recipe).items()
        if key not in _ADDED_FIELDS or value != usual[key]
    }
    if recipe.mean_file and mean_image is not None:
        facts["mean_file"] = Path(recipe.mean_file).name
        facts["mean_sha256"] = hashlib.sha256(mean_image.tobytes()).hexdigest()
    return facts
