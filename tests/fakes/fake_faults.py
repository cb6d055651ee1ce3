"""Faults that a builder could have, planted in the graph that the stand-in runs."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def planted(model, kind, name="", reader="", factor="1.5"):
    """node: that node's output is scaled. fusion: only while `reader` is there and the output is not exposed.

    rounds: fp16 tensors overflow, which ONNX Runtime's never do, as it computes them in fp32.
    """
    model = onnx.ModelProto.FromString(model)
    graph, nodes = model.graph, []
    exposed, names = {output.name for output in graph.output}, {node.name for node in graph.node}
    for node in list(graph.node):
        nodes.append(node)
        tensor = node.output[0]
        is_half, is_hidden = tensor.endswith(":fp16"), tensor.replace(":fp16", "") not in exposed
        if kind == "rounds" and is_half:
            node.output[0] += "~"
            nodes += _overflowing(tensor)
        elif node.name == name and (kind == "node" or (is_hidden and reader in names)):
            node.output[0] += "~"
            nodes += [
                _constant("factor~", float(factor), is_half),
                _node("Mul", tensor, "factor~", to=tensor),
            ]
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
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
