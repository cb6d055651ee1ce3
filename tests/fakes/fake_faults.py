"""Faults that a builder could have, planted in the graph that the stand-in runs."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def planted(model, kind, name="", reader="", factor="1.5"):
    """node: that node's output is scaled. fusion: only while `reader` is there and the output is not exposed.

    scale: that node's input is dequantised by another scale than it was quantised by.
    rounds: fp16 tensors overflow, which ONNX Runtime's never do, as it computes them in fp32.
    """
    model = onnx.ModelProto.FromString(model)
    graph, nodes = model.graph, []
    exposed, names = {output.name for output in graph.output}, {node.name for node in graph.node}
    misread = [node.input[0] for node in graph.node if (kind, node.name) == ("scale", name)]
    for node in list(graph.node):
        nodes.append(node)
        tensor = node.output[0]
        is_half, is_hidden = tensor.endswith(":fp16"), tensor.replace(":fp16", "") not in exposed
        if kind == "rounds" and is_half:
            node.output[0] += "~"
            nodes += _overflowing(tensor)
        elif tensor in misread or (node.name == name and (kind == "node" or (is_hidden and reader in names))):
            node.output[0] += "~"
            nodes += [
                _constant("factor~", float(factor), is_half),
                _node("Mul", tensor, "factor~", to=tensor),
            ]
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
    return model.SerializeToString()


def in_floats(model):
    """ONNX Runtime computes nothing in bf16, so only the weights stay rounded."""
    model = onnx.ModelProto.FromString(model)
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.BFLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f4"), tensor.name))
    for node in model.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.BFLOAT16:
            node.attribute[0].i = onnx.TensorProto.FLOAT
    return model.SerializeToString()


def with_misread_bounds(model):
    """The parsers before 8.5 read four bytes of a bound that has two."""
    model = onnx.ModelProto.FromString(model)
    bounds = {name for node in model.graph.node if node.op_type == "Clip" for name in node.input[1:]}
    for tensor in model.graph.initializer:
        if tensor.name in bounds and tensor.data_type == tensor.FLOAT16:
            tensor.raw_data = np.frombuffer(tensor.raw_data + bytes(2), "f4").astype("f2").tobytes()
    return model.SerializeToString()


def _constant(name, value, is_half):
    array = np.array(value, np.float16 if is_half else np.float32)
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def _node(kind, tensor, *others, to):
    return helper.make_node(kind, [tensor + "~", *others], [to])


def _overflowing(tensor):
    return [
        _constant(tensor + "~max", 65504, True),
        _constant(tensor + "~inf", np.inf, True),
        _node("Greater", tensor, tensor + "~max", to=tensor + "~over"),
        helper.make_node("Where", [tensor + "~over", tensor + "~inf", tensor + "~"], [tensor]),
    ]
