"""Rewrites layers from Caffe forks, or newer than Caffe 1.0, as equivalent stock Caffe 1.0 layers."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bench.core.graph import Array
from bench.frontends.base import NotInCaffe
from bench.frontends.caffe.rules.activation import clip_range
from bench.frontends.caffe.rules.convolution import read_convolution
from bench.frontends.caffe.rules.normalization import uses_stored_statistics
from bench.frontends.caffe.rules.pooling import Axis, read_pooling
from bench.frontends.caffe.rules.recurrent import STATE_COUNTS
from bench.frontends.caffe.rules.sampling import interp_crop
from bench.frontends.caffe.rules.shaping import permute_order
from bench.frontends.caffe.scope import Scope, resized
from bench.frontends.caffe.writer import StockWriter, dims

# A lowering returns the new top blobs, or None if stock Caffe can run the layer unchanged.
Lowering = Callable[[StockWriter, Scope, Sequence[str], Sequence[Array]], list[str] | None]
LOWERINGS: dict[str, Lowering] = {}
_MAX_EXACT_INDEX = 2**24  # Caffe holds indices as floats


def _lowers(*kinds: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


def _impossible(step: Scope, why: str) -> NotInCaffe:
    return NotInCaffe(f'layer "{step.layer.name}" ({step.layer.type}, line {step.layer.line}) {why}')


@_lowers("NdConvolution", "Convolution3D", "DepthwiseConvolution", "ConvolutionDepthwise")
def _convolution(
    out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]
) -> list[str]:
    spec = read_convolution(step)
    window = spec.window
    lists = {
        "kernel_size": window.kernel,
        "stride": window.stride,
        "pad": window.pad,
        "dilation": spec.dilation,
    }
    options = [f"{name}: {value}" for name, values in lists.items() for value in values]
    options += [
        f"num_output: {spec.outputs} group: {spec.group} axis: {spec.axis} bias_term: {int(spec.has_bias)}"
    ]
    return [out.apply("Convolution", *bottoms, options=" ".join(options), weights=weights)]


def _stock_count(axis: Axis) -> int:
    count = math.ceil((axis.size + 2 * axis.pad - axis.kernel) / axis.stride) + 1
    return count - bool(axis.pad and (count - 1) * axis.stride >= axis.size + axis.pad)


@_lowers("Pooling", "NdPooling", "Pooling3D")
def _pooling(
    out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]
) -> list[str] | None:
    """Pools along each axis in turn, which is equivalent to a maximum or average over the whole window."""
    spec, options = read_pooling(step), step.options
    if spec.method == "STOCHASTIC":
        raise _impossible(step, "is stochastic, which Caffe computes on a GPU only")
    if step.layer.type == "Pooling":
        if options.flag("global_pooling", False) and len(step.tops) == 1:
            return [out.apply("Pooling", *bottoms, options=f"pool: {spec.method} global_pooling: true")]
        if options.flag("ceil_mode", options.choice("round_mode", ("CEIL", "FLOOR"), "CEIL") == "CEIL"):
            return None
    if len(step.tops) > 1:
        raise _impossible(step, "has a mask top and rounds down, which Caffe 1.0 cannot combine")

    x, shape = bottoms[0], step.x.shape
    for index, axis in enumerate(spec.axes, 2):
        if axis.count > _stock_count(axis):
            raise _impossible(step, "keeps a window of pure padding, which stock Caffe drops")
        x = out.reshape(x, (math.prod(shape[:index]), 1, axis.size, -1))
        window = f"kernel_h: {axis.kernel} stride_h: {axis.stride} pad_h: {axis.pad}"
        x = out.apply("Pooling", x, options=f"pool: {spec.method} {window} kernel_w: 1 stride_w: 1 pad_w: 0")
        if axis.count < _stock_count(axis):
            x = out.head(x, 2, axis.count)
        x = out.reshape(x, resized(shape, index, -1))
        shape = resized(shape, index, axis.count)
    return [x]


@_lowers("BatchNorm")
def _batch_norm(
    out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]
) -> list[str] | None:
    if not step.layer.settings.has("phase"):
        return None
    options = f"use_global_stats: {int(uses_stored_statistics(step))} eps: {step.options.number('eps', 1e-5)}"
    top = out.blob()
    out.layer("BatchNorm", bottoms, [top], f"batch_norm_param {{ {options} }}", weights)
    return [top]


@_lowers("PReLU")
def _prelu(
    out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]
) -> list[str] | None:
    """Flattens the trailing axes of a large blob, since stock PReLU supports at most four axes."""
    if len(step.x.shape) <= 4:
        return None
    options = step.options.only("channel_shared").dump_for_caffe()
    flat = out.apply("PReLU", out.reshape(bottoms[0], (0, 0, -1)), options=options, weights=weights)
    return [out.reshape(flat, step.x.shape)]


@_lowers(*STATE_COUNTS)
def _recurrent(
    out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]
) -> list[str] | None:
    """Feeds in a zero initial state, since Caffe would otherwise keep the previous inference's state."""
    if step.options.flag("expose_hidden", False):
        return None
    _, streams, width = step.tops[0].shape
    states = [out.blob() for _ in range(STATE_COUNTS[step.layer.type])]
    out.layer("DummyData", [], states, f"dummy_data_param {{ shape {{ {dims((1, streams, width))} }} }}")
    tops = [out.blob() for _ in range(1 + len(states))]
    options = f"recurrent_param {{ num_output: {width} expose_hidden: true }}"
    out.layer(step.layer.type, [*bottoms, *states], tops, options, weights)
    return tops[:1]


@_lowers("InnerProduct5D")
def _inner_product(
    out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]
) -> list[str]:
    options = step.options.only("num_output", "bias_term").dump_for_caffe()
    return [
        out.reshape(out.apply("InnerProduct", *bottoms, options=options, weights=weights), (0, 0, 1, 1, 1))
    ]


@_lowers("Flatten5D")
def _flatten(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    return [out.reshape(bottoms[0], (0, -1, 1, 1, 1))]


@_lowers("Softmax5D")
def _softmax(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    return [out.reshape(out.apply("Softmax", out.reshape(bottoms[0], (0, -1))), step.x.shape)]


@_lowers("Clip", "ReLU6")
def _clip(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    def negated_maximum(x: str, floor: float) -> str:
        return out.power(out.eltwise("MAX", x, out.power(x, scale=0, shift=floor)), scale=-1)

    low, high = clip_range(step)
    return [negated_maximum(negated_maximum(bottoms[0], low), -high)]


@_lowers("Swish")
def _swish(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    gate = out.apply("Sigmoid", out.power(bottoms[0], scale=step.options.number("beta", 1)))
    return [out.eltwise("PROD", bottoms[0], gate)]


@_lowers("Axpy")
def _axpy(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    factors, x, y = bottoms
    return [out.eltwise("SUM", out.apply("Scale", x, out.reshape(factors, (0, -1)), options="axis: 0"), y)]


@_lowers("Normalize")
def _normalize(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    shape = step.x.shape
    summed = math.prod(shape[1:]) if step.options.flag("across_spatial", True) else shape[1]
    x = out.reshape(bottoms[0], (0, summed, -1, 1))
    ones = [np.ones((1, summed, 1, 1))]
    energy = out.apply(
        "Convolution", out.power(x, 2), options="num_output: 1 kernel_size: 1 bias_term: 0", weights=ones
    )
    factor = out.power(energy, -0.5, shift=step.options.number("eps", 1e-10))
    unit = out.reshape(out.eltwise("PROD", x, out.apply("Tile", factor, options=f"tiles: {summed}")), shape)
    return [out.apply("Scale", unit, options=f"num_axes: {weights[0].ndim}", weights=weights)]


@_lowers("Permute", "ShuffleChannel")
def _reorder(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    """Reorders values with BatchReindex on a one-column blob, since Caffe has no transpose layer."""
    shape, count = step.x.shape, math.prod(step.x.shape)
    if count > _MAX_EXACT_INDEX:
        raise _impossible(
            step, f"moves more than the {_MAX_EXACT_INDEX:,} values that stock layers can index"
        )
    positions = np.arange(count).reshape(shape)
    if step.layer.type == "Permute":
        positions = positions.transpose(permute_order(step))
    else:
        group = step.options.integer("group", 1)
        positions = positions[:, [c % group * (shape[1] // group) + c // group for c in range(shape[1])]]
    order = out.apply("Parameter", options=f"shape {{ {dims([count])} }}", weights=[positions.ravel()])
    return [
        out.reshape(out.apply("BatchReindex", out.reshape(bottoms[0], (count, 1)), order), positions.shape)
    ]


@_lowers("Interp")
def _interp(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> list[str]:
    """Interpolates along each axis with a 1×1 convolution that treats that axis as its channels."""
    start, sizes = interp_crop(step)
    x, shape = bottoms[0], step.x.shape
    for axis, size in enumerate(sizes, 2):
        new_size = step.tops[0].shape[axis]
        points = start + np.linspace(0, size - 1, new_size)
        blend = np.maximum(0, 1 - abs(points[:, None] - np.arange(shape[axis])))[:, :, None, None]
        x = out.reshape(x, (math.prod(shape[:axis]), shape[axis], -1, 1))
        x = out.apply(
            "Convolution", x, options=f"num_output: {new_size} kernel_size: 1 bias_term: 0", weights=[blend]
        )
        shape = resized(shape, axis, new_size)
        x = out.reshape(x, shape)
    return [x]


@_lowers("PriorBox")
def _prior_box(out: StockWriter, step: Scope, bottoms: Sequence[str], weights: Sequence[Array]) -> None:
    raise _impossible(step, "has no equal in stock layers")
