"""Writes a network in a form that stock Caffe 1.0 can run, to serve as the reference.

Stock layers keep their original options, so that Caffe interprets them independently of this frontend.
Layers from forks, or newer than Caffe 1.0, are lowered to stock layers that compute the same.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.core.graph import Array
from bench.frontends.base import NoProgram, words
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.rules.activation import clip_range
from bench.frontends.caffe.rules.convolution import read_convolution
from bench.frontends.caffe.rules.normalization import uses_stored_statistics
from bench.frontends.caffe.rules.pooling import AxisWindows, read_pooling
from bench.frontends.caffe.rules.recurrent import STATE_COUNTS
from bench.frontends.caffe.rules.sampling import interp_crop
from bench.frontends.caffe.rules.shaping import permute_order
from bench.frontends.caffe.scope import Scope, Values, resized
from bench.frontends.caffe.text import quote

Blobs = Sequence[str]
Weights = Sequence[Array]
# In place, Softmax would overwrite the logits that are checked, and Caffe refuses to run AbsVal.
_NEVER_IN_PLACE = ("Softmax", "ArgMax", "AbsVal")


@dataclass(frozen=True)
class CaffeProgram:
    """A network expressed in layers that stock Caffe 1.0 can run."""

    definition: str
    weights: Mapping[str, Sequence[Array]]  # by layer
    blobs: Mapping[str, str]  # the blob that holds each checked output
    # For each output, the layer after which to read its blob. By default it is read after the last layer.
    after: Mapping[str, str] = field(default_factory=dict)
    # Maps each layer of the original network to the layers of this program that compute it.
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    format: str = "caffe"

    def message(self) -> tuple[dict[str, Any], dict[str, Array], bytes]:
        arrays = {f"{layer}/{i}": blob for layer, own in self.weights.items() for i, blob in enumerate(own)}
        return {"blobs": self.blobs, "after": self.after}, arrays, self.definition.encode()


def shape_field(shape: Sequence[int]) -> str:
    return f"shape {{ {' '.join(f'dim: {size}' for size in shape)} }}"


class StockWriter:
    def __init__(self, taken: Container[str]) -> None:
        self.weights: dict[str, list[Array]] = {}
        self.names: list[str] = []
        self.lines: list[str] = []
        self._taken = taken
        self._blob_count = 0

    def blob(self) -> str:
        self._blob_count += 1
        name = f"lowered{self._blob_count}"
        return self.blob() if name in self._taken else name

    def layer(self, kind: str, bottoms: Blobs, tops: Blobs, options: str, weights: Weights = ()) -> None:
        """Adds a layer. `options` go in the type's own block."""
        # Number the layers, because Caffe looks up weights by name and the user's layer names may repeat.
        name = f"layer{len(self.lines)}"
        self.names.append(name)
        wiring = [f"bottom: {quote(blob)}" for blob in bottoms] + [f"top: {quote(blob)}" for blob in tops]
        if options:
            section = "input_param" if kind == "Input" else RULES[kind].section
            options = f"{section} {{ {options} }}"
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {" ".join(wiring)} {options} }}')
        if weights:
            self.weights[name] = [np.asarray(blob, np.float32) for blob in weights]

    def apply(self, kind: str, *bottoms: str, options: str = "", weights: Weights = ()) -> str:
        """Adds a layer with one new top blob, and returns that blob."""
        top = self.blob()
        self.layer(kind, bottoms, [top], options, weights)
        return top

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.apply("Reshape", x, options=shape_field(shape))

    def mix_channels(self, x: str, matrix: Array) -> str:
        options = f"num_output: {len(matrix)} kernel_size: 1 bias_term: 0"
        return self.apply("Convolution", x, options=options, weights=[matrix[:, :, None, None]])

    def power(self, x: str, power: float = 1, scale: float = 1, shift: float = 0) -> str:
        return self.apply("Power", x, options=f"power: {power} scale: {scale} shift: {shift}")

    def eltwise(self, operation: str, *bottoms: str) -> str:
        return self.apply("Eltwise", *bottoms, options=f"operation: {operation}")

    def head(self, x: str, axis: int, size: int) -> str:
        """Slices off and returns the first `size` entries along an axis, which must be longer than `size`."""
        tops = [self.blob(), self.blob()]
        self.layer("Slice", [x], tops, f"axis: {axis} slice_point: {size}")
        return tops[0]


# A lowering returns the new top blobs, or None if stock Caffe can run the layer unchanged.
Lowering = Callable[[StockWriter, Scope, Blobs, Weights], Blobs | None]
LOWERINGS: dict[str, Lowering] = {}
_MAX_EXACT_INDEX = 2**24  # Caffe holds indices as floats


def _lowers(*kinds: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


def _impossible(step: Scope, why: str) -> NoProgram:
    return NoProgram(f'layer "{step.layer.name}" ({step.layer.type}, line {step.layer.line}) {why}')


@_lowers("NdConvolution", "Convolution3D", "DepthwiseConvolution", "ConvolutionDepthwise")
def _convolution(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    spec = read_convolution(step)
    options = [f"kernel_size: {size}" for size in spec.window.kernel]
    options += [f"stride: {stride}" for stride in spec.window.stride]
    options += [f"pad: {pad}" for pad in spec.window.pad]
    options += [f"dilation: {dilation}" for dilation in spec.dilation]
    options.append(f"num_output: {spec.outputs} group: {spec.group} axis: {spec.axis}")
    options.append(f"bias_term: {int(spec.has_bias)}")
    return [out.apply("Convolution", *bottoms, options=" ".join(options), weights=weights)]


def _stock_count(axis: AxisWindows) -> int:
    count = math.ceil((axis.size + 2 * axis.pad - axis.kernel) / axis.stride) + 1
    starts_in_padding = axis.pad and (count - 1) * axis.stride >= axis.size + axis.pad
    return count - 1 if starts_in_padding else count


@_lowers("Pooling", "NdPooling", "Pooling3D")
def _pooling(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs | None:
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
def _batch_norm(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs | None:
    if not step.layer.settings.has("phase"):
        return None
    options = f"use_global_stats: {int(uses_stored_statistics(step))} eps: {step.options.number('eps', 1e-5)}"
    return [out.apply("BatchNorm", *bottoms, options=options, weights=weights)]


@_lowers("PReLU")
def _prelu(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs | None:
    """Flattens the trailing axes of a large blob, since stock PReLU supports at most four axes."""
    if len(step.x.shape) <= 4:
        return None
    options = step.options.only("channel_shared").dump(for_caffe=True)
    flat = out.apply("PReLU", out.reshape(bottoms[0], (0, 0, -1)), options=options, weights=weights)
    return [out.reshape(flat, step.x.shape)]


@_lowers(*STATE_COUNTS)
def _recurrent(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs | None:
    """Feeds in a zero initial state, since Caffe would otherwise keep the previous inference's state."""
    if step.options.flag("expose_hidden", False):
        return None
    _, streams, width = step.tops[0].shape
    states = [out.blob() for _ in range(STATE_COUNTS[step.layer.type])]
    out.layer("DummyData", [], states, shape_field((1, streams, width)))
    tops = [out.blob() for _ in range(1 + len(states))]
    options = f"num_output: {width} expose_hidden: true"
    out.layer(step.layer.type, [*bottoms, *states], tops, options, weights)
    return tops[:1]


@_lowers("InnerProduct5D")
def _inner_product(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    options = step.options.only("num_output", "bias_term").dump(for_caffe=True)
    flat = out.apply("InnerProduct", *bottoms, options=options, weights=weights)
    return [out.reshape(flat, (0, 0, 1, 1, 1))]


@_lowers("Flatten5D")
def _flatten(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    return [out.reshape(bottoms[0], (0, -1, 1, 1, 1))]


@_lowers("Softmax5D")
def _softmax(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    return [out.reshape(out.apply("Softmax", out.reshape(bottoms[0], (0, -1))), step.x.shape)]


@_lowers("Clip", "ReLU6")
def _clip(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    def negated_maximum(x: str, floor: float) -> str:
        return out.power(out.eltwise("MAX", x, out.power(x, scale=0, shift=floor)), scale=-1)

    low, high = clip_range(step)
    return [negated_maximum(negated_maximum(bottoms[0], low), -high)]


@_lowers("Swish")
def _swish(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    gate = out.apply("Sigmoid", out.power(bottoms[0], scale=step.options.number("beta", 1)))
    return [out.eltwise("PROD", bottoms[0], gate)]


@_lowers("Axpy")
def _axpy(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    factors, x, y = bottoms
    return [out.eltwise("SUM", out.apply("Scale", x, out.reshape(factors, (0, -1)), options="axis: 0"), y)]


@_lowers("Normalize")
def _normalize(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    shape = step.x.shape
    summed = math.prod(shape[1:]) if step.options.flag("across_spatial", True) else shape[1]
    x = out.reshape(bottoms[0], (0, summed, -1, 1))
    energy = out.mix_channels(out.power(x, 2), np.ones((1, summed)))
    factor = out.power(energy, -0.5, shift=step.options.number("eps", 1e-10))
    unit = out.reshape(out.eltwise("PROD", x, out.apply("Tile", factor, options=f"tiles: {summed}")), shape)
    return [out.apply("Scale", unit, options=f"num_axes: {weights[0].ndim}", weights=weights)]


@_lowers("Permute", "ShuffleChannel")
def _reorder(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    """Reorders values with BatchReindex on a one-column blob, since Caffe has no transpose layer."""
    shape, count = step.x.shape, math.prod(step.x.shape)
    if count > _MAX_EXACT_INDEX:
        why = f"moves more than the {_MAX_EXACT_INDEX:,} values that stock layers can index"
        raise _impossible(step, why)
    positions = np.arange(count).reshape(shape)
    if step.layer.type == "Permute":
        positions = positions.transpose(permute_order(step))
    else:
        group = step.options.integer("group", 1)
        positions = positions[:, [c % group * (shape[1] // group) + c // group for c in range(shape[1])]]
    order = out.apply("Parameter", options=shape_field([count]), weights=[positions.ravel()])
    column = out.reshape(bottoms[0], (count, 1))
    return [out.reshape(out.apply("BatchReindex", column, order), positions.shape)]


@_lowers("Interp")
def _interp(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> Blobs:
    """Interpolates along each axis with a 1×1 convolution that treats that axis as its channels."""
    start, sizes = interp_crop(step)
    x, shape = bottoms[0], step.x.shape
    for axis, size in enumerate(sizes, 2):
        new_size = step.tops[0].shape[axis]
        points = start + np.linspace(0, size - 1, new_size)
        blend = np.maximum(0, 1 - abs(points[:, None] - np.arange(shape[axis])))
        x = out.mix_channels(out.reshape(x, (math.prod(shape[:axis]), shape[axis], -1, 1)), blend)
        shape = resized(shape, axis, new_size)
        x = out.reshape(x, shape)
    return [x]


@_lowers("PriorBox")
def _prior_box(out: StockWriter, step: Scope, bottoms: Blobs, weights: Weights) -> None:
    raise _impossible(step, "has no equal in stock layers")


def stock_program(conversion: Conversion, values: Values, is_traced: bool = False) -> CaffeProgram:
    """Returns the network as a program for stock Caffe.

    With `is_traced`, the program returns every blob as each layer writes it, instead of the network's
    outputs.
    """
    writer = StockWriter(conversion.blobs)
    for name, spec in conversion.inputs.items():
        writer.layer("Input", [], [name], shape_field(spec.shape))

    current = {name: name for name in conversion.inputs}  # maps original blob names to the program's
    read: set[str] = set()
    logits = {step.label: name for name, step in conversion.logits.items()}
    checked = {}
    # For each layer and top: the program's blob, and the program's layer after which to read that blob.
    written: dict[tuple[str, str], tuple[str, str]] = {}
    parts: dict[str, list[str]] = {}
    for step in conversion.steps:
        layer, first = step.layer, len(writer.names)
        bottoms = [current[blob] for blob in layer.bottoms]
        weights = [values[parameter.key].reshape(parameter.shape) for parameter in step.parameters]
        if step.label in logits:
            checked[logits[step.label]] = bottoms[0]
        lower = LOWERINGS.get(layer.type)
        tops = lower(writer, step, bottoms, weights) if lower else None
        if tops is None:
            # Caffe also refuses to work in place on a blob that another layer has read.
            stays = layer.type not in _NEVER_IN_PLACE and len(set(bottoms)) == len(bottoms)
            tops = [current.get(top, top) for top in layer.tops]
            for index, top in enumerate(layer.tops):
                if top in current and (not stays or current[top] in read):
                    tops[index] = writer.blob()
            options = step.options.only(*words(RULES[layer.type].options) - {"round_mode", "ceil_mode"})
            writer.layer(layer.type, bottoms, tops, options.dump(for_caffe=True), weights)
        parts.setdefault(layer.name, []).extend(writer.names[first:])
        read.update(set(bottoms) - set(tops))
        current.update(zip(layer.tops, tops, strict=True))
        written |= {(step.label, top): (current[top], writer.names[-1]) for top in layer.tops}
    text = "\n".join(writer.lines)
    if is_traced:
        places = {tap.tensor: written[step.label, tap.blob] for step, tap, _ in conversion.taps()}
        blobs = {name: blob for name, (blob, _) in places.items()}
        after = {name: last for name, (_, last) in places.items()}
        return CaffeProgram(text, writer.weights, blobs, after)
    outputs = {name: current[blob] for name, blob in conversion.outputs.items()}
    return CaffeProgram(text, writer.weights, outputs | checked, parts=parts)
