"""Detects how a graph differs from a plain fp32 network: its stored precision, random nodes and plugins."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, numpy_helper

from bench.core.graph import Graph, all_nodes, node_name
from bench.frontends.base import Card, noted_labels, words

_QUANTIZED_TYPES = {
    "int4": ("INT4", "UINT4"),
    "fp4": ("FLOAT4E2M1",),
    "fp8": ("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"),
    "int16": ("INT16", "UINT16"),
}
_FLOAT_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16, "fp64": TensorProto.DOUBLE}
_MULTIPLIERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN", "Attention")
INTEGER_MULTIPLIERS = words(
    "MatMulInteger ConvInteger MatMulIntegerToFloat DynamicQuantizeMatMul MatMulNBits QLinearConv "
    "QLinearMatMul QGemm QAttention"
)
_RANDOM = words("RandomNormal RandomUniform RandomNormalLike RandomUniformLike Multinomial Bernoulli")
_RUNTIME_DOMAINS = ("com.microsoft",)  # ONNX Runtime's own operators


def stored_precision(graph: Graph) -> str | None:
    """Returns the precision that the file computes in, or None for fp32."""
    nodes, types = list(_nodes(graph)), graph.inferred_types()
    if any(node.op_type in ("MatMulNBits", "MatMulBnb4") for node in nodes):
        return "int4"
    if quantizers := [node for node in nodes if _quantizes(node)]:
        tensors = (name for node in quantizers for name in (*node.input, *node.output) if name in types)
        used = {TensorProto.DataType.Name(types[name].elem_type) for name in tensors}
        return next((label for label, names in _QUANTIZED_TYPES.items() if used.intersection(names)), "int8")
    # Look at the type of the arithmetic, since weights may be stored in fp16 but cast up to fp32 for use.
    working = [n for n in nodes if n.op_type in _MULTIPLIERS] or [n for n in nodes if "Cast" not in n.op_type]
    elements = {types[name].elem_type for node in working for name in node.input[:1] if name in types}
    return next((label for label, element in _FLOAT_TYPES.items() if element in elements), None)


def card_of(model: onnx.ModelProto) -> Card:
    """Reads the notes that Ultralytics leaves in its exports."""
    notes = {entry.key: entry.value for entry in model.metadata_props}
    if notes.get("task") not in ("detect", "segment", "pose", "obb"):
        return Card(notes=notes)
    return Card("detection", noted_labels(notes), preset="yolo", notes=notes)


def random_node(graph: Graph) -> str | None:
    constants = {tensor.name: tensor for tensor in graph.skeleton.graph.initializer}
    for node in _nodes(graph):
        has_mode = node.op_type == "Dropout" and len(node.input) > 2
        training = constants.get(node.input[2]) if has_mode else None
        if node.op_type in _RANDOM or (training and numpy_helper.to_array(training).any()):
            return f'"{node_name(node)}" ({node.op_type})'
    return None


def plugin_problem(graph: Graph) -> str | None:
    """Describes the first plugin or custom operator, if any, in a graph that ONNX Runtime has rejected."""
    functions = {(function.domain, function.name) for function in graph.skeleton.functions}
    for node in _nodes(graph):
        domain = "" if node.domain == "ai.onnx" else node.domain
        is_known = onnx.defs.has(node.op_type, domain) or (domain, node.op_type) in functions
        if not is_known and domain not in _RUNTIME_DOMAINS:
            kind = f"{domain}.{node.op_type}" if domain else node.op_type
            flag = f"--output {node.input[0]}" if node.input else "--output"
            return (
                f'the node "{node_name(node)}" is a {kind}, which is a plugin or custom operator and not '
                "part of ONNX, so no reference can run it. Export the net with standard operators, or stop "
                f"before that node with {flag}"
            )
    return None


def _nodes(graph: Graph) -> Iterator[onnx.NodeProto]:
    yield from all_nodes(graph.skeleton.graph.node)
    for function in graph.skeleton.functions:
        yield from all_nodes(function.node)


def _quantizes(node: onnx.NodeProto) -> bool:
    kind = node.op_type
    return "quantize" in kind.lower() or kind.startswith("QLinear") or kind in INTEGER_MULTIPLIERS
