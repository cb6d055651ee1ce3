"""Small ONNX files of the kinds that exporters write."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import bench

node = helper.make_node


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32) / 4


def model(nodes, inputs, constants, output="y", opset=13):
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def save(net, name="net.onnx", **options):
    onnx.save(net, name, **options)
    return Path(name)


def classifier(batch="N", flat=(-1, 144)):
    nodes = [
        node("Conv", ["x", "w"], ["conv"]),
        node("Relu", ["conv"], ["relu"]),
        node("Constant", [], ["shape"], value=numpy_helper.from_array(np.array(flat))),
        node("Reshape", ["relu", "shape"], ["flat"]),
        node("Gemm", ["flat", "fc"], ["logits"], transB=1),
        node("Softmax", ["logits"], ["y"]),
    ]
    return model(nodes, {"x": [batch, 3, 8, 8]}, {"w": weights(4, 3, 3, 3), "fc": weights(5, 144)})


def channels_last_decoder(size=("N", "H", "W", 3)):
    nodes = [
        node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
        node("ConvTranspose", ["planes", "w"], ["up"], strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
        node("Resize", ["up", "", "scales"], ["large"], mode="nearest"),
        node("Transpose", ["large"], ["y"], perm=[0, 2, 3, 1]),
    ]
    return model(nodes, {"x": size}, {"w": weights(3, 2, 3, 3), "scales": np.float32([1, 1, 2, 2])})


def from_text(text, name="net.onnx", opset=17, **constants):
    """A graph in ONNX's own syntax. A tuple is the shape of seeded weights."""
    imports = f'["": {opset}, "ai.onnx.ml": 3, "vendor": 1]'
    net = onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}> net {text}")
    for key, value in constants.items():
        array = weights(*value) if isinstance(value, tuple) else np.asarray(value)
        net.graph.initializer.append(numpy_helper.from_array(array, key))
    return save(net, name)


def items_for(path, count=20):
    """Writes items in the range of the check's inputs, because trained weights pass in INT8 only on items."""
    random, inputs = np.random.default_rng(0), bench.load_workload(path).summary(1).inputs
    items = {name: random.uniform(-1, 1, (count, *s.shape[1:])).astype(s.dtype) for name, s in inputs.items()}
    np.savez("items.npz", **items)
    return "items.npz"
