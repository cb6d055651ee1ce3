"""Changes a processor's settings, so that it makes pictures of an input's size."""

from bench.frontends.processors import Fields, Processor, Sides

_SIZES = ("size", "crop_size", "pad_size")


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
