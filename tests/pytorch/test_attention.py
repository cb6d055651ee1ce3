"""Attention is exported with its scale after the product, and still computes what its module does."""

import pytest

import bench
from bench.core.wiring import Wiring
from bench.frontends.torch.attention import is_scoring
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
    wiring = Wiring(bench.load_workload(workload).frontend.graph(2))
    products = [node for node in wiring.nodes if is_scoring(wiring, node)]
    assert products
    for product in products:
        assert not any(wiring.writer(name, "Mul") for name in product.input)
        assert wiring.writer(product.input[1], "Transpose")
    result = run_one(workload, batches=2)
    assert result.outcome == "pass" and result.accuracy.error < 1e-5, result.reason


def test_a_vit_and_a_bert_are_plain():
    assert_is_plain("timm:test_vit")
    assert_is_plain(saved_bert())


@pytest.mark.parametrize(
    "answer",
    [
        "scaled_dot_product_attention(q, k, v, scale=0.7)",
        "scaled_dot_product_attention(q, k, v, is_causal=True)",
        "((q * 0.5) @ k.transpose(2, 3) / 3).softmax(-1) @ v",
        "((s := q * 0.5) @ k.transpose(2, 3)).softmax(-1) @ v + s",
    ],
)
def test_a_module_s_own_attention_is_plain(answer):
    assert_is_plain(f"{write(OWN.replace('ANSWER', answer), 'model.py')}:build")
