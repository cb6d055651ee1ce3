"""Reads the shapes that Caffe's input and data layers declare."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bench.core.graph import Shape
from bench.core.notices import Notice, Warn
from bench.frontends.caffe.layer import Layer
from bench.frontends.caffe.text import Block, NetError


@dataclass(frozen=True)
class Declared:
    """The shape information that an input or data layer gives for one of its top blobs."""

    shape: Shape | None = None
    axes: int | None = None  # the number of axes, which may be known even if the shape is not
    caveat: Notice | None = None


def _per_top(layer: Layer, shapes: list[Shape]) -> list[Declared]:
    if len(shapes) not in (0, 1, len(layer.tops)):
        raise NetError(f"it has {len(shapes)} shapes for {len(layer.tops)} tops. Give one, or one for each.")
    shapes = shapes * len(layer.tops) if len(shapes) == 1 else shapes
    return [Declared(shape, len(shape)) for shape in shapes]


def _listed_shapes(options: Block) -> list[Shape]:
    return [tuple(shape.integers("dim")) for shape in options.blocks("shape")]


def _dummy_data(layer: Layer) -> list[Declared]:
    options = layer.settings.block("dummy_data_param")
    if not options.has("num"):
        return _per_top(layer, _listed_shapes(options))
    columns = [options.integers(name) for name in ("num", "channels", "height", "width")]
    if any(len(column) not in (1, len(layer.tops)) for column in columns):
        raise NetError("num, channels, height and width must each be given once, or once for each top.")
    return _per_top(layer, [tuple(c[top % len(c)] for c in columns) for top in range(len(layer.tops))])


def _memory_data(layer: Layer) -> list[Declared]:
    options = layer.settings.block("memory_data_param")
    shape = tuple(options.integer(name) for name in ("batch_size", "channels", "height", "width"))
    return [Declared(shape, 4), Declared(shape[:1], 1)]


def _pictures(section: str, layer: Layer, clips: bool = False, from_files: bool = False) -> list[Declared]:
    """Reads a data layer that loads labelled images from a database or file list."""
    options, transform = layer.settings.block(section), layer.settings.block("transform_param")
    batch = options.integer("batch_size", 1)
    labels = Declared((batch,), 1)
    crop = transform.integer("crop_size", options.integer("crop_size", 0))
    size = (crop, crop) if crop else (options.integer("new_height", 0), options.integer("new_width", 0))
    if not all(size):
        return [Declared(axes=5 if clips else 4), labels]
    channels, caveat = len(transform.numbers("mean_value")), None
    if transform.flag("force_gray", False) or not options.flag("is_color", True):
        channels = 1
    elif from_files or transform.flag("force_color", False):
        channels = 3
    elif channels < 2:
        channels, caveat = 3, Warn.CHANNELS_ASSUMED()
    frames = (options.integer("new_length", 1),) if clips else ()
    shape = (batch, channels, *frames, *size)
    return [Declared(shape, len(shape), caveat), labels]


SOURCE_TYPES: dict[str, Callable[[Layer], list[Declared]]] = {
    "Input": lambda layer: _per_top(layer, _listed_shapes(layer.settings.block("input_param"))),
    "DummyData": _dummy_data,
    "MemoryData": _memory_data,
    "Data": partial(_pictures, "data_param"),
    "AnnotatedData": partial(_pictures, "data_param"),
    "ImageData": partial(_pictures, "image_data_param", from_files=True),
    "WindowData": partial(_pictures, "window_data_param", from_files=True),
    "VideoData": partial(_pictures, "video_data_param", clips=True, from_files=True),
    "HDF5Data": lambda layer: [],
}


def declared(layer: Layer, top: str) -> Declared:
    return dict(zip(layer.tops, SOURCE_TYPES[layer.type](layer), strict=False)).get(top, Declared())
