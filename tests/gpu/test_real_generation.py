"""Generation by real TensorRT on a real GPU."""

import pytest

from bench.devices.config import add_device
from tests.support.generators import generated, saved_generator
from tests.support.helpers import write


@pytest.mark.parametrize(
    ("kind", "precision", "cuda"), [("llama", "fp16", "cuda-bindings"), ("t5", "fp32", "pycuda")]
)
def test_a_decoder_passes_on_prompts_of_every_length(gpu_python, torch, kind, precision, cuda):
    add_device("gpu", {"python": gpu_python, "cuda": cuda})
    text = write("A cache of a fixed size.", "text.txt")
    options = {"precisions": precision, "batches": 3, "effort": "quick", "data": text}
    result = generated(saved_generator(kind, with_weights=True), "gpu", **options)
    assert result.outcome == "pass", result.reason
    assert result.timing.method.endswith("graph replay") == (cuda == "cuda-bindings")
    assert 0 < result.generation.bandwidth_share < 1
