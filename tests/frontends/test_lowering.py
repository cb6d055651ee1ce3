"""A graph is rewritten to an older opset only where it computes the same."""

import numpy as np
import onnx
import pytest

from bench.core.graph import Graph
from bench.frontends.onnx.counting import known_shapes, summarize_nodes
from bench.frontends.onnx.lowering import nearest_to, opset_of
from bench.frontends.onnx.probe import evaluate
from tests.support.tiny_onnx import noise, parsed

CONSTANTS = {
    **{
        "six": noise(6),
        "four": noise(4),
        "two": noise(2),
        "bias": noise(5, 5),
        "allowed": np.tri(5, dtype=bool),
    },
    **{
        "last": [-1],
        "sides": [2, 3],
        "shape": [2, -1],
        "pads": [0, 0, 1, 1] * 2,
        "scales": np.float32([1, 1, 2, 2]),
    },
    "grid": noise(2, 3, 3, 2),
}


def graph_of(body, opset):
    model = parsed(f"g (float[2,4,5,6] x) => (float[] y) {{ {body} }}", opset, **CONSTANTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return Graph.from_model(model)


@pytest.mark.parametrize(
    ("body", "opset", "oldest"),
    [
        ("y = Gelu(x)", 20, 11),
        ('y = Gelu<approximate="tanh">(x)', 20, 11),
        ("y = Mish(x)", 18, 11),
        ("y = HardSwish(x)", 20, 11),
        ("y = LayerNormalization<epsilon=0.1>(x, six, six)", 20, 11),
        ("y = LayerNormalization<axis=2>(x, six)", 17, 11),
        ("y = RMSNormalization(x, six)", 23, 11),
        ("y = GroupNormalization<num_groups=2>(x, four, four)", 21, 11),
        ("y = Attention(x, x, x)", 23, 11),
        ("y = Attention<is_causal=1, scale=0.2>(x, x, x)", 23, 11),
        ("y = Attention(x, x, x, bias)", 23, 11),
        ("y = Attention(x, x, x, allowed)", 23, 11),
        ("y = Attention<softcap=2.0>(x, x, x)", 23, 23),
        ("y = ReduceMean<keepdims=0>(x, sides)", 18, 11),
        ("y = ReduceMax(x)", 20, 11),
        ("y = ReduceSum<noop_with_empty_axes=1>(x)", 18, 13),
        ("y = ReduceMean<noop_with_empty_axes=1>(x)", 18, 18),
        ("a, y = Split<axis=2, num_outputs=2>(x)", 18, 11),
        ("a, y = Split<axis=3, num_outputs=2>(x)", 18, 11),
        ("y = Reshape<allowzero=1>(x, shape)", 21, 11),
        ("y = Unsqueeze(x, last)", 21, 11),
        ("y = Softmax(x)", 18, 11),
        ("y = Softmax<axis=1>(x)", 18, 13),
        ('y = Pad<mode="reflect">(x, pads)', 19, 11),
        ('y = Pad<mode="wrap">(x, pads)', 21, 19),
        ('y = Resize<mode="linear", antialias=0>(x, , scales)', 19, 11),
        ('y = Resize<mode="linear", antialias=1>(x, , scales)', 19, 18),
        ('y = GridSample<mode="cubic">(x, grid)', 20, 16),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)", 19, 11),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(x)", 19, 19),
        ("y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", 22, 22),
        ("y = BatchNormalization<training_mode=0, epsilon=9.0>(x, four, four, four, four)", 18, 11),
        ("a = Gelu(x) y = Trilu(a)", 20, 14),
    ],
)
def test_it_goes_as_low_as_is_exact(body, opset, oldest):
    graph, feed = graph_of(body, opset), {"x": noise(2, 4, 5, 6, seed=1)}
    for wanted in (11, 13, 17):
        lowered = nearest_to(graph, wanted)
        assert opset_of(lowered) == min(opset, max(wanted, oldest))
        model = lowered.to_model()
        model.graph.output[0].type.tensor_type.shape.dim.add()
        onnx.checker.check_model(model)
        np.testing.assert_allclose(evaluate(lowered, feed)[0]["y"], evaluate(graph, feed)[0]["y"], 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("body", "macs"),
    [
        ("y = Attention(x, x, x)", 2 * 4 * 5 * 5 * 6),
        ('y = Einsum<equation="...qd,...kd->...qk">(x, x)', 4 * 5 * 5 * 6),
    ],
)
def test_attention_is_counted(body, macs):
    graph = graph_of(body, 23)
    assert summarize_nodes(graph, known_shapes(graph), 2)[0].macs == macs
