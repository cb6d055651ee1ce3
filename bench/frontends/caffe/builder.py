"""Collects ONNX nodes and constants, then names and assembles them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.core.graph import Array, Graph, Shape, live_nodes
from bench.frontends.base import with_tensor_names

# The oldest IR version for each opset, since old runtimes refuse newer ones.
IR_VERSIONS = {11: 6, 13: 7}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape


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

    def sources_of(self, tensor: Tensor) -> set[str]:
        return live_nodes(self._nodes, [tensor.name])[1]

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
