"""Rewrites a graph to an older opset, for a runtime that lacks the newer operators.

ONNX's own converter cannot go down past opset 18 for most networks. A graph is rewritten whole or not at all.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from bench.core.graph import Array, Graph, Shape, all_nodes, attributes_of, node_name
from bench.frontends.onnx.counting import known_shapes

PART = ":lowered"  # separates the original node's name from the number of a node that replaces it
_REDUCTIONS_TAKE_AXES = 18
_OWN_DOMAINS = ("", "ai.onnx")
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset from which an operator's second input took the place of an attribute, and that attribute.
_FORMER_ATTRIBUTES = {
    **{f"Reduce{kind}": (18, "axes") for kind in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, "axes")),
    "Split": (13, "split"),
}
# The opset in which an operator's meaning changed in a way that its schema does not show.
_NEW_MEANINGS = {"DFT": 20, "RoiAlign": 16, "QuantizeLinear": 13, "DequantizeLinear": 13}
# The opset that added a value to an existing attribute.
_NEW_VALUES = {b"wrap": 19, b"half_pixel_symmetric": 19, b"max": 18, b"min": 18}


class Inexact(Exception):
    """The node has no exact equivalent in the older opset."""


class Expansion:
    """Collects the nodes and constants that replace one node."""

    def __init__(
        self,
        node: onnx.NodeProto,
        types: Mapping[str, onnx.TypeProto.Tensor],
        opset: int,
        is_open: bool = False,
    ) -> None:
        self.is_open = is_open  # whether the graph's inputs have open sizes
        self.node, self.options, self._types, self._opset = node, attributes_of(node), types, opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def element(self, name: str) -> int:
        if name not in self._types or not self._types[name].elem_type:
            raise Inexact
        return self._types[name].elem_type

    def sizes(self, name: str) -> Shape:
        """Returns a tensor's shape, with 0 for each size that is not known, if the graph has open sizes."""
        tensor = self._types.get(name)
        if not (tensor and tensor.HasField("shape")):
            raise Inexact
        sizes = tuple(dim.dim_value for dim in tensor.shape.dim)
        if not (self.is_open or all(sizes)):
            raise Inexact
        return sizes

    def shape(self, name: str) -> Shape:
        if not all(sizes := self.sizes(name)):
            raise Inexact
        return sizes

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


def _gelu(new: Expansion, x: str) -> None:
    if new.options.get("approximate") == b"tanh":
        cubic = new.add("Add", x, new.add("Mul", new.add("Mul", new.add("Mul", x, x), x), 0.044715))
        curve = new.add("Tanh", new.add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = new.add("Erf", new.add("Div", x, math.sqrt(2)))
    new.add("Mul", new.add("Mul", x, new.add("Add", curve, 1)), 0.5)


def _layer_normalization(new: Expansion, x: str, scale: str, shift: str = "") -> None:
    axis = new.options.get("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else len(new.sizes(x))))
    is_centred = new.node.op_type != "RMSNormalization"
    scaled = new.add("Mul", new.normalized(x, axes, is_centred), scale)
    if shift:
        new.add("Add", scaled, shift)


def _swish(new: Expansion, x: str) -> None:
    new.add("Mul", x, new.add("Sigmoid", new.add("Mul", x, new.options.get("alpha", 1))))


def _group_normalization(new: Expansion, x: str, scale: str, shift: str) -> None:
    shape, groups = new.sizes(x), new.options["num_groups"]
    normal = new.normalized(new.reshaped(x, shape[0], groups, -1), [-1])
    # The scale is for each group in opset 18, and for each channel from opset 21.
    (count,) = new.shape(scale)
    scaled = new.add("Mul", new.reshaped(normal, shape[0], count, -1), new.reshaped(scale, count, 1))
    flat = new.add("Add", scaled, new.reshaped(shift, count, 1))
    if all(shape[1:]):  # an open batch is 0, which a Reshape leaves as it is
        new.reshaped(flat, *shape)
    else:
        new.add("Reshape", flat, new.add("Shape", x))


def _attention(new: Expansion, query: str, key: str, value: str, mask: str = "", *caches: str) -> None:
    shape, keys = new.sizes(query), new.sizes(key)
    settings = {name for name, setting in new.options.items() if setting}
    is_plain = settings <= {"scale", "is_causal", "q_num_heads", "kv_num_heads"} and not any(caches)
    if not is_plain or len(shape) != 4 or shape[1] != keys[1] or (mask and new.sizes(mask)[-1] != keys[2]):
        raise Inexact
    lengths = (shape[2], keys[2]) if mask or new.options.get("is_causal") else ()
    if not all((shape[1], shape[3], *lengths)):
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
    "RMSNormalization": _layer_normalization,
    "Swish": _swish,
}


def opset_of(graph: Graph) -> int:
    return max((o.version for o in graph.skeleton.opset_import if o.domain in _OWN_DOMAINS), default=0)


def nearest_to(graph: Graph, opset: int | None) -> Graph:
    """Returns the graph at `opset`, or else at the oldest opset after it that computes exactly the same."""
    if opset and opset < opset_of(graph) and not graph.skeleton.functions:
        types = graph.inferred_types()
        for attempt in range(opset, opset_of(graph)):
            with suppress(Inexact):
                return _Lowering(graph, types, attempt).graph()
    return graph


def constants_of(graph: Graph) -> Callable[[str], Array | None]:
    """Returns a function that gives a tensor's value, or None if the tensor is not a constant."""
    tensors = {tensor.name: tensor for tensor in graph.skeleton.graph.initializer}
    nodes = (node for node in all_nodes(graph.skeleton.graph.node) if node.op_type == "Constant")
    written = {node.output[0]: helper.get_attribute_value(node.attribute[0]) for node in nodes}

    def value(name: str) -> Array | None:
        found = tensors.get(name, written.get(name))
        if found is None:
            return graph.weights.get(name)
        return numpy_helper.to_array(found) if isinstance(found, TensorProto) else np.array(found)

    return value


class _Lowering:
    def __init__(self, graph: Graph, types: dict[str, onnx.TypeProto.Tensor], opset: int) -> None:
        self._graph, self._types, self._old, self._new = graph, types, opset, opset_of(graph)
        self._value = constants_of(graph)
        ports = (value.type.tensor_type for value in graph.skeleton.graph.input)
        self._is_open = not all(dim.dim_value for port in ports for dim in port.shape.dim)
        self._constants: list[onnx.TensorProto] = []

    def graph(self) -> Graph:
        skeleton = deepcopy(self._graph.skeleton)
        nodes = self._nodes(skeleton.graph.node)
        skeleton.graph.initializer.extend(self._constants)
        for opset in skeleton.opset_import:
            opset.version = self._old if opset.domain in _OWN_DOMAINS else opset.version
        skeleton.ir_version = helper.find_min_ir_version_for(skeleton.opset_import, ignore_unknown=True)
        lowered = Graph(skeleton, self._graph.weights).rewritten(nodes, self._graph.weights)
        before, after = known_shapes(self._graph), known_shapes(lowered)
        if any(after.get(name, shape) != shape for name, shape in before.items()):  # as with ceil_mode
            raise Inexact
        return lowered

    def _nodes(self, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
        return [new for node in nodes for new in self._replaced(node)]

    def _replaced(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        for body in (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH):
            inner = self._nodes(body.node)
            del body.node[:]
            body.node.extend(inner)
        kind = node.op_type
        if node.domain not in _OWN_DOMAINS or not defs.has(kind, self._new):
            return [node]
        schema = defs.get_schema(kind, self._new)
        if schema.since_version <= self._old:
            return [node]
        work = Expansion(node, self._types, self._old, self._is_open)
        if defs.has(kind, self._old) and not defs.get_schema(kind, self._old).deprecated:
            work.nodes = [self._adapted(work, schema)]
        elif kind in EXPANSIONS and not any(node.output[1:]):
            EXPANSIONS[kind](work, *node.input)
            work.nodes[-1].output[0] = node.output[0]
        else:
            raise Inexact
        self._constants += work.constants
        return work.nodes

    def _adapted(self, work: Expansion, schema: defs.OpSchema) -> onnx.NodeProto:
        node, kind, older = work.node, work.node.op_type, defs.get_schema(work.node.op_type, self._old)
        inputs, options = list(node.input), attributes_of(node)
        changes = [_NEW_VALUES.get(value, 0) for value in options.values() if isinstance(value, bytes)]
        if any(map(self._crosses, [_NEW_MEANINGS.get(kind, 0), *changes])):
            raise Inexact
        # Opset 22 drops a last window that starts in the padding, which only fixed shapes can rule out.
        if self._is_open and options.get("ceil_mode") and self._crosses(22):
            raise Inexact
        if rule := getattr(self, f"_for_{kind.lower()}", None):
            rule(work, inputs, options)
        since, attribute = _FORMER_ATTRIBUTES.get(kind, (0, ""))
        if self._crosses(since) and any(inputs[1:]):
            values = self._value(inputs.pop())
            if values is None:
                raise Inexact
            if values.size:
                options[attribute] = list(map(int, values.ravel()))
                options.pop("noop_with_empty_axes", None)
        while inputs and not inputs[-1]:
            inputs.pop()
        for name in options.keys() - older.attributes.keys():
            default = schema.attributes[name].default_value if name in schema.attributes else None
            if not (default and default.type and options.pop(name) == helper.get_attribute_value(default)):
                raise Inexact
        self._require_fit(inputs, older)
        types: dict[str, Any] = {name: attribute.type for name, attribute in older.attributes.items()}
        new = helper.make_node(kind, inputs, node.output, node.name, node.doc_string)
        new.attribute.extend(
            helper.make_attribute(name, value, attr_type=types[name].value) for name, value in options.items()
        )
        return new

    def _require_fit(self, inputs: list[str], schema: defs.OpSchema) -> None:
        if not schema.min_input <= len(inputs) <= schema.max_input:
            raise Inexact
        for place, name in enumerate(inputs):
            element = self._types[name].elem_type if name in self._types else None
            allowed = schema.inputs[min(place, len(schema.inputs) - 1)].types
            if element and f"tensor({TensorProto.DataType.Name(element).lower()})" not in allowed:
                raise Inexact

    def _crosses(self, opset: int) -> bool:
        return self._old < opset <= self._new

    # Each of these rules changes an operator's inputs and attributes in place.

    def _for_reshape(self, work: Expansion, inputs: list[str], options: dict[str, Any]) -> None:
        if self._crosses(14) and options.pop("allowzero", 0):
            sizes = self._value(inputs[1])
            if not all(work.shape(work.node.output[0]) if sizes is None else sizes):
                raise Inexact

    def _for_split(self, work: Expansion, inputs: list[str], options: dict[str, Any]) -> None:
        if self._crosses(18) and options.pop("num_outputs", None):
            sizes = [work.sizes(name)[options.get("axis", 0)] for name in work.node.output]
            if not all(sizes):
                raise Inexact
            if len(set(sizes)) > 1 and self._old < 13:
                options["split"] = sizes
            elif len(set(sizes)) > 1:
                inputs[1:] = [work.constant(sizes, TensorProto.INT64)]

    def _for_softmax(self, work: Expansion, inputs: list[str], options: dict[str, Any]) -> None:
        if self._crosses(13):  # before that, all the axes from `axis` on are one distribution
            last = len(work.sizes(inputs[0])) - 1
            if options.get("axis", -1) not in (-1, last):
                raise Inexact
            options["axis"] = last

    _for_logsoftmax = _for_hardmax = _for_softmax

    def _for_averagepool(self, work: Expansion, inputs: list[str], options: dict[str, Any]) -> None:
        if set(options.get("dilations", ())) == {1}:
            del options["dilations"]

    def _for_gridsample(self, work: Expansion, inputs: list[str], options: dict[str, Any]) -> None:
        if self._crosses(20):
            if len(work.sizes(inputs[0])) != 4:
                raise Inexact
            mode = options.get("mode", b"linear")
            options["mode"] = mode if mode == b"nearest" else b"bi" + mode

    def _for_resize(self, work: Expansion, inputs: list[str], options: dict[str, Any]) -> None:
        if self._crosses(13):  # before that, the region and the scales may be empty but not left out
            inputs[1:3] = [name or work.constant([], TensorProto.FLOAT) for name in inputs[1:3]]
