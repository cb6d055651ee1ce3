"""Rules for convolution and deconvolution over any number of axes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bench.core.errors import spell_shape
from bench.core.graph import Array, Shape
from bench.frontends.caffe.rules import windows
from bench.frontends.caffe.scope import MANY, Parameter, Role, Rule, Scope, Tensor
from bench.frontends.caffe.text import NetError

_COMMON = "num_output bias_term group"
_STOCK = f"{_COMMON} dilation axis {windows.STOCK_OPTIONS}"
_DEPTHWISE_TYPES = ("DepthwiseConvolution", "ConvolutionDepthwise")


@dataclass(frozen=True)
class Convolution:
    axis: int  # the channel axis
    outputs: int
    group: int
    window: windows.Window
    dilation: Shape
    has_bias: bool

    @property
    def reach(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.window.kernel, self.dilation, strict=True))


def read_convolution(scope: Scope) -> Convolution:
    """Reads a convolution's options, in the syntax of stock Caffe or any supported fork."""
    options, kind = scope.options, scope.layer.type
    axis = scope.axis(1)
    channels, axes = scope.x.shape[axis], len(scope.x.shape) - axis - 1
    if kind == "Convolution3D":
        scope.require_axes(5)
        if options.integer("group", 1) != 1:
            raise options.error("C3D ignores group in a 3-D convolution. Remove it.")
        window = windows.facebook_window(options)
    elif kind == "NdConvolution":
        window = windows.video_caffe_window(options, axes)
    else:
        window = windows.stock_window(options, axes)
    depthwise = kind in _DEPTHWISE_TYPES
    outputs = options.integer("num_output", channels if depthwise or kind == "Im2col" else None, 1)
    group = options.integer("group", channels if depthwise else 1, 1)
    if channels % group or outputs % group:
        raise options.error(
            f"group is {group}, which must divide both its {channels} input and {outputs} output channels."
        )
    dilation = windows.per_axis(options, "dilation", axes, 1, 1)
    return Convolution(axis, outputs, group, window, dilation, options.flag("bias_term", True))


def _reads_before_writing(scope: Scope) -> bool:
    """Returns whether Caffe can run this convolution in place.

    Caffe copies the whole input (im2col) before it writes any output, except for a 1×1 kernel.
    """
    return scope.tops[0].shape == scope.x.shape and math.prod(read_convolution(scope).window.kernel) > 1


@Rule("Convolution", "convolution_param", _STOCK, bottoms=(1, MANY), in_place=_reads_before_writing)
@Rule("Deconvolution", "convolution_param", _STOCK, bottoms=(1, MANY))
@Rule("DepthwiseConvolution", "convolution_param", _STOCK)
@Rule("ConvolutionDepthwise", "convolution_param", _STOCK)
@Rule("NdConvolution", "convolution_param", f"{_COMMON} {windows.VIDEO_CAFFE_OPTIONS}")
@Rule("Convolution3D", "convolution3d_param", f"{_COMMON} temporal_pad {windows.FACEBOOK_OPTIONS}")
def convolution(scope: Scope) -> list[Tensor]:
    spec = read_convolution(scope)
    for index, bottom in enumerate(scope.bottoms):
        if bottom.shape != scope.x.shape:
            raise NetError(f"its bottoms must be alike, but {scope.describe()} and {scope.describe(index)}.")
    kernel, channels = spec.window.kernel, scope.x.shape[spec.axis]
    transposed = scope.layer.type == "Deconvolution"
    fan_in: float = channels // spec.group * math.prod(kernel)
    if transposed:
        leading = (channels, spec.outputs // spec.group)
        fan_in = max(1.0, fan_in / math.prod(spec.window.stride))
    else:
        leading = (spec.outputs, channels // spec.group)
    shape = (*leading, *kernel)
    if transposed and spec.reach != kernel:
        spec, constants = _undilated(scope, spec, scope.parameter(shape, Role.WEIGHT, fan_in))
    else:
        constants = [scope.learned(shape, Role.WEIGHT, fan_in, view=(*leading, *_at_least_2d(kernel, 1)))]
    if spec.has_bias:
        constants.append(scope.learned((spec.outputs,), Role.SHIFT))

    tops = [_apply(scope, spec, bottom, constants, transposed) for bottom in scope.bottoms]
    scope.macs = len(tops) * math.prod((scope.x if transposed else tops[0]).shape) * math.prod(shape[1:])
    return tops


def _undilated(scope: Scope, spec: Convolution, weights: Parameter) -> tuple[Convolution, list[Tensor]]:
    """Replaces a deconvolution's dilation with a larger kernel that has zeros in the gaps.

    TensorRT cannot run a deconvolution that is both strided and dilated.
    """
    leading = weights.shape[:2]

    def spread(blob: Array) -> Array:
        wide = np.zeros((*leading, *spec.reach), np.float32)
        wide[tuple(slice(None, None, step) for step in (1, 1, *spec.dilation))] = blob.reshape(weights.shape)
        return wide

    plain = replace(spec, window=replace(spec.window, kernel=spec.reach), dilation=(1,) * len(spec.reach))
    return plain, [scope.computed((*leading, *_at_least_2d(spec.reach, 1)), spread, weights)]


@Rule("Im2col", "convolution_param", _STOCK)
def im2col(scope: Scope) -> Tensor:
    read = read_convolution(scope)
    channels, taps = scope.x.shape[read.axis], math.prod(read.window.kernel)
    spec = Convolution(read.axis, channels * taps, channels, read.window, read.dilation, has_bias=False)
    shape = (spec.outputs, 1, *_at_least_2d(spec.window.kernel, 1))
    pickers = scope.computed(shape, lambda: np.tile(np.eye(taps), (channels, 1)))
    return _apply(scope, spec, scope.x, [pickers], transposed=False)


def _at_least_2d(values: Shape, filler: int) -> Shape:
    """Pads `values` at the front to two entries, since TensorRT convolves only over two or three axes."""
    return (filler,) * (2 - len(values)) + values


def _apply(scope: Scope, spec: Convolution, x: Tensor, constants: list[Tensor], transposed: bool) -> Tensor:
    leading, channels, sizes = x.shape[: spec.axis], x.shape[spec.axis], x.shape[spec.axis + 1 :]
    results, end_pads = [], []
    for size, reach, stride, pad in zip(sizes, spec.reach, spec.window.stride, spec.window.pad, strict=True):
        slack = size + 2 * pad - reach
        # C++ rounds toward zero, so a kernel that overhangs by less than a stride still gives one value.
        results.append(stride * (size - 1) + reach - 2 * pad if transposed else int(slack / stride) + 1)
        end_pads.append(pad if transposed else pad + max(0, -slack))
    if min(results, default=1) < 1:
        raise NetError(
            f"its {spell_shape(spec.reach)} kernel leaves no output, as {scope.describe()}. "
            "Check the input size and the layers before it."
        )
    rows = math.prod(leading)
    y = scope.op(
        "ConvTranspose" if transposed else "Conv",
        scope.reshape(x, (rows, channels, *_at_least_2d(sizes, 1))),
        *constants,
        shape=(rows, spec.outputs, *_at_least_2d(tuple(results), 1)),
        kernel_shape=_at_least_2d(spec.window.kernel, 1),
        strides=_at_least_2d(spec.window.stride, 1),
        dilations=_at_least_2d(spec.dilation, 1),
        pads=_at_least_2d(spec.window.pad, 0) + _at_least_2d(tuple(end_pads), 0),
        group=spec.group,
    )
    return scope.reshape(y, (*leading, spec.outputs, *results))
