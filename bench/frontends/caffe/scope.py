"""Defines a layer's rule, and the `Scope` that gives it its options, bottom blobs and ways to emit nodes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from bench.core.errors import spell_shape
from bench.core.graph import Array, Graph, Shape, live_nodes
from bench.core.notices import Notice
from bench.frontends.base import size_problem, with_tensor_names
from bench.frontends.caffe.layer import Layer
from bench.frontends.caffe.text import Block, NetError

# The oldest IR version for each opset, since old runtimes refuse newer ones.
IR_VERSIONS = {11: 6, 13: 7}
MANY = 10**6


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    holds_indices: bool = False


class Role(Enum):
    """The purpose of a learned blob, which determines its seeded values."""

    WEIGHT = auto()
    SHIFT = auto()
    GAIN = auto()
    SLOPE = auto()
    TABLE = auto()
    VARIANCE_SUM = auto()
    SUM_COUNT = auto()


@dataclass(frozen=True)
class Parameter:
    key: str  # layers that share a blob share its key
    shape: Shape
    role: Role
    fan_in: float = 1.0


Values = Mapping[str, Array]  # by Parameter.key
Constant = Callable[[Values], Array]


class GraphBuilder:
    """Builds an ONNX graph node by node.

    Each constant is stored as a function of the weights, so that shapes and counts can be worked
    out without any weights.
    """

    def __init__(self, opset: int, inputs: Mapping[str, Shape], blobs: Iterable[str]) -> None:
        self.opset, self._inputs = opset, inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Constant] = {}
        self._tensor_names = Counter({*inputs, *blobs})
        self._node_names: Counter[str] = Counter()
        self.nodes_by_layer: dict[str, list[str]] = {}
        self.has_open_sides = False  # whether to prefer steps that are the same for any size of picture
        self.shared: dict[str, Parameter] = {}  # the network's shared learned blobs, by param name
        self.limits: dict[str, int] = {}  # for tensors that become indices, what they must stay below

    def fresh(self, stem: str) -> str:
        return _unique(stem, self._tensor_names)

    def node(
        self, layer: str, kind: str, inputs: Sequence[str], outputs: int = 1, **attributes: Any
    ) -> list[str]:
        names = [self.fresh(f"{layer}:{kind}") for _ in range(outputs)]
        name = _unique(layer or kind, self._node_names)
        self.nodes_by_layer.setdefault(layer, []).append(name)
        self._nodes.append(helper.make_node(kind, inputs, names, name, **attributes))
        return names

    def constant(self, stem: str, compute: Constant) -> str:
        name = self.fresh(stem)
        self._constants[name] = compute
        return name

    def mark_indices(self, tensor: Tensor, limit: int) -> None:
        """Records that a tensor is read as indices, which also limits all that it is computed from."""
        _, sources = live_nodes(self._nodes, [tensor.name])
        self.limits |= dict.fromkeys(sources, limit)

    def assemble(self, outputs: Mapping[str, Tensor], blobs: Mapping[str, Tensor], values: Values) -> Graph:
        """Builds the graph, computing its constants from `values`.

        The tensor that holds a blob's final value is given the blob's name.
        """
        nodes = list(self._nodes)
        names = {name: name for name in (*self._inputs, *self._constants)}
        for name, tensor in outputs.items():
            if names.setdefault(tensor.name, name) != name:
                nodes.append(helper.make_node("Identity", [tensor.name], [name], f"{name}:output"))
        for name, tensor in blobs.items():
            if name not in self._inputs and name not in outputs:
                names.setdefault(tensor.name, name)

        nodes, needed = live_nodes([with_tensor_names(node, names) for node in nodes], outputs)
        with np.errstate(all="ignore"):
            constants = {name: compute(values) for name, compute in self._constants.items() if name in needed}
        graph = helper.make_graph(
            nodes,
            "net",
            [_value_info(name, shape) for name, shape in self._inputs.items()],
            [_value_info(name, tensor.shape) for name, tensor in outputs.items()],
            [numpy_helper.from_array(a, name) for name, a in constants.items() if a.dtype != np.float32],
        )
        skeleton = helper.make_model(
            graph,
            producer_name="bench",
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=IR_VERSIONS[self.opset],
        )
        weights = {name: array for name, array in constants.items() if array.dtype == np.float32}
        return Graph(skeleton, weights)


def _unique(stem: str, taken: Counter[str]) -> str:
    name = stem
    while taken[name]:
        taken[stem] += 1
        name = f"{stem}:{taken[stem]}"
    taken[name] += 1
    return name


def _value_info(name: str, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


@dataclass
class Scope:
    layer: Layer
    options: Block
    bottoms: list[Tensor]
    builder: GraphBuilder
    label: str  # the layer's name, made unique
    tops: list[Tensor] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    macs: int = 0
    warnings: list[Notice] = field(default_factory=list)

    @property
    def x(self) -> Tensor:
        return self.bottoms[0]

    def describe(self, index: int = 0) -> str:
        return f'its input "{self.layer.bottoms[index]}" is {spell_shape(self.bottoms[index].shape)}'

    def require_axes(self, count: int) -> None:
        if len(self.x.shape) != count:
            raise NetError(
                f"{self.layer.type} needs {count} axes, but {self.describe()}. Check the input size."
            )

    def axis(self, default: int, name: str = "axis") -> int:
        axis, axes = self.options.integer(name, default), len(self.x.shape)
        if not -axes <= axis < axes:
            raise NetError(
                f"{name} is {axis}, but {self.describe()}. Choose one of its axes.", self.options.line
            )
        return axis % axes

    def parameter(self, shape: Shape, role: Role, fan_in: float = 1.0) -> Parameter:
        """Declares the layer's next learned blob."""
        index = len(self.parameters)
        if problem := size_problem(shape):
            raise NetError(
                f"its learned blob {index} {problem}. Check the input size and the layer's options."
            )
        parameter = Parameter(f"{self.label}/{index}", shape, role, fan_in)
        specs = self.layer.settings.blocks("param")
        if index < len(specs) and specs[index].text("name"):
            parameter = self._shared(parameter, specs[index])
        self.parameters.append(parameter)
        return parameter

    def _shared(self, parameter: Parameter, spec: Block) -> Parameter:
        name, shape = spec.text("name"), parameter.shape
        owner = self.builder.shared.setdefault(name, parameter)
        permissive = spec.choice("share_mode", ("STRICT", "PERMISSIVE"), "STRICT") == "PERMISSIVE"
        if owner.shape != shape and not (permissive and math.prod(owner.shape) == math.prod(shape)):
            raise spec.error(
                f'it shares "{name}" as {spell_shape(shape)}, but an earlier layer has it as '
                f"{spell_shape(owner.shape)}. Make the layers alike, or rename the param."
            )
        return replace(parameter, key=owner.key)

    def learned(self, shape: Shape, role: Role, fan_in: float = 1.0, view: Shape | None = None) -> Tensor:
        """Declares the layer's next learned blob, and adds it as a constant, reshaped to any `view`."""
        parameter = self.parameter(shape, role, fan_in)
        return self.computed(shape if view is None else view, lambda blob: blob, parameter)

    def per_channel(self, is_shared: bool, role: Role) -> Tensor:
        """Adds a learned blob that has a value for each channel, or one that they share."""
        channels = self.x.shape[self.axis(1)]
        shape = () if is_shared else (channels,)
        return self.learned(shape, role, view=(1, math.prod(shape)) + (1,) * (len(self.x.shape) - 2))

    def computed(self, shape: Shape, compute: Callable[..., ArrayLike], *parameters: Parameter) -> Tensor:
        """Adds a constant that is computed on demand from the learned blobs in `parameters`, if any."""
        self._check(shape)

        def constant(values: Values) -> Array:
            blobs = (values[parameter.key] for parameter in parameters)
            return np.asarray(compute(*blobs), np.float32).reshape(shape)

        stem = f"{self.layer.name}:{'weights' if parameters else 'constant'}"
        return Tensor(self.builder.constant(stem, constant), shape)

    def filled(self, shape: Shape, value: float) -> Tensor:
        return self.computed(shape, lambda: np.full(shape, value, np.float32))

    def scalar(self, value: float) -> Tensor:
        return self.filled((), value)

    def integers(self, values: Sequence[int]) -> Tensor:
        name = self.builder.constant(f"{self.layer.name}:integers", lambda _: np.array(values, np.int64))
        return Tensor(name, (len(values),))

    def op(self, kind: str, *inputs: Tensor, shape: Shape | None = None, **attributes: Any) -> Tensor:
        """Adds one node. Its output has the first input's shape unless `shape` is given."""
        shape = inputs[0].shape if shape is None else shape
        self._check(shape)
        (name,) = self.builder.node(self.layer.name, kind, [tensor.name for tensor in inputs], **attributes)
        return Tensor(name, shape)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.op("Reshape", x, self.integers(shape), shape=shape)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.op("Transpose", x, perm=list(order), shape=tuple(x.shape[axis] for axis in order))

    def window(
        self, x: Tensor, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None
    ) -> Tensor:
        if shape == x.shape:
            return x
        steps = steps or [1] * len(shape)
        ends = [start + (size - 1) * step + 1 for start, size, step in zip(starts, shape, steps, strict=True)]
        return self.op("Slice", x, *map(self.integers, (starts, ends, range(len(shape)), steps)), shape=shape)

    def lookup(self, table: Tensor, rows: Tensor) -> Tensor:
        """Takes rows of a table, by indices that Caffe holds as floats."""
        self.builder.mark_indices(rows, table.shape[0])
        indices = self.op("Cast", rows, to=TensorProto.INT32)
        return self.op("Gather", table, indices, shape=rows.shape + table.shape[1:])

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, (x.shape[0], math.prod(x.shape[1:])))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("Concat", *parts, axis=axis, shape=shape)

    def affine(self, x: Tensor, scale: float = 1.0, shift: float = 0.0) -> Tensor:
        x = x if scale == 1 else self.op("Mul", x, self.scalar(scale))
        return x if shift == 0 else self.op("Add", x, self.scalar(shift))

    def power(self, x: Tensor, exponent: float) -> Tensor:
        return x if exponent == 1 else self.op("Pow", x, self.scalar(exponent))

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
        if keep:
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        else:
            shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        if kind == "ReduceSum" and self.builder.opset >= 13:
            return self.op(kind, x, self.integers(axes), keepdims=int(keep), shape=shape)
        return self.op(kind, x, axes=list(axes), keepdims=int(keep), shape=shape)

    def _check(self, shape: Shape) -> None:
        if problem := size_problem(shape):
            cause = f", as {self.describe()}" if self.bottoms else ""
            raise NetError(f"its result {problem}{cause}. Check the input size and the layer's options.")


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


Emit = Callable[[Scope], Tensor | list[Tensor]]


@dataclass
class Rule:
    """Decorates the function that emits one type of layer, and adds it to `RULES`."""

    kind: str
    section: str = ""  # the name of the block that holds the layer's options
    options: str = ""  # the supported options, with spaces between them; any other is refused
    bottoms: tuple[int, int] = (1, 1)  # the minimum and maximum number of bottoms
    in_place: bool | Callable[[Scope], bool] = False  # whether Caffe computes it correctly when top = bottom

    def __call__(self, emit: Emit) -> Emit:
        self.emit = emit
        RULES[self.kind] = self
        return emit


RULES: dict[str, Rule] = {}
