"""Works out each node's output shapes, parameter count and MACs."""

import math

import onnx

from bench.core.graph import Graph, Shape, node_name
from bench.core.net import LayerSummary

_FLOAT_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
_BYTE_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT8E4M3FN)
# Maps each multiplying operator to the basic operator that it is counted as and the index of its weights.
_MULTIPLIERS = {
    **{kind: (kind, 1) for kind in ("Conv", "ConvTranspose", "Gemm", "MatMul")},
    **{f"{kind}Integer": (kind, 1) for kind in ("Conv", "MatMul")},
    **{f"QLinear{kind}": (kind, 3) for kind in ("Conv", "MatMul")},
    "QGemm": ("Gemm", 3),
}
# The constant inputs of these operators are settings, not learned parameters.
_UNLEARNED = ("Resize", "Upsample", "Clip", "Pad", "Pow", "Dropout", "Range")


def known_shapes(graph: Graph) -> dict[str, Shape]:
    return {
        name: tuple(dim.dim_value for dim in tensor.shape.dim)
        for name, tensor in graph.inferred_types().items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }


def summarize_nodes(graph: Graph, shapes: dict[str, Shape], batch: int) -> list[LayerSummary]:
    uncounted = {name: array.size for name, array in graph.weights.items() if array.ndim}
    uncounted |= {
        t.name: math.prod(t.dims)
        for t in graph.skeleton.graph.initializer
        if t.data_type in _FLOAT_TYPES or (t.data_type in _BYTE_TYPES and len(t.dims) > 1)
    }
    return [
        LayerSummary(
            name=node_name(node),
            type=node.op_type,
            outputs={name: shapes[name] for name in node.output if name in shapes},
            parameters=sum(uncounted.pop(name, 0) for name in node.input if node.op_type not in _UNLEARNED),
            macs=_macs(node, shapes) // batch,
        )
        for node in graph.skeleton.graph.node
    ]


def needed_shapes(graph: Graph) -> list[str]:
    """Returns the tensors whose shapes are needed to count MACs."""
    return [name for node in graph.skeleton.graph.node for name in _operands(node)]


def _operands(node: onnx.NodeProto) -> tuple[str, ...]:
    if node.op_type not in _MULTIPLIERS:
        return ()
    position = _MULTIPLIERS[node.op_type][1]
    return (*node.input[:1], *node.input[position : position + 1], *node.output)


def _macs(node: onnx.NodeProto, shapes: dict[str, Shape]) -> int:
    names = _operands(node)
    if len(names) != 3 or not all(name in shapes for name in names):
        return 0
    x, weights, y = (shapes[name] for name in names)
    match _MULTIPLIERS[node.op_type][0]:
        case "Conv":
            return math.prod(y) * math.prod(weights[1:])
        case "ConvTranspose":
            return math.prod(x) * math.prod(weights[1:])
        case "Gemm":
            return math.prod(x) * y[-1]
        case "MatMul":
            return math.prod(y) * x[-1]
    return 0
