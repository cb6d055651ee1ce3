"""Our copy of the common image processors, as the steps of `Preprocessing`.

It serves an install without PyTorch, the flags that change one step, and programs that read a shipped
engine's manifest. Whatever it does not know is refused.
"""

from collections.abc import Sequence
from dataclasses import replace

from bench.frontends.base import words
from bench.frontends.processors import IMAGENET, Fields, Processor, Sides

_SIZES = ("size", "crop_size", "pad_size")
CLIP: Fields = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_BLACK = (0, 0, 0)
_CONVNEXT_SQUASHES_FROM = 384
_LEVIT_MARGIN = 256 / 224
_YOLOS_PATCH = 16

_USUAL: Fields = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,  # with no pad_size, it only pads a batch to its largest picture
}
_BILINEAR: Fields = {"resample": 2}
_SHORT_SIDE: Fields = {"default_to_square": False}
_CROPPED = _SHORT_SIDE | {"do_center_crop": True}
_IMAGENET = {f"image_{key}": values for key, values in IMAGENET.items()}
_CLIP = {f"image_{key}": values for key, values in CLIP.items()}
_DETR = _IMAGENET | _BILINEAR | {"size": 800, "max_size": 1333, "do_pad": True}
# The settings that each class has beside the usual ones, and the defaults in which it differs.
_CLASSES: dict[str, Fields] = {
    "Beit": {},
    "Bit": _CROPPED | _CLIP,
    "Blip": _CLIP | {"size": 384},
    "ChineseCLIP": _CROPPED | _CLIP,
    "CLIP": _CROPPED | _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _SHORT_SIDE | {"size": 384, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": {"size": 256, "do_center_crop": True},
    "Detr": _DETR,
    "DPT": {"size": 384},
    "EfficientNet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPPED | _IMAGENET,
    "MobileNetV1": _CROPPED | _BILINEAR | {"size": 256},
    "MobileNetV2": _CROPPED | _BILINEAR | {"size": 256},
    "MobileViT": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "RTDetr": _SHORT_SIDE | _IMAGENET | _BILINEAR | {"size": [640, 640], "do_normalize": False},
    "Segformer": _IMAGENET | _BILINEAR | {"size": 512},
    "Siglip": _SHORT_SIDE | {"size": [224, 224]},
    "ViT": _BILINEAR,
    "Yolos": _DETR,
}
_OF_MODEL_TYPES = {name.lower(): name for name in _CLASSES} | {
    **dict.fromkeys(("swin", "swinv2", "vit_mae", "vit_msn"), "ViT"),
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    "dinov2": "Bit",
}
# These say nothing about the values of an RGB picture.
_IRRELEVANT = words(
    "do_convert_rgb do_reduce_labels reduce_labels do_convert_annotations format data_format device "
    "disable_grouping return_tensors image_seq_length model_type"
)
_ONLY_AT: Fields = {"keep_aspect_ratio": False, "ensure_multiple_of": 1}
_NEVER_CROPPING = ("Segformer", "RTDetr", "ConditionalDetr", "DeformableDetr", "Detr", "Yolos")
SEGMENTERS = ("Beit", "DPT", "MobileNetV2", "MobileViT", "Segformer")
SOFTMAX_DETECTORS = ("Detr", "Yolos")
# How many boxes each keeps of a sigmoid's scores. None is one for each query.
SIGMOID_DETECTORS = {"ConditionalDetr": 100, "DeformableDetr": 100, "RTDetr": None}


def sized_transform(processor: Processor, sides: Sides) -> Processor:
    """Sizes a transform of timm or torchvision. The crop keeps its share of the picture."""
    settings = processor.settings
    if processor.library == "timm":
        return processor.changed(input_size=[settings["input_size"][0], *sides])
    if "crop_size" not in settings:
        return processor.changed(resize_size=list(sides))
    resize, crop = settings["resize_size"], settings["crop_size"]
    if (crop[0], crop[-1]) == sides:
        return processor
    size = [sides[0] * resize[0] // crop[0], sides[1] * resize[-1] // crop[-1]]
    keeps_aspect = len(resize) == 1 and sides[0] == sides[1]
    return processor.changed(resize_size=size[:1] if keeps_aspect else size, crop_size=list(sides))


def sized_processor(processor: Processor, own: Sides | None, sides: Sides) -> Processor:
    """Sizes a processor of transformers. It now gives `own`, which is None if that varies by picture."""
    if own == sides:
        return processor
    if own is None:
        squashing = processor.changed(do_resize=True, size={"height": sides[0], "width": sides[1]})
        if "keep_aspect_ratio" in processor.settings:
            return squashing.changed(keep_aspect_ratio=False)
        return squashing
    sizes = {
        key: size for key, size in processor.settings.items() if key in _SIZES and isinstance(size, dict)
    }
    return processor.changed(**{key: _scaled(size, own, sides) for key, size in sizes.items()})


def _scaled(size: Fields, own: Sides, sides: Sides) -> Fields:
    is_stretched = sides[0] * own[1] != sides[1] * own[0]
    if is_stretched and size.keys() == {"shortest_edge"}:
        size = dict.fromkeys(("height", "width"), size["shortest_edge"])
    tighter = min((0, 1), key=lambda axis: sides[axis] / own[axis])
    axes = {"height": 0, "max_height": 0, "width": 1, "max_width": 1}
    return {
        key: side * sides[axes.get(key, tighter)] // own[axes.get(key, tighter)] for key, side in size.items()
    }


class NoCopy(Exception):
    """The steps of a processor are not known. The message says which part."""


def normalizing(mean: Sequence[float], std: Sequence[float], white: float = 255) -> Fields:
    """Returns the steps for a mean and deviation that apply once pixels are divided by `white`."""
    shifts = [round(white * value, 6) for value in mean]
    return {"channels": "RGB", "mean": shifts, "scale": 1 / white, "std": list(std)}


def cropping(sides: Sides, share: float, interpolation: str) -> Fields:
    """Returns the resizing after which the centre crop, of `sides`, takes this share of the shorter side."""
    size = [int(side / share) for side in sides]
    kind = "short-side" if sides[0] == sides[1] else "squash"
    return {"resize": kind, "size": size, "interpolation": interpolation, "crop_rounding": "nearest"}


def family_of(processor: Processor) -> str:
    return processor.name.removesuffix("ImageProcessor")


def steps_of(processor: Processor) -> Fields:
    if processor.library == "transformers":
        return _of_transformers(completed(processor))
    settings = processor.settings
    if settings["interpolation"] not in _FILTERS.values():
        raise NoCopy(f"its interpolation is {settings['interpolation']}")
    resizing = _of_timm(settings) if processor.library == "timm" else _of_torchvision(processor)
    return resizing | normalizing(settings["mean"], settings["std"])


def _of_timm(settings: Fields) -> Fields:
    (_, height, width), mode = settings["input_size"], settings["crop_mode"]
    kinds = {"center": "short-side" if height == width else "cover", "squash": "squash", "border": "contain"}
    if mode not in kinds:
        raise NoCopy(f"its crop_mode is {mode}")
    steps = cropping((height, width), settings["crop_pct"], settings["interpolation"])
    steps["resize"] = kinds[mode]
    if mode == "border":
        return steps | {"fill": [round(255 * value) for value in settings["mean"]]}
    return steps | {"fill": _BLACK} if settings["crop_pct"] > 1 else steps


def _of_torchvision(processor: Processor) -> Fields:
    size, interpolation = processor.settings["resize_size"], processor.settings["interpolation"]
    if processor.name == "VideoClassification":  # it does not smooth what it shrinks
        interpolation = "opencv"
    return {
        "resize": "short-side" if len(size) == 1 else "squash",
        "size": [size[0], size[-1]],
        "interpolation": interpolation,
        "crop_rounding": "nearest",
    }


def completed(processor: Processor) -> Processor:
    """Returns a processor of transformers with its class's defaults, and with each size as a table."""
    family, given = family_of(processor) or _family_without_a_name(processor.settings), processor.settings
    if family not in _CLASSES:
        raise NoCopy("that class is not one of the common ones")
    settings = _USUAL | _CLASSES[family]
    for key, value in given.items():
        if key not in (*settings, *_IRRELEVANT) and (key, value) not in _ONLY_AT.items():
            raise NoCopy(f'it sets "{key}"')
    settings |= {key: value for key, value in given.items() if key != "model_type"}
    longest = settings.pop("max_size", None)
    if longest and isinstance(settings["size"], int):
        settings["size"] = {"shortest_edge": settings["size"], "longest_edge": longest}
    settings["size"] = _as_table(settings["size"], settings["default_to_square"])
    settings["crop_size"] = _as_table(settings["crop_size"], True)
    return replace(processor, name=f"{family}ImageProcessor", settings=settings)


def _family_without_a_name(settings: Fields) -> str:
    """Returns the class for the model's type or, failing that, one that does only what the settings say."""
    if kind := str(settings.get("model_type", "")):
        return _OF_MODEL_TYPES.get(kind, kind)
    is_cropped = "crop_size" in settings and settings.get("do_center_crop", True)
    is_size_clear = isinstance(settings.get("size"), dict | list) or not is_cropped
    if not is_size_clear or settings.keys() & {"crop_pct", "max_size"}:
        raise NoCopy('it has no "image_processor_type", and the classes differ in what its size means')
    return "MobileNetV1" if is_cropped else "ViT"


def _as_table(size: int | list[int] | Fields, is_square: bool) -> Fields:
    if isinstance(size, int):
        return {"height": size, "width": size} if is_square else {"shortest_edge": size}
    return size if isinstance(size, dict) else {"height": size[0], "width": size[1]}


def own_sides(processor: Processor) -> Sides | None:
    """Returns the size that a completed processor gives, or None if that depends on the picture."""
    settings = processor.settings
    if settings["do_center_crop"]:
        return settings["crop_size"]["height"], settings["crop_size"]["width"]
    size = settings["size"] if settings["do_resize"] else {}
    if family_of(processor) == "ConvNext" and "shortest_edge" in size:
        return size["shortest_edge"], size["shortest_edge"]
    return (size["height"], size["width"]) if "height" in size else None


def _of_transformers(processor: Processor) -> Fields:
    family, settings = family_of(processor), processor.settings
    if settings["resample"] not in _FILTERS:
        raise NoCopy(f'its "resample" is {settings["resample"]}')
    if not settings["do_resize"]:
        raise NoCopy('it turns "do_resize" off')
    if settings["do_center_crop"] and family in (*_NEVER_CROPPING, "ConvNext", "DPT"):
        raise NoCopy('it sets "do_center_crop"')
    steps = _resizing(family, settings)
    steps["interpolation"] = _FILTERS[settings["resample"]]
    sides = own_sides(processor)
    if sides and (sides[0] > steps["size"][0] or sides[1] > steps["size"][1]):
        steps["fill"] = _BLACK
    return steps | _scaling(family, settings)


def _resizing(family: str, settings: Fields) -> Fields:
    size = settings["size"]
    if size.keys() == {"shortest_edge", "longest_edge"} and family in _NEVER_CROPPING:
        multiple = _YOLOS_PATCH if family == "Yolos" else 1
        return {"resize": "fit", "size": [size["shortest_edge"], size["longest_edge"]], "multiple": multiple}
    if size.keys() == {"height", "width"} and family not in ("ConvNext", "PoolFormer"):
        return {"resize": "squash", "size": [size["height"], size["width"]]}
    if size.keys() == {"height", "width"} and family == "PoolFormer" and settings["do_center_crop"]:
        return cropping((size["height"], size["width"]), settings["crop_pct"], "") | {"crop_rounding": "down"}
    if size.keys() != {"shortest_edge"} or not (settings["do_center_crop"] or family == "ConvNext"):
        raise NoCopy(f'its "size" has {" and ".join(size)}')
    side = size["shortest_edge"]
    if family == "ConvNext" and side >= _CONVNEXT_SQUASHES_FROM:
        return {"resize": "squash", "size": [side, side]}
    side = int(_LEVIT_MARGIN * side if family == "Levit" else side / settings.get("crop_pct", 1))
    return {"resize": "short-side", "size": [side, side]}


def _scaling(family: str, settings: Fields) -> Fields:
    white = 1 / settings["rescale_factor"] if settings["do_rescale"] else 1
    own_mean, own_std = (
        one if isinstance(one, list | tuple) else [one]
        for one in (settings["image_mean"], settings["image_std"])
    )
    is_normalized = settings["do_normalize"] and family != "MobileViT"
    mean, std = (own_mean, own_std) if is_normalized else ([0], [1])
    if settings.get("rescale_offset") and settings["do_rescale"]:
        mean = [value + 1 for value in mean]
    if settings.get("include_top"):  # EfficientNet then divides by the deviation once more
        std = [value**2 for value in own_std] if is_normalized else own_std
    steps = normalizing(mean, std, white)
    return steps | {"channels": "BGR"} if settings.get("do_flip_channel_order") else steps
