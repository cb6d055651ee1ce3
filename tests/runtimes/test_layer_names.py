"""A backend says what a layer's name may mean, and the host finds the source's layers from that."""

import pytest
from onnx.helper import make_node

from bench.agent.backends.tensorrt_layers import describe_layer
from bench.devices import replies
from bench.runtimes.layers import LayerNames

NODES = [
    make_node("Conv", ["x"], ["a"], "conv"),
    make_node("Relu", ["a"], ["b"], "relu"),
    make_node("MaxPool", ["b"], ["c"], "pool (3, 3)"),
    make_node("Softmax", ["c"], ["prob"]),
]
NAMES = LayerNames({name: [name] for name in ("conv", "relu", "pool (3, 3)", "prob")}, NODES)


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("conv + PWN(relu)", ["conv", "relu"]),
        ("conv", ["conv", "relu"]),
        ("pool (3, 3)", ["pool (3, 3)"]),
        ("{ForeignNode[relu...node_of_prob]}", ["relu", "prob"]),
        ("Reformatting CopyNode for Input Tensor 0 to conv + relu", []),
    ],
)
def test_the_names_of_old_tensorrt_give_the_source_s_layers(name, sources):
    assert NAMES.sources([replies.ReportedLayer(**describe_layer({"Name": name}))]) == [sources]


def test_a_layer_that_is_named_after_a_tensor_has_all_that_was_folded_into_it():
    assert NAMES.sources([replies.ReportedLayer("b_nchwc", name_parts=["b"], tensor="b")]) == [
        ["conv", "relu"]
    ]
