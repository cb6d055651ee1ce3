"""Each node's shape, parameters and MACs."""

import math

import onnx

from bench.frontends.base import LayerSummary
from bench.graph import Graph, Shape, node_name

_FLOAT_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
# Their constant inputs are settings, not learned values.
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
        t.name: math.prod(t.dims) for t in graph.skeleton.graph.initializer if t.data_type in _FLOAT_TYPES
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
    """The tensors whose shapes the count of MACs needs."""
    multipliers = (
        n for n in graph.skeleton.graph.node if n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    )
    return [name for node in multipliers for name in (*node.input[:2], *node.output)]


def _macs(node: onnx.NodeProto, shapes: dict[str, Shape]) -> int:
    names = (*node.input[:2], *node.output)
    if len(names) != 3 or not all(name in shapes for name in names):
        return 0
    x, weights, y = (shapes[name] for name in names)
    match node.op_type:
        case "Conv":
            return math.prod(y) * math.prod(weights[1:])
        case "ConvTranspose":
            return math.prod(x) * math.prod(weights[1:])
        case "Gemm":
            return math.prod(x) * y[-1]
        case "MatMul":
            return math.prod(y) * x[-1]
    return 0
