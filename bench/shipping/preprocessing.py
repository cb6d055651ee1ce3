"""Describes how a picture becomes an input, in the manifest's fields and in the README's words."""

from collections.abc import Iterator, Mapping
from typing import Any

from bench.core.net import Input
from bench.core.options import PIXELS
from bench.core.validation import validate
from bench.data.picture_steps import LETTERBOX_GREY
from bench.data.recipe import Preprocessing, has_channels_last, sides_of
from bench.results.schema import Result

Json = Mapping[str, Any]
_AS_STORED = ("channels", "mean", "mean_file", "mean_sha256", "scale", "std")
_RESIZES = {
    "squash": "Resize it to {height} high and {width} wide, whatever its shape",
    "short-side": "Resize it so that its shorter side is {short_side}, keeping its shape and rounding down",
    "cover": "Resize it, keeping its shape, so that it just covers {height} high by {width} wide",
    "contain": "Resize it, keeping its shape, so that it just fits in {height} high by {width} wide",
    "letterbox": "Resize it, keeping its shape, so that it just fits in {height} high by {width} wide",
    "fit": (
        "Resize it, keeping its shape, so that its shorter side is {short_side}, or less if the longer would "
        "pass {long_side_at_most} or the input, with each side rounded down to a multiple of {multiple}"
    ),
}
_FILTERS = {"opencv": "OpenCV's INTER_LINEAR, which does not smooth"}


def preprocessing_of(result: Result) -> dict[str, Any] | None:
    """Returns the manifest's entry. It has only `processor` if no steps of ours give that one's tensor."""
    stored = result.workload.preprocessing or {}
    specs = (Input(tuple(shape)) for shape in result.workload.inputs.values())
    spec = next((own for own in specs if sides_of(own)), None)
    processor = {"processor": stored["processor"]} if stored.get("processor") else {}
    if not (spec and "resize" in stored):
        return processor or None
    own = {key: stored[key] for key in stored.keys() - {"mean_sha256", "processor"}}
    recipe = validate(Preprocessing, own, f"{result.workload.name}: preprocessing", "Run the cell again.")
    height, width = sides_of(spec) or (0, 0)
    box, placing = {"height": height, "width": width}, dict[str, Any]()
    if recipe.resize == "letterbox":
        placing["pad"] = box | {"picture_at": "centre", "pixel": [LETTERBOX_GREY] * 3}
    elif recipe.resize == "contain" or (recipe.fill and recipe.resize != "fit"):
        placing["pad"] = box | {"picture_at": "centre", "pixel": list(recipe.fill or (0, 0, 0))}
    if recipe.resize not in ("fit", "letterbox"):
        placing["crop"] = box | {"at": "centre", "offset_rounding": recipe.crop_rounding}
    order = ["decode", "resize", *placing, "channels", "mean", "scale", "std"]
    if recipe.resize == "fit":
        order.append("pad")
        placing["pad"] = box | {"picture_at": "top left", "value": 0}
    is_in_engine = PIXELS in result.steps_in_engine
    return {
        "order": order,
        "decode": {"pixel_range": [0, 255], "colours": "grey" if _channels(spec) == 1 else "RGB"},
        "resize": {"method": recipe.resize, **_sizes(recipe, box), "interpolation": recipe.interpolation},
        **placing,
        **{key: stored[key] for key in _AS_STORED if key in stored},
        "formula": "(pixel - mean) * scale / std",
        "channels_last": is_in_engine or has_channels_last(spec),
        "in_engine": ["channels", "mean", "scale", "std"] if is_in_engine else [],
        **processor,
    }


def _channels(spec: Input) -> int:
    return spec.shape[3] if has_channels_last(spec) else min(spec.shape[1:-2])


def _sizes(recipe: Preprocessing, box: Json) -> Json:
    if recipe.resize == "short-side":
        return {"short_side": min(recipe.size)}
    if recipe.resize == "fit":
        return {
            "short_side": recipe.size[0],
            "long_side_at_most": recipe.size[1],
            "multiple": recipe.multiple,
        }
    return box if recipe.resize == "letterbox" else {"height": recipe.size[0], "width": recipe.size[1]}


def in_words(entry: Json) -> Iterator[str]:
    """Yields a sentence for each step of the manifest's entry that changes anything."""
    for step in entry["order"]:
        own = entry.get(step)
        by_whom = " The engine does this." if step in entry["in_engine"] else ""
        if words := _WORDS[step](own, entry):
            yield f"{words}.{by_whom}"


def _resize(own: Json, entry: Json) -> str:
    how = _FILTERS.get(own["interpolation"], f"Pillow's {own['interpolation']} filter")
    return f"{_RESIZES[own['method']].format(**own)}. Use {how}"


def _pad(own: Json, entry: Json) -> str:
    where = f"at the {own['picture_at']} of {own['height']} high by {own['width']} wide"
    if "pixel" in own:
        return f"Put it {where}, with the colour {_numbers(own['pixel'])} in any border"
    return f"Put it {where}, with zeros in the rest"


def _crop(own: Json, entry: Json) -> str:
    rounded = "down" if own["offset_rounding"] == "down" else "to the nearest even number from a half"
    return (
        f"Crop the centre, {own['height']} high and {own['width']} wide, with the offsets rounded {rounded}"
    )


def _mean(own: list[float], entry: Json) -> str:
    if entry.get("mean_file"):
        return "Subtract the mean file in this folder, cropped in the same way"
    return f"Subtract {_numbers(own)}" if any(own) else ""


def _numbers(values: list[float]) -> str:
    return ", ".join(f"{value:.7g}" for value in values)


_WORDS: dict[str, Any] = {
    "decode": lambda own, entry: f"Decode the picture to {own['colours']}, with pixels from 0 to 255",
    "resize": _resize,
    "pad": _pad,
    "crop": _crop,
    "channels": lambda own, entry: own != entry["decode"]["colours"] == "RGB" and f"Order the channels {own}",
    "mean": _mean,
    "scale": lambda own, entry: own != 1 and f"Multiply by {own:.9g}",
    "std": lambda own, entry: own and set(own) != {1} and f"Divide by {_numbers(own)}",
}
