"""`--rewrite attention` moves the scale after the product, and still computes what the module does."""

import pytest

import bench
from bench.precision.keep import with_kept
from bench.precision.rewrites import rewritten, that_change
from bench.precision.rewrites.attention import is_scoring
from bench.precision.wiring import Wiring
from tests.support.helpers import write
from tests.support.modules import run_one, saved_bert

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


def assert_is_plain(workload):
    graph = bench.load_workload(workload).frontend.graph(2)
    assert that_change(graph) == ["attention"]
    wiring = Wiring(plain := rewritten(graph, ["attention"]))
    assert that_change(plain) == []
    products = [node for node in wiring.nodes if is_scoring(wiring, node)]
    assert products
    for product in products:
        assert not any(wiring.writer(name, "Mul") for name in product.input)
        assert wiring.writer(product.input[1], "Transpose")
    result = run_one(workload, batches=2, rewrite="attention")
    assert result.outcome == "pass" and result.accuracy.error < 1e-5, result.reason


def test_a_vit_becomes_plain_and_a_bert_already_is():
    assert_is_plain("timm:test_vit")
    assert that_change(bench.load_workload(saved_bert()).frontend.graph(2)) == []


def test_it_holds_in_int8_and_spares_a_layer_that_is_kept():
    assert run_one("timm:test_vit", precisions="int8", rewrite="attention").outcome == "pass"
    graph = bench.load_workload("timm:test_vit").frontend.graph(1)
    assert that_change(with_kept(graph, {node.name for node in graph.skeleton.graph.node})) == []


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
