"""Reads kernel size, stride and padding in the syntax of stock Caffe and of the 3-D forks."""

from dataclasses import dataclass

from bench.core.graph import Shape
from bench.frontends.caffe.text import Block

STOCK_OPTIONS = "kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w"
VIDEO_CAFFE_OPTIONS = "kernel_shape stride_shape pad_shape"
FACEBOOK_OPTIONS = "kernel_size kernel_depth stride temporal_stride pad"


@dataclass(frozen=True)
class Window:
    kernel: Shape
    stride: Shape
    pad: Shape


def per_axis(options: Block, name: str, axes: int, default: int | None, minimum: int) -> Shape:
    """Reads an option that is given once, once for each axis, or as NAME_h and NAME_w."""
    values = options.integers(name, minimum)
    height, width = (f"{name.removesuffix('_size')}_{side}" for side in "hw")
    if options.has(height, width):
        if values or axes != 2:
            raise options.error(f"{height} and {width} are for 2-D layers that have no {name}. Use one form.")
        lone = 0 if minimum == 0 else None
        return options.integer(height, lone, minimum), options.integer(width, lone, minimum)
    values = values or [options.integer(name, default)]
    if len(values) not in (1, axes):
        raise options.error(
            f"{name} is given {len(values)} times for {axes} axes. Give it once, or once each."
        )
    return tuple(values * axes if len(values) == 1 else values)


def stock_window(options: Block, axes: int, kernel: Shape | None = None) -> Window:
    return Window(
        kernel or per_axis(options, "kernel_size", axes, None, 1),
        per_axis(options, "stride", axes, 1, 1),
        per_axis(options, "pad", axes, 0, 0),
    )


def video_caffe_window(options: Block, axes: int, kernel: Shape | None = None) -> Window:
    def dims(name: str, default: int | None, minimum: int) -> Shape:
        if default is not None and not options.has(name):
            return (default,) * axes
        values = options.block(name).integers("dim", minimum)
        if len(values) != axes:
            raise options.block(name).error(f"{name} has {len(values)} dim, but the input needs {axes}.")
        return tuple(values)

    return Window(
        kernel or dims("kernel_shape", None, 1), dims("stride_shape", 1, 1), dims("pad_shape", 0, 0)
    )


def facebook_window(options: Block) -> Window:
    def cube(in_time: str, in_space: str, default: int | None, minimum: int) -> Shape:
        side = options.integer(in_space, default, minimum)
        return options.integer(in_time, default, minimum), side, side

    return Window(
        cube("kernel_depth", "kernel_size", None, 1),
        cube("temporal_stride", "stride", 1, 1),
        cube("temporal_pad", "pad", 0, 0),
    )
