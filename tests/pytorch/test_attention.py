"""A transformer gets the form and the Q/DQ nodes that TensorRT fuses, and still computes the same."""

import json

import onnx
import pytest

import bench
from bench.core.graph import Graph
from bench.precision.half import with_kept
from bench.precision.rewrites import effective_rewrites, rewritten
from bench.precision.rewrites.attention import is_scoring
from bench.precision.wiring import Wiring, attention_products
from tests.support.helpers import write
from tests.support.modules import run_one, saved_bert
from tests.support.quantizing import WITH_INT8

pytestmark = pytest.mark.usefixtures("torch")

OWN = """
import torch
from torch.nn.functional import scaled_dot_product_attention

class Net(torch.nn.Module):
    def forward(self, q, k, v):
        return ANSWER

def build():
    return Net(), (torch.zeros(2, 3, 5, 8), torch.zeros(2, 3, 7, 8), torch.zeros(2, 3, 7, 8))
"""


@pytest.fixture
def vit():
    """Two blocks of timm's ViT on 48×48 pictures, with seeded weights."""
    import timm

    config = {
        "architecture": "test_vit",
        "model_args": {"depth": 2, "img_size": 48},
        "pretrained_cfg": timm.get_pretrained_cfg("test_vit").to_dict() | {"input_size": [3, 48, 48]},
    }
    return write(json.dumps(config), "vit/config.json").parent


def assert_is_plain(workload, others=()):
    graph = bench.load_workload(workload).frontend.graph(2)
    assert effective_rewrites(graph) == ["attention", *others]
    wiring = Wiring(plain := rewritten(graph, ["attention"]))
    assert effective_rewrites(plain) == list(others)
    products = [node for node in wiring.nodes if is_scoring(wiring, node)]
    assert products
    for product in products:
        assert not any(wiring.writer(name, "Mul") for name in product.input)
        assert wiring.writer(product.input[1], "Transpose")
    result = run_one(workload, batches=2, rewrite="attention")
    assert result.outcome == "pass" and result.accuracy.error < 1e-5, result.reason


def exported(workload, **options):
    path = bench.export(workload, "out.onnx", batch=2, force=True, **options).path
    return Wiring(Graph.from_model(onnx.load(path)))


def test_a_vit_and_a_bert_become_plain(vit):
    for workload in (vit, saved_bert()):
        assert_is_plain(workload, others=["gelu"])
        wiring = exported(workload, rewrite="attention")
        assert not any(node.op_type in ("Slice", "Split") for node in wiring.nodes)
        for erf in (node for node in wiring.nodes if node.op_type == "Erf"):
            product = wiring.only_reader(wiring.only_reader(erf.output[0]).output[0])
            assert wiring.weights[wiring.only_reader(product.output[0]).input[1]] == 0.5


def test_a_convnext_has_no_attention_and_gets_a_transformer_s_products():
    workload = bench.load_workload("timm:test_convnext")
    assert effective_rewrites(workload.frontend.graph(1)) == ["linear"]
    wiring = exported(workload, rewrite="linear")
    assert {len(wiring.sizes(node.input[0])) for node in wiring.nodes if node.op_type == "MatMul"} == {3}


def test_tensorrt_gets_the_rewrite_unless_it_is_turned_off(vit, fake_gpu):
    def graph(device, precision, rewrite=()):
        result = run_one(vit, devices=device, precisions=precision, rewrite=rewrite)
        assert result.outcome == "pass", result.reason
        return result.workload.graph_sha256

    gpu = fake_gpu(env=WITH_INT8)
    for precision in ("fp16", "int8"):
        assert graph(gpu, precision) == graph(gpu, precision, "attention") != graph(gpu, precision, "None")
    assert graph(gpu, "fp32") == graph(gpu, "fp32", "none")
    assert graph("cpu", "int8") == graph("cpu", "int8", "none")


def test_tuning_tries_a_transformer_without_the_default_rewrite(vit, fake_gpu):
    found = bench.tune(vit, device=fake_gpu(), precisions="fp16", options={"input_type": "fp32"})
    assert {(result.options or {}).get("rewrite") for result in found.tried} == {None, "none", "gelu"}


def test_tuning_tries_no_approximation_in_fp32(vit, fake_gpu):
    found = bench.tune(vit, device=fake_gpu(), precisions="fp32", options={"input_type": "fp32"})
    assert {(result.options or {}).get("rewrite") for result in found.tried} == {None, "attention"}


@pytest.mark.parametrize(
    ("target", "is_quantized"), [("tensorrt", True), ("tensorrt-11", True), ("cpu", False)]
)
def test_attention_is_quantised_for_tensorrt_and_a_skip_shares_the_products_pair(target, is_quantized):
    wiring = exported(saved_bert(), precision="int8", target=target)
    products = [node for node in wiring.nodes if node.op_type == "MatMul"]
    terms = [wiring.writer(name, "DequantizeLinear") for node in products for name in node.input]
    assert terms.count(None) == (0 if is_quantized else 4)
    readers = [
        sorted(wiring.nodes[index].op_type for index in wiring.readers[node.output[0]])
        for node in wiring.nodes
        if node.op_type == "DequantizeLinear"
    ]
    # The skip connection's Mul undoes the smoothing.
    assert (["MatMul", "MatMul", "MatMul", "Mul"] in readers) == is_quantized


def test_a_split_layer_is_one_layer_to_the_user(vit, fake_gpu):
    options = {"devices": fake_gpu(env=WITH_INT8), "precisions": "int8"}
    split, whole = (run_one(vit, **options, rewrite=r).quantization for r in ((), "none"))
    assert split.quantized_layers == whole.quantized_layers and split.kept_layers == whole.kept_layers
    kept = run_one(vit, **options, keep_fp16=["blocks.0.attn.qkv", "blocks.1.attn"]).quantization
    assert kept.quantized_layers == split.quantized_layers - 4
    assert {"blocks.0.attn.qkv", "blocks.1.attn"} < set(kept.kept_layers)


def test_a_bert_s_masked_attention_stays_in_fp16_and_a_vit_s_does_not(vit, fake_gpu):
    options = {"devices": fake_gpu(env=WITH_INT8), "precisions": "int8"}
    masked = run_one(saved_bert(hidden_size=32), **options).quantization
    assert (masked.spared_layers, masked.quantized_layers, masked.kept_layers) == (5, 4, [])
    assert run_one(vit, **options).quantization.spared_layers is None


def test_a_mask_of_padding_becomes_one_row_for_all_queries():
    wiring = exported(saved_bert(), rewrite="attention")
    (mask,) = (node.output[0] for node in wiring.nodes if node.op_type == "Where")
    assert wiring.sizes(mask)[:3] == (2, 1, 1)


def test_attention_can_be_diagnosed_and_kept_by_the_search(fake_gpu):
    net, gpu = saved_bert(), fake_gpu(version="11.0.0", env=WITH_INT8)
    losses = bench.diagnose(net, device=gpu, precision="int8").losses
    assert any(loss.layer.endswith("attention.self") and loss.error_share > 0 for loss in losses)
    result = run_one(net, devices=gpu, precisions="int8", max_error=0.01)
    assert result.outcome == "unchecked" and result.quantization.reached_error <= 0.01, result.reason
    assert any(layer.endswith("attention.self") for layer in result.quantization.kept_layers)


@pytest.mark.parametrize(
    "answer",
    [
        "scaled_dot_product_attention(q, k, v, attn_mask=q[..., :7] > -1)",
        "(q @ k.mT).masked_fill(q[..., :7] > 1, -1e4).softmax(-1) @ v",
        "((q @ k.mT).view(1, 2, 3, 5, 7) + torch.arange(7.0)).view(2, 3, 5, 7).softmax(-1) @ v",
    ],
)
def test_both_products_are_found_past_a_mask(answer):
    workload = bench.load_workload(f"{write(OWN.replace('ANSWER', answer), 'model.py')}:build")
    assert len(attention_products(workload.frontend.graph(2))) == 2


def test_it_holds_in_int8_and_spares_a_layer_that_is_kept(vit):
    assert run_one(vit, precisions="int8", rewrite="attention").outcome == "pass"
    graph = bench.load_workload(vit).frontend.graph(1)
    assert effective_rewrites(with_kept(graph, {node.name for node in graph.skeleton.graph.node})) == []


@pytest.mark.parametrize(
    "answer",
    [
        "scaled_dot_product_attention(q, k, v, scale=0.7)",
        "scaled_dot_product_attention(q, k, v, is_causal=True)",
        "((q * 0.5) @ k.transpose(2, 3) / 3).softmax(-1) @ v",
    ],
)
def test_a_module_s_own_attention_is_plain(answer):
    assert_is_plain(f"{write(OWN.replace('ANSWER', answer), 'model.py')}:build")
