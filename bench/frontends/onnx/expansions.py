"""Writes operators that older opsets lack in terms of operators that they have."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.core.graph import Shape, attributes_of, node_name

PART = ":lowered"  # separates the original node's name from the number of a node that replaces it
_REDUCTIONS_TAKE_AXES = 18


class Inexact(Exception):
    """The node has no exact equivalent in the older opset."""


class Expansion:
    """Collects the nodes and constants that replace one node."""

    def __init__(self, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto.Tensor], opset: int) -> None:
        self.node, self.options, self._types, self._opset = node, attributes_of(node), types, opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def element(self, name: str) -> int:
        if name not in self._types or not self._types[name].elem_type:
            raise Inexact
        return self._types[name].elem_type

    def shape(self, name: str) -> Shape:
        tensor = self._types.get(name)
        if not (tensor and tensor.HasField("shape") and all(dim.dim_value for dim in tensor.shape.dim)):
            raise Inexact
        return tuple(dim.dim_value for dim in tensor.shape.dim)

    def add(self, kind: str, *inputs: str | float, **options: Any) -> str:
        """Adds a node and returns its output. A number becomes a constant of the first input's type."""
        operands = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        suffix = f"{PART}{len(self.nodes)}"
        name, output = node_name(self.node) + suffix, self.node.output[0] + suffix
        self.nodes.append(helper.make_node(kind, operands, [output], name, self.node.doc_string, **options))
        return output

    def constant(self, values: Any, element: int | None = None) -> str:
        dtype = helper.tensor_dtype_to_np_dtype(element or self.element(self.node.input[0]))
        name = f"{self.node.output[0]}{PART}:constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def reshaped(self, name: str, *shape: int) -> str:
        return self.add("Reshape", name, self.constant(shape, TensorProto.INT64))

    def mean(self, name: str, axes: list[int]) -> str:
        if self._opset < _REDUCTIONS_TAKE_AXES:
            return self.add("ReduceMean", name, axes=axes)
        return self.add("ReduceMean", name, self.constant(axes, TensorProto.INT64))

    def normalized(self, name: str, axes: list[int], is_centred: bool = True) -> str:
        """Normalises in fp32 or wider, as the operators do, since squares overflow fp16."""
        element = self.element(self.node.input[0])
        wide = element if element == TensorProto.DOUBLE else TensorProto.FLOAT
        name = name if wide == element else self.add("Cast", name, to=wide)
        name = self.add("Sub", name, self.mean(name, axes)) if is_centred else name
        variance = self.mean(self.add("Pow", name, self.constant(2, wide)), axes)
        epsilon = self.constant(self.options.get("epsilon", 1e-5), wide)
        name = self.add("Div", name, self.add("Sqrt", self.add("Add", variance, epsilon)))
        return name if wide == element else self.add("Cast", name, to=element)

    def axes_from(self, name: str) -> list[int]:
        axis = self.options.get("axis", -1)
        return list(range(axis, 0 if axis < 0 else len(self.shape(name))))


def _gelu(new: Expansion, x: str) -> None:
    if new.options.get("approximate") == b"tanh":
        cubic = new.add("Add", x, new.add("Mul", new.add("Mul", new.add("Mul", x, x), x), 0.044715))
        curve = new.add("Tanh", new.add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = new.add("Erf", new.add("Div", x, math.sqrt(2)))
    new.add("Mul", new.add("Mul", x, new.add("Add", curve, 1)), 0.5)


def _layer_normalization(new: Expansion, x: str, scale: str, shift: str = "") -> None:
    scaled = new.add("Mul", new.normalized(x, new.axes_from(x)), scale)
    if shift:
        new.add("Add", scaled, shift)


def _rms_normalization(new: Expansion, x: str, scale: str) -> None:
    new.add("Mul", new.normalized(x, new.axes_from(x), is_centred=False), scale)


def _swish(new: Expansion, x: str) -> None:
    new.add("Mul", x, new.add("Sigmoid", new.add("Mul", x, new.options.get("alpha", 1))))


def _group_normalization(new: Expansion, x: str, scale: str, shift: str) -> None:
    shape, groups = new.shape(x), new.options["num_groups"]
    normal = new.normalized(new.reshaped(x, shape[0], groups, -1), [-1])
    # The scale is for each group in opset 18, and for each channel from opset 21.
    (count,) = new.shape(scale)
    scaled = new.add("Mul", new.reshaped(normal, shape[0], count, -1), new.reshaped(scale, count, 1))
    new.reshaped(new.add("Add", scaled, new.reshaped(shift, count, 1)), *shape)


def _attention(new: Expansion, query: str, key: str, value: str, mask: str = "", *caches: str) -> None:
    shape, keys = new.shape(query), new.shape(key)
    settings = {name for name, setting in new.options.items() if setting}
    is_plain = settings <= {"scale", "is_causal", "q_num_heads", "kv_num_heads"} and not any(caches)
    if not is_plain or len(shape) != 4 or shape[1] != keys[1] or (mask and new.shape(mask)[-1] != keys[2]):
        raise Inexact
    root = math.sqrt(new.options.get("scale", shape[-1] ** -0.5))
    across = new.add("Transpose", new.add("Mul", key, root), perm=[0, 1, 3, 2])
    scores = new.add("MatMul", new.add("Mul", query, root), across)
    if new.options.get("is_causal"):
        scores = new.add("Add", scores, new.constant(np.triu(np.full((shape[2], keys[2]), -np.inf), 1)))
    if mask and new.element(mask) == TensorProto.BOOL:
        mask = new.add("Where", mask, 0, -math.inf)
    new.add("MatMul", new.add("Softmax", new.add("Add", scores, mask) if mask else scores, axis=3), value)


# Each is called with an `Expansion` and the node's inputs. The last node that it adds gives the output.
EXPANSIONS: dict[str, Callable[..., object]] = {
    "Attention": _attention,
    "CastLike": lambda new, x, like: new.add("Cast", x, to=new.element(like)),
    "Gelu": _gelu,
    "GroupNormalization": _group_normalization,
    "HardSwish": lambda new, x: new.add("Mul", x, new.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    "LayerNormalization": _layer_normalization,
    "Mish": lambda new, x: new.add("Mul", x, new.add("Tanh", new.add("Softplus", x))),
    "RMSNormalization": _rms_normalization,
    "Swish": _swish,
}
