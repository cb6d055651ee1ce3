"""Generation on ONNX Runtime: fused and plain graphs, quantised weights, and planted faults."""

import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import bench
from bench.core.errors import BenchError
from bench.core.graph import Graph, attributes_of
from bench.devices.config import add_device
from bench.precision.wiring import editable
from tests.support.generators import generated, saved_generator

PLAIN = {"fusion": "off"}


def on_cpu(folder, precision="fp32", **keywords):
    return generated(folder, "cpu", precisions=precision, **keywords)


@pytest.fixture
def sent(torch, monkeypatch):
    """Records the graphs of the decoder's step, after passing each through `sent.change`."""
    from bench.converters.decoders import onnx_runtime

    class Graphs(list):
        def change(self, graph):
            return graph

    graphs, apart = Graphs(), onnx_runtime.apart

    def recording(graph):
        graphs.append(graphs.change(graph))
        return apart(graphs[-1])

    monkeypatch.setattr(onnx_runtime, "apart", recording)
    return graphs


def nodes(graph, kind):
    return [node for node in graph.skeleton.graph.node if node.op_type == kind]


def with_biases(torch):
    """Its biases and norms are not the zeros and ones that a new model has, and its window is short."""
    import transformers

    folder = saved_generator("qwen3", with_weights=True)
    settings = {"use_sliding_window": True, "sliding_window": 6, "head_dim": 16}
    shape = transformers.AutoConfig.from_pretrained(folder).to_dict() | settings
    shape["layer_types"] = ["sliding_attention", "full_attention"]
    for key in ("model_type", "architectures"):
        del shape[key]
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shape))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, 0.2, 1)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("kind", "fused"), [("llama", 2), ("gpt2", 2), ("t5", 0)])
def test_it_writes_the_library_s_tokens_and_fuses_the_attention_that_fits(sent, kind, fused):
    result = on_cpu(saved_generator(kind), batches=3)
    assert result.outcome == "pass" and result.accuracy.error < 1e-5
    assert result.generation.matching_tokens == 8
    assert len(nodes(sent[-1], "GroupQueryAttention")) == fused


def test_one_product_feeds_an_attention_that_rotates_and_has_a_window(torch, sent, tmp_path):
    (tmp_path / "text.txt").write_text("A short text, whose first prompt is one token.")
    result = on_cpu(with_biases(torch), data="text.txt")
    assert result.outcome == "pass" and result.accuracy.error < 1e-5
    assert result.accuracy.metrics["same_token"].value == 100
    attentions = nodes(sent[0], "GroupQueryAttention")
    settings = [attributes_of(node) for node in attentions]
    assert [(own["local_window_size"], own["do_rotary"]) for own in settings] == [(6, 1), (-1, 1)]
    assert all(node.input[1:3] == ["", ""] for node in attentions)
    assert len(nodes(sent[0], "SimplifiedLayerNormalization")) == 5


def test_a_mask_of_chunks_is_not_taken_for_a_window(torch, monkeypatch):
    from transformers import masking_utils

    from bench.converters.decoders.exporting import exportable
    from bench.converters.decoders.fusing import fused_export

    generator = bench.load_workload(saved_generator("mistral")).generator
    assert fused_export(generator, exportable(generator), 128)

    def in_chunks(size):
        return lambda row, head, query, key: (key <= query) & (key // size == query // size)

    monkeypatch.setattr(masking_utils, "sliding_window_causal_mask_function", in_chunks)
    assert fused_export(generator, exportable(generator), 128) is None


@pytest.mark.parametrize(
    ("kind", "precision", "options", "most"),
    [
        ("llama", "int8", {}, 0.03),
        ("llama", "int4", {}, 0.25),
        ("llama", "int4", {"scheme": "nearest", "group_size": 64}, 0.25),
        ("gpt2", "int4", {}, 0.25),
        ("t5", "int8", {}, 0.06),
    ],
)
def test_quantised_weights_stay_close_and_are_what_a_step_reads(sent, kind, precision, options, most):
    result = on_cpu(saved_generator(kind), precision, options=options)
    assert result.outcome == "pass" and 1e-3 < result.accuracy.error < most
    assert result.quantization.method == options.get("scheme", "nearest-symmetric")
    assert result.quantization.group_size == options.get("group_size", {"int4": 32, "int8": 64}[precision])
    assert not nodes(sent[-1], "FusedMatMul")
    read = [
        sent[-1].weights[name] for node in nodes(sent[-1], "MatMulNBits") for name in node.input[1:4] if name
    ]
    assert result.generation.step_bytes == pytest.approx(sum(own.nbytes for own in read), rel=0.1)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_products_do_not_saturate(torch, bits, rows):
    from bench.converters.decoders.products import with_own_products
    from bench.converters.decoders.quantizing import QuantizedWeights
    from bench.precision.weights import Grid, quantized_matrix

    matrix = torch.tensor([1.0, -1.0] * 8)[:, None].repeat(1, 256)
    ports = [[helper.make_tensor_value_info(name, 1, None)] for name in "xy"]
    body = helper.make_graph([helper.make_node("MatMul", ["x", "layer:matrix"], ["y"])], "net", *ports)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    weights = QuantizedWeights({"layer": quantized_matrix(matrix, Grid(bits, 64, False))}, None, 0)
    graph = with_own_products(Graph(model, {}), weights, 0)
    session = onnxruntime.InferenceSession(b"".join(graph.chunks()))
    (sums,) = session.run(None, {"x": np.ones((rows, 256), np.float32)})
    np.testing.assert_allclose(sums, np.tile([256, -256], (rows, 8)), rtol=1e-4)


def position_off_by_one(graph):
    """Each step is one position early."""
    body = list(editable(graph).skeleton.graph.node)
    for node in body:
        node.input[:] = ["early" if name == "position" else name for name in node.input]
    sign, early = (
        helper.make_node("Sign", ["position"], ["one"]),
        helper.make_node("Sub", ["position", "one"], ["early"]),
    )
    return graph.rewritten([sign, early, *body], graph.weights)


def cache_not_updated(graph):
    """Only the prompt's keys and values are stored."""
    body = list(editable(graph).skeleton.graph.node)
    stores = [helper.make_node("Cast", ["position"], ["is_step"], to=TensorProto.BOOL)]
    for node in (node for node in body if node.op_type == "GroupQueryAttention"):
        for past, index in zip(node.input[3:5], (1, 2), strict=True):
            present, node.output[index] = node.output[index], f"{past}:new"
            stores.append(helper.make_node("Where", ["is_step", past, f"{past}:new"], [present]))
    return graph.rewritten([*body, *stores], graph.weights)


def mask_shows_the_future(graph):
    body = list(editable(graph).skeleton.graph.node)
    writers = {node.output[0]: node for node in body}
    for node in (node for node in body if node.op_type == "Softmax"):
        assert writers[node.input[0]].op_type == "Add"
        node.input[0] = writers[node.input[0]].input[0]
    return graph.rewritten(body, graph.weights)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize(
    ("fault", "options"), [(position_off_by_one, {}), (cache_not_updated, {}), (mask_shows_the_future, PLAIN)]
)
def test_a_planted_fault_fails(sent, fault, options, precision):
    assert on_cpu(saved_generator(), precision, options=options).outcome == "pass"
    sent.change = fault
    result = on_cpu(saved_generator(), precision, options=options)
    assert result.accuracy.verdict == "fail" and "logits" in result.reason


def test_an_old_release_gets_standard_operators_and_only_fp32(sent, tmp_path):
    start = "import onnxruntime; onnxruntime.__version__ = '1.19.2'"
    (tmp_path / "sitecustomize.py").write_text(start)
    add_device(
        "old", {"backend": "onnxruntime", "launch": f"env PYTHONPATH={tmp_path}", "python": sys.executable}
    )
    assert generated(saved_generator(), "old").outcome == "pass"
    assert {node.domain for node in sent[0].skeleton.graph.node} == {""}
    result = generated(saved_generator(), "old", precisions="int4")
    assert result.outcome == "unsupported" and "cannot generate in int4" in result.reason


def test_a_model_without_keys_and_values_is_unsupported(torch):
    result = on_cpu(saved_generator("mamba"))
    assert result.outcome == "unsupported" and "not plain keys and values" in result.reason


def test_a_group_size_that_no_kernel_has_is_refused(torch):
    with pytest.raises(BenchError, match="16, 32, 64, 128 or 256"):
        on_cpu(saved_generator(), "int4", options={"group_size": 48})


def test_a_fault_that_both_routes_share_cannot_hide_in_4_bits(torch, monkeypatch):
    from bench.converters.decoders import onnx_runtime

    with_own_products = onnx_runtime.with_own_products

    def with_a_wrong_scale(graph, weights, *more, **named):
        path = "model.layers.0.mlp.down_proj"
        wrong = replace(weights.layers[path], scales=weights.layers[path].scales * 1.5)
        return with_own_products(
            graph, replace(weights, layers={**weights.layers, path: wrong}), *more, **named
        )

    monkeypatch.setattr(onnx_runtime, "with_own_products", with_a_wrong_scale)
    result = on_cpu(saved_generator(), "int4")
    assert result.accuracy.error < result.accuracy.tolerance
    assert result.outcome == "fail" and "that its rounded weights give" in result.reason
