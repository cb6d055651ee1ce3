"""Plans the steps from a picture's file to a network's input, each with its forms for other libraries."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from bench.agent.steps import decoding, normalizing, processors, resizing
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.recipe import OWN_STEPS, Preprocessing
from bench.data.steps import Setup, Step, StepPlan, as_npy, made_once, on_batch, on_each
from bench.frontends.processors import Processor, Sides

DECODE, RESIZE, NORMALIZE = "decode", "resize", "normalize"
_MEAN_FILE = "cropped-mean.npy"
LETTERBOX_GREY = 114
_JPEG = {".jpg", ".jpeg", ".jpe", ".jfif"}


def decoding_step(suffixes: Collection[str], is_grey: bool, is_upright: bool = False) -> Step:
    """`suffixes` are those of the files to come, if they are known. They decide which decoders would help."""
    settings = {name: True for name, is_on in (("grey", is_grey), ("upright", is_upright)) if is_on}
    kinds = {suffix.lower() for suffix in suffixes}
    if ".npy" in kinds:
        return on_each(DECODE, decoding.decode_array_or_picture, grey=is_grey).needing("PIL")
    pillow = on_each(DECODE, decoding.decode_picture, **settings).needing("PIL")
    opencv = on_each(DECODE, decoding.decode_with_opencv, **settings).needing("cv2")
    simplejpeg = on_each(DECODE, decoding.decode_with_simplejpeg).needing("simplejpeg")
    if kinds <= _JPEG and not settings:
        return pillow.or_faster(simplejpeg, opencv)
    if kinds <= {*_JPEG, ".png"}:
        return pillow.or_faster(opencv)
    return pillow.or_faster(opencv.needing("cv2", "PIL")) if kinds & {*_JPEG, ".png"} else pillow


def resizing_steps(recipe: Preprocessing, sides: Sides, channels: int, least: Sides) -> list[Step]:
    """`fit` pads a batch only as far as it must, and at least to `least`."""
    frame: dict[str, Any] = {"width": sides[1], "height": sides[0], "align": recipe.crop_rounding}
    if recipe.resize == "fit":
        frame["align"] = "corner"
    if recipe.interpolation == "opencv":
        opencv = on_each(RESIZE, resizing.resize_with_opencv, **frame).needing("cv2")
        resize = opencv.or_slower(on_each(RESIZE, resizing.resize_like_opencv, **frame))
    else:
        frame["interpolation"] = recipe.interpolation
        pillow = on_each(RESIZE, resizing.resize_with_pillow, **frame).needing("PIL")
        resize = pillow.or_slower(on_each(RESIZE, resizing.resize_like_pillow, **frame))
    steps = [_sizing_step(recipe, sides), resize]
    if recipe.resize == "fit":
        steps.append(on_batch(RESIZE, resizing.pad_pictures, width=least[1], height=least[0]))
    elif recipe.resize in ("letterbox", "contain") or recipe.fill:
        colour = [LETTERBOX_GREY] if recipe.resize == "letterbox" else recipe.fill or [0]
        steps.append(on_each(RESIZE, resizing.with_border, fill=[*colour * channels][:channels]))
    return steps


def with_fast_resize(plan: StepPlan, name: str) -> StepPlan:
    """Returns the plan with OpenCV's bilinear resize in the place of Pillow's, which smooths."""
    if not any(step.calls(resizing.resize_with_pillow) for step in plan.before):
        raise BenchError(
            f"{name}: --fast-resize replaces Pillow's resize, which its steps do not use. Leave it out."
        )

    def fast(step: Step) -> Step:
        frame = {key: value for key, value in step.settings.items() if key != "interpolation"}
        return on_each(RESIZE, resizing.resize_with_opencv, **frame).needing("cv2")

    return replace(
        plan, before=[fast(one) if one.calls(resizing.resize_with_pillow) else one for one in plan.before]
    )


def _sizing_step(recipe: Preprocessing, sides: Sides) -> Step:
    own, whole = ({"width": width, "height": height} for height, width in (recipe.size, sides))
    match recipe.resize:
        case "squash":
            return on_each(RESIZE, resizing.size_exactly, **own)
        case "short-side":
            return on_each(RESIZE, resizing.size_by_short_side, side=min(recipe.size))
        case "cover" | "contain":
            return on_each(RESIZE, resizing.size_by_box, **own, cover=recipe.resize == "cover")
        case "letterbox":
            return on_each(RESIZE, resizing.size_for_letterbox, **whole)
        case "fit":
            limits = {"shortest": recipe.size[0], "longest": recipe.size[1], "multiple": recipe.multiple}
            return on_each(RESIZE, resizing.size_between, **limits, **whole)


def normalizing_steps(
    recipe: Preprocessing, mean: list[float] | Array, std: list[float], is_a_clip: bool, **port: Any
) -> StepPlan:
    """`mean` has a value or a plane for each channel. `port` is the `name`, `dtype` and `channels_last`."""
    settings = {"scale": recipe.scale, "std": std, "bgr": recipe.channels == "BGR" and len(std) == 3, **port}
    if isinstance(mean, list):
        files, step = {}, on_batch(NORMALIZE, normalizing.normalize, mean=mean, **settings)
        opencv = on_batch(NORMALIZE, normalizing.normalize_with_opencv, mean=mean, **settings).needing("cv2")
        steps = [step if is_a_clip else step.or_faster(opencv)]
    else:
        files, image = {_MEAN_FILE: as_npy(mean)}, made_once(normalizing.read_mean_image, _MEAN_FILE)
        steps = [on_batch(NORMALIZE, normalizing.normalize, mean=image, **settings)]
    if recipe.resize == "fit":
        where = {"name": port["name"], "channels_last": port["channels_last"]}
        steps.append(on_batch(NORMALIZE, normalizing.blank_padding, **where))
    return StepPlan(before=steps, files=files)


def processor_setup(processor: Processor) -> tuple[Setup, tuple[str, ...]]:
    """Returns what builds a library's own processor on a device, and the modules that it needs."""
    if processor.library == "timm":
        return made_once(processors.timm_transform, settings=processor.settings), ("timm",)
    if processor.library == "transformers":
        setup = made_once(processors.image_processor, name=processor.name, settings=processor.settings)
        return setup, ("transformers", "torch", "torchvision")
    raise BenchError(
        f"A device cannot reproduce {processor.title} with these settings. Instead, {OWN_STEPS}."
    )
