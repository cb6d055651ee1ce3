"""Writes a decoder's weights in the forms that OpenVINO's kernels read, in fp32 or as integers.

Integers are followed by the steps that widen them. OpenVINO recognises those, and does them in its kernels.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper

from bench.converters.decoders.exporting import MATRIX
from bench.converters.decoders.quantizing import QuantizedWeights
from bench.core.external import Files, apart
from bench.core.graph import Array, Graph
from bench.precision.weights import Grid, QuantizedMatrix, quantized_matrix

# By the bits, and whether they are signed. Signed integers need no zero points, and their kernels are faster.
_TYPES = {
    (4, True): TensorProto.INT4,
    (4, False): TensorProto.UINT4,
    (8, True): TensorProto.INT8,
    (8, False): TensorProto.UINT8,
}
_TABLE_GRID = Grid(8, 32, is_symmetric=True)  # a step reads one row, so fewer bits would save no time


def files_for_openvino(graph: Graph, weights: QuantizedWeights | None, vocabulary: int) -> Files:
    quantized, common = (weights.layers, weights.common_rows) if weights else ({}, {})
    writer, nodes = _Writer(), graph.skeleton.graph.node
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"}
    for name, values in graph.weights.items():
        is_token_table = name in tables and values.ndim == 2 and len(values) == vocabulary
        if _path_of(name) in quantized.keys() - common:
            writer.add_matrix(quantized[_path_of(name)], name)
        elif quantized and is_token_table and values.shape[1] % _TABLE_GRID.group_size == 0:
            writer.add_integers(quantized_matrix(torch.tensor(values), _TABLE_GRID), name)
        else:
            writer.add_plain(values, name)
    for node in nodes:
        if node.op_type == "MatMul" and (path := _path_of(node.input[1])) in common:
            writer.add_product(node, [common[path], quantized[path].without(len(common[path].scales))])
        else:
            writer.nodes.append(node)
    return writer.retyped(apart(graph.rewritten(writer.nodes, writer.weights)))


def _path_of(weight: str) -> str:
    """Returns the path of the linear layer whose matrix this is, or nothing."""
    return weight.removesuffix(MATRIX) if weight.endswith(MATRIX) else ""


class _Writer:
    def __init__(self) -> None:
        self.nodes, self.weights = list[NodeProto](), dict[str, Array]()
        self._names: dict[object, str] = {}  # of the plain weights, by their place in memory
        self._packed: dict[str, tuple[int, tuple[int, ...]]] = {}  # the type and shape that bytes stand for

    def add(self, kind: str, inputs: list[str], output: str) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output]))
        return output

    def add_plain(self, values: Array, name: str) -> None:
        """Keeps the model's own layout, so that nothing is copied and tied weights are stored once."""
        is_turned = name.endswith(MATRIX) and not values.flags.c_contiguous
        values, own = (values.T, f"{name}:rows") if is_turned else (values, name)
        stored = self._names.setdefault((values.ctypes.data, values.shape, values.strides), own)
        self.weights[stored] = values
        if stored != name:
            self.add("Transpose" if is_turned else "Identity", [stored], name)

    def add_product(self, product: NodeProto, parts: Sequence[QuantizedMatrix]) -> None:
        """Adds a product for each part of a layer's outputs, since a kernel takes one type of integers."""
        source, output, pieces = product.input[0], product.output[0], []
        for index, part in enumerate(parts):
            matrix = self.add_matrix(part, f"{output}:matrix.{index}")
            pieces.append(self.add("MatMul", [source, matrix], f"{output}:part.{index}"))
        self.nodes.append(helper.make_node("Concat", pieces, [output], axis=-1))

    def add_matrix(self, matrix: QuantizedMatrix, name: str) -> str:
        return self.add("Transpose", [self.add_integers(matrix, f"{name}:rows")], name)

    def add_integers(self, matrix: QuantizedMatrix, name: str) -> str:
        bits, is_signed = matrix.bits, matrix.is_symmetric
        integers = matrix.integers.reshape(*matrix.scales.shape, -1)
        if is_signed:  # flipping the highest bit subtracts the zero point
            values = self._widened(integers ^ 2 ** (bits - 1), bits, is_signed, f"{name}:integers")
        else:
            values = self._widened(integers, bits, is_signed, f"{name}:integers")
            zero_points = self._widened(matrix.zero_points[..., None], bits, is_signed, f"{name}:zero_points")
            values = self.add("Sub", [values, zero_points], f"{name}:centred")
        self.weights[f"{name}:scales"] = matrix.scales[..., None]
        self.weights[f"{name}:shape"] = np.array(matrix.integers.shape, np.int64)
        groups = self.add("Mul", [values, f"{name}:scales"], f"{name}:groups")
        return self.add("Reshape", [groups, f"{name}:shape"], name)

    def _widened(self, integers: Array, bits: int, is_signed: bool, name: str) -> str:
        self._packed[name] = _TYPES[bits, is_signed], integers.shape
        if bits == 4:
            even = np.pad(integers.ravel(), (0, integers.size % 2))
            integers = even[::2] | even[1::2] << 4
        self.weights[name] = integers
        self.nodes.append(helper.make_node("Cast", [name], [f"{name}:floats"], to=TensorProto.FLOAT))
        return f"{name}:floats"

    def retyped(self, files: Files) -> Files:
        """Gives the packed bytes their real types, which NumPy lacks."""
        model = onnx.ModelProto.FromString(b"".join(files.model))
        for tensor in model.graph.initializer:
            if tensor.name in self._packed:
                tensor.data_type, tensor.dims[:] = self._packed[tensor.name]
        return replace(files, model=[model.SerializeToString()])
