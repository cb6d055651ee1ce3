"""Rules for pooling layers.

Window positions are computed here, so no runtime's rounding rule affects them.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from bench.core.errors import spell_shape
from bench.core.graph import Array, Shape
from bench.core.notices import Warn
from bench.frontends.caffe.rules import windows
from bench.frontends.caffe.scope import Rule, Scope, Tensor, resized
from bench.frontends.caffe.text import NetError

LOWEST = float(np.finfo(np.float32).min)
POOLING_TYPES = ("Pooling", "NdPooling", "Pooling3D")
_METHODS = ("MAX", "AVE", "STOCHASTIC")
_TENSORRT_MAX_WINDOW = 100_000
_MAX_MASK_WINDOW = 1024


@dataclass(frozen=True)
class AxisWindows:
    """The windows along one axis."""

    size: int
    kernel: int
    stride: int
    pad: int
    count: int

    @property
    def inside(self) -> int:
        """Returns the number of windows that start before the end of the input."""
        return min(self.count, math.ceil((self.size + self.pad) / self.stride))

    def end_pad(self, count: int) -> int:
        return max(self.pad, (count - 1) * self.stride + self.kernel - self.size - self.pad)

    def corrections(self) -> Array:
        """Returns the factors that turn each window's zero-padded average into Caffe's.

        Caffe's divisor counts declared padding, but not the overhang caused by rounding the output size up.
        """
        starts = np.arange(self.count) * self.stride
        return self.kernel / np.minimum(self.kernel, self.size + 2 * self.pad - starts)


@dataclass(frozen=True)
class Pooling:
    method: str
    axes: tuple[AxisWindows, ...]

    @property
    def kernel(self) -> Shape:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def pads(self) -> list[int]:
        """Returns the padding before each axis and then after each, as ONNX lists it."""
        return [axis.pad for axis in self.axes] + [axis.end_pad(axis.inside) for axis in self.axes]

    @property
    def overhangs(self) -> bool:
        return any(axis.end_pad(axis.count) > axis.pad for axis in self.axes)


def read_pooling(scope: Scope) -> Pooling:
    """Reads a pooling layer's options, and places its windows by the rules of the fork that defines it."""
    options, kind = scope.options, scope.layer.type
    scope.require_axes(4 if kind == "Pooling" or (kind == "NdPooling" and len(scope.x.shape) < 5) else 5)
    sizes = scope.x.shape[2:]
    method = options.choice("pool", _METHODS, "MAX")
    if options.flag("global_pooling", False):
        return Pooling(method, _whole_map(scope, sizes))
    if kind == "Pooling":
        window = windows.stock_window(options, 2)
        drops = [any(window.pad)] * 2
    elif kind == "NdPooling":
        window = windows.video_caffe_window(options, len(sizes))
        drops = [pad > 0 for pad in window.pad]
    else:
        window = windows.facebook_window(options)
        drops = [False] * 3
    if any(window.pad) and (method == "STOCHASTIC" or (kind, method) == ("Pooling3D", "MAX")):
        raise options.error(f"{kind} with {method} takes no padding. Remove pad.")
    return Pooling(method, _place_windows(scope, sizes, window, drops, _rounds_up(scope)))


def _rounds_up(scope: Scope) -> bool:
    by_name = scope.options.choice("round_mode", ("CEIL", "FLOOR"), "CEIL") == "CEIL"
    rounds_up = scope.options.flag("ceil_mode", by_name)
    if scope.options.has("round_mode") and rounds_up != by_name:
        raise scope.options.error("ceil_mode and round_mode disagree. Keep one.")
    return rounds_up


def _whole_map(scope: Scope, sizes: Shape) -> tuple[AxisWindows, ...]:
    options = scope.options
    if scope.layer.type == "NdPooling":
        window = windows.video_caffe_window(options, len(sizes), kernel=sizes)
    else:
        has_kernel = options.has("kernel_size", "kernel_h", "kernel_w")
        window = windows.stock_window(options, 2, kernel=None if has_kernel else sizes)
    if window.kernel != sizes or any(window.pad):
        raise options.error(
            f"it has global_pooling beside a {spell_shape(window.kernel)} window with pad {max(window.pad)}, "
            f"but the map is {spell_shape(sizes)}. Remove the window, or global_pooling."
        )
    return tuple(AxisWindows(size, size, 1, 0, 1) for size in sizes)


def _place_windows(
    scope: Scope, sizes: Shape, window: windows.Window, drops: list[bool], rounds_up: bool
) -> tuple[AxisWindows, ...]:
    axes = []
    per_axis = zip(sizes, window.kernel, window.stride, window.pad, drops, strict=True)
    for size, kernel, stride, pad, drop in per_axis:
        if pad >= kernel:
            raise scope.options.error(f"pad is {pad}, but must be less than the kernel, {kernel}.")
        slack = size + 2 * pad - kernel
        count = (-(-slack // stride) if rounds_up else slack // stride) + 1
        if drop and (count - 1) * stride >= size + pad:
            count -= 1
        if count < 1:
            raise NetError(
                f"its {spell_shape(window.kernel)} window leaves no output, as {scope.describe()}. "
                "Check the input size, or use global_pooling: true."
            )
        axes.append(AxisWindows(size, kernel, stride, pad, count))
    return tuple(axes)


@Rule("Pooling", "pooling_param", f"pool global_pooling round_mode ceil_mode {windows.STOCK_OPTIONS}")
@Rule("NdPooling", "pooling_param", f"pool global_pooling {windows.VIDEO_CAFFE_OPTIONS}")
@Rule("Pooling3D", "pooling3d_param", f"pool {windows.FACEBOOK_OPTIONS}")
def pooling(scope: Scope) -> list[Tensor]:
    spec = read_pooling(scope)
    if any(axis.inside < axis.count for axis in spec.axes):
        filler = "-FLT_MAX" if spec.method == "MAX" else "NaN or 0"
        scope.warnings.append(Warn.WINDOW_PAST_THE_EDGE(shape=spell_shape(scope.x.shape[2:]), filler=filler))
    if scope.layer.type == "NdPooling" and spec.method == "AVE" and spec.overhangs:
        scope.warnings.append(Warn.WINDOW_OVERHANGS())
    y = (scope.builder.has_open_sides and _pool_any_size(scope, spec)) or _pool(scope, scope.x, spec)
    if len(scope.layer.tops) == 2 and (scope.layer.type, spec.method) == ("Pooling", "MAX"):
        return [y, _positions_of_maxima(scope, spec, y)]
    return [y]


@Rule("SPP", "spp_param", "pyramid_height pool")
def spatial_pyramid(scope: Scope) -> Tensor:
    scope.require_axes(4)
    sizes, method = scope.x.shape[2:], scope.options.choice("pool", _METHODS, "MAX")
    levels = []
    for level in range(scope.options.integer("pyramid_height", minimum=1)):
        kernel = tuple(math.ceil(size / 2**level) for size in sizes)
        pad = tuple((k * 2**level - size + 1) // 2 for k, size in zip(kernel, sizes, strict=True))
        axes = _place_windows(scope, sizes, windows.Window(kernel, kernel, pad), [any(pad)] * 2, True)
        levels.append(_pool(scope, scope.x, Pooling(method, axes)))
    if len(levels) == 1:
        return levels[0]
    return scope.concat([scope.flatten(y) for y in levels], 1)


def _pool_any_size(scope: Scope, spec: Pooling) -> Tensor | None:
    """Pools with settings that do not depend on the size of the map, if that is exact."""
    x, shape = scope.x, scope.x.shape[:2] + tuple(axis.count for axis in spec.axes)
    if scope.options.flag("global_pooling", False):
        kind = {"MAX": "GlobalMaxPool", "AVE": "GlobalAveragePool"}.get(spec.method)
        return scope.op(kind, x, shape=shape) if kind else None
    if spec.method != "MAX" or any(axis.pad + axis.stride > axis.kernel for axis in spec.axes):
        return None
    # Every window then starts inside the map, and rounding up is the same as this much more padding.
    ends = [axis.pad + (axis.stride - 1 if _rounds_up(scope) else 0) for axis in spec.axes]
    return _slide(scope, "MaxPool", x, spec, [axis.pad for axis in spec.axes] + ends, LOWEST)


def _pool(scope: Scope, x: Tensor, spec: Pooling) -> Tensor:
    if spec.method == "STOCHASTIC":
        # At test time Caffe weights each value by its share of the window's sum.
        total = _average(scope, x, spec)
        ratio = scope.op("Div", _average(scope, scope.power(x, 2), spec), total)
        return scope.op("Where", scope.op("Greater", total, scope.scalar(0)), ratio, scope.scalar(0))
    is_global = all(axis.kernel == axis.size and not axis.pad for axis in spec.axes)
    if is_global and math.prod(spec.kernel) >= _TENSORRT_MAX_WINDOW:
        return scope.reduce("ReduceMax" if spec.method == "MAX" else "ReduceMean", x, range(2, len(x.shape)))
    if spec.method == "MAX":
        return _slide(scope, "MaxPool", x, spec, spec.pads, LOWEST)
    return _average(scope, x, spec)


def _slide(
    scope: Scope, kind: str, x: Tensor, spec: Pooling, pads: list[int], filler: float, **extra: int
) -> Tensor:
    """Pools the windows that start inside the input, and outputs `filler` for windows past its edge."""
    shape = x.shape[:2] + tuple(axis.inside for axis in spec.axes)
    strides = [axis.stride for axis in spec.axes]
    y = scope.op(kind, x, shape=shape, kernel_shape=spec.kernel, strides=strides, pads=pads, **extra)
    for index, axis in enumerate(spec.axes, 2):
        y = _extended(scope, y, index, 0, axis.count - axis.inside, filler)
    return y


def _extended(scope: Scope, x: Tensor, axis: int, before: int, after: int, filler: float) -> Tensor:
    """Pads by concatenation, since Pad in TensorRT 7 and 8.0 gives zeros only."""
    parts = [x]
    if before:
        parts.insert(0, scope.filled(resized(x.shape, axis, before), filler))
    if after:
        parts.append(scope.filled(resized(x.shape, axis, after), filler))
    return scope.concat(parts, axis)


def _average(scope: Scope, x: Tensor, spec: Pooling) -> Tensor:
    begins, ends = spec.pads[: len(spec.axes)], spec.pads[len(spec.axes) :]
    if begins == ends:
        y = _slide(scope, "AveragePool", x, spec, spec.pads, 0, count_include_pad=1)
    else:
        shape = x.shape[:2] + tuple(a.size + a.pad + end for a, end in zip(spec.axes, ends, strict=True))
        padded = scope.op("Pad", x, scope.integers([0, 0, *begins, 0, 0, *ends]), shape=shape)
        # count_include_pad matters if a runtime folds the Pad back into the pooling.
        y = _slide(scope, "AveragePool", padded, spec, [0] * 2 * len(begins), 0, count_include_pad=1)
    if not spec.overhangs:
        return y
    # No ONNX option gives Caffe's divisor for an overhanging window, so rescale the zero-padded average.
    corrections = scope.computed(
        (1, 1, *y.shape[2:]), lambda: reduce(np.multiply.outer, [axis.corrections() for axis in spec.axes])
    )
    return scope.op("Mul", y, corrections)


def _positions_of_maxima(scope: Scope, spec: Pooling, maxima: Tensor) -> Tensor:
    """Computes Caffe's pooling mask: the index, in the feature map, of each window's first maximum.

    It is built from comparisons, because TensorRT's MaxPool does not output indices.
    """
    if math.prod(spec.kernel) > _MAX_MASK_WINDOW:
        raise NetError(f"a mask top needs a window of at most {_MAX_MASK_WINDOW} values. Remove that top.")
    rows, columns = spec.axes
    padded = scope.x
    for index, axis in enumerate(spec.axes, 2):
        padded = _extended(scope, padded, index, axis.pad, axis.end_pad(axis.count), LOWEST)
    mask = scope.scalar(-1)
    for down, across in reversed(list(itertools.product(range(rows.kernel), range(columns.kernel)))):

        def positions(down: int = down, across: int = across) -> Array:
            y = np.arange(rows.count)[:, None] * rows.stride - rows.pad + down
            x = np.arange(columns.count) * columns.stride - columns.pad + across
            is_inside = (y >= 0) & (y < rows.size) & (x >= 0) & (x < columns.size)
            return np.where(is_inside, y * columns.size + x, -1)

        tap = scope.window(padded, (0, 0, down, across), maxima.shape, (1, 1, rows.stride, columns.stride))
        here = scope.computed((1, 1, rows.count, columns.count), positions)
        mask = scope.op("Where", scope.op("Equal", tap, maxima), here, mask)
    return replace(mask, holds_indices=True)
