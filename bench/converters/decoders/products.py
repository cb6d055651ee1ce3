"""Gives the linear layers of an exported decoder to ONNX Runtime's own kernels, in fp32 or as integers."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper

from bench.converters.decoders.exporting import MATRIX
from bench.converters.decoders.fusing import ATTENTION, DOMAIN
from bench.converters.decoders.quantizing import QuantizedWeights
from bench.core.graph import Array, Graph
from bench.precision.weights import Grid, QuantizedMatrix, quantized_matrix

# Values of `accuracy_level`. Only the second is quick for one token. It rounds each group of activations too.
_IN_FP32, _IN_8_BITS = 1, 4
_TABLE_GROUP = 32


def with_own_products(
    graph: Graph, weights: QuantizedWeights | None, vocabulary: int, is_step: bool = True
) -> Graph:
    quantized, common = (weights.layers, weights.common_rows) if weights else ({}, {})
    rewriter = _Rewriter(graph, quantized, _IN_8_BITS if is_step else _IN_FP32)
    for node in graph.skeleton.graph.node:
        table = graph.weights.get(node.input[0]) if node.op_type == "Gather" else None
        if (path := _path_of(node)) in common:
            rewriter.add_head(node, path, common[path])
        elif path:
            rewriter.add_product([node], node.output[0])
        elif node.op_type == ATTENTION:
            rewriter.add_attention(node)
        elif quantized and table is not None and _is_token_table(table, vocabulary):
            rewriter.add_lookup(node, table)
        else:
            rewriter.nodes.append(node)
    result = graph.rewritten(rewriter.nodes, rewriter.weights)
    if all(opset.domain != DOMAIN for opset in result.skeleton.opset_import):
        result.skeleton.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return result


def _path_of(node: NodeProto) -> str:
    """Returns the path of the linear layer whose product this is, or nothing."""
    is_linear = node.op_type == "MatMul" and node.input[1].endswith(MATRIX)
    return node.input[1].removesuffix(MATRIX) if is_linear else ""


def _is_token_table(table: Array, vocabulary: int) -> bool:
    return table.ndim == 2 and len(table) == vocabulary and table.shape[1] % _TABLE_GROUP == 0


class _Rewriter:
    def __init__(self, graph: Graph, quantized: Mapping[str, QuantizedMatrix], accuracy: int) -> None:
        self._accuracy = accuracy
        self.nodes, self.weights, self._quantized = list[NodeProto](), dict(graph.weights), quantized
        self._writers = {name: node for node in graph.skeleton.graph.node for name in node.output}

    def add_product(self, products: Sequence[NodeProto], output: str) -> None:
        """Adds one node for linear layers that read the same tensor, with their outputs side by side."""
        source, paths = products[0].input[0], [_path_of(node) for node in products]
        if paths[0] not in self._quantized:
            # PyTorch's own layout needs no copy, and the kernel packs the matrix anyway.
            matrix = _stacked([self.weights[path + MATRIX].T for path in paths])
            is_plain = not matrix.flags.c_contiguous
            name = self._weight("+".join(paths), matrix.T if is_plain else matrix)
            self._add("FusedMatMul", [source, name], output, domain=DOMAIN, transB=int(not is_plain))
            return
        self._add_quantized(source, [self._quantized[path] for path in paths], "+".join(paths), output)

    def add_head(self, node: NodeProto, path: str, common: QuantizedMatrix) -> None:
        """Adds a product for the first tokens, which have more bits, and another for the rest."""
        source, output, rest = (
            node.input[0],
            node.output[0],
            self._quantized[path].without(len(common.scales)),
        )
        self._add_quantized(source, [common], f"{path}:common", f"{output}:common")
        self._add_quantized(source, [rest], path, f"{output}:rest")
        self._add("Concat", [f"{output}:common", f"{output}:rest"], output, axis=-1)

    def add_attention(self, node: NodeProto) -> None:
        """The kernel also takes its queries, keys and values as one tensor, which one product can give."""
        layers = [layer for name in node.input[:3] if (layer := self._layer_behind(name))]
        forms = {(product.input[0], self._bits_of(product)) for product, _ in layers}
        if len(layers) < 3 or len(forms) > 1:
            self.nodes.append(node)
            return
        joined, bias = f"{node.output[0]}:joined", np.concatenate([bias for _, bias in layers])
        self.add_product([product for product, _ in layers], joined)
        if bias.any():
            joined = self._add("Add", [joined, self._weight(f"{joined}:bias", bias)], f"{joined}:biased")
        self.nodes.append(NodeProto.FromString(node.SerializeToString()))
        self.nodes[-1].input[:3] = joined, "", ""

    def add_lookup(self, node: NodeProto, table: Array) -> None:
        """Keeps the tokens' embeddings in 8 bits. A step reads one row, so fewer would save no time."""
        (name, tokens), output = node.input, node.output[0]
        matrix = quantized_matrix(torch.tensor(table), Grid(8, _TABLE_GROUP, is_symmetric=True))
        signed = (matrix.integers ^ 0x80).view(np.int8).reshape(*matrix.scales.shape, -1)
        rows = self._add("Gather", [self._weight(f"{name}:integers", signed), tokens], f"{output}:integers")
        rows = self._add("Cast", [rows], f"{output}:floats", to=TensorProto.FLOAT)
        scales = self._weight(f"{name}:scales", matrix.scales[..., None])
        scales = self._add("Gather", [scales, tokens], f"{output}:scales")
        groups = self._add("Mul", [rows, scales], f"{output}:groups")
        width = np.array(table.shape[1:], np.int64)
        sizes = [self._add("Shape", [tokens], f"{output}:sizes"), self._weight(f"{name}:width", width)]
        self._add("Reshape", [groups, self._add("Concat", sizes, f"{output}:shape", axis=0)], output)

    def _add_quantized(self, source: str, parts: Sequence[QuantizedMatrix], name: str, output: str) -> None:
        bits, size, scales = parts[0].bits, parts[0].group_size, _stacked([part.scales for part in parts])
        integers = _stacked([_packed(part.integers, bits) for part in parts]).reshape(*scales.shape, -1)
        inputs = [source, self._weight(f"{name}:integers", integers), self._weight(f"{name}:scales", scales)]
        if not all(part.is_symmetric for part in parts):
            zero_points = _stacked([_packed(part.zero_points, bits) for part in parts])
            inputs.append(self._weight(f"{name}:zero_points", zero_points))
        form = {"K": scales.shape[1] * size, "N": len(scales), "bits": bits, "block_size": size}
        self._add("MatMulNBits", inputs, output, domain=DOMAIN, accuracy_level=self._accuracy, **form)

    def _bits_of(self, product: NodeProto) -> int | None:
        matrix = self._quantized.get(_path_of(product))
        return matrix.bits if matrix else None

    def _layer_behind(self, name: str) -> tuple[NodeProto, Array] | None:
        """Returns the product and the bias of the linear layer that writes a tensor, if one does."""
        node, bias = self._writers[name], None
        if node.op_type == "Add" and node.input[1] in self.weights and node.input[0] in self._writers:
            node, bias = self._writers[node.input[0]], self.weights[node.input[1]]
        if not _path_of(node):
            return None
        return node, np.zeros(self.weights[node.input[1]].shape[1], np.float32) if bias is None else bias

    def _add(self, kind: str, inputs: list[str], output: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], f"{output}:node", **attributes))  # type: ignore[arg-type]
        return output

    def _weight(self, name: str, values: Array) -> str:
        self.weights[name] = values
        return name


def _stacked(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _packed(integers: Array, bits: int) -> Array:
    """Puts each pair of 4-bit integers of a row in a byte, with the first in the low half."""
    if bits == 8:
        return integers
    even = np.pad(integers, ((0, 0), (0, integers.shape[1] % 2)))
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)
