"""The whole job on a real GPU, whose copies are real."""

import pytest

import bench
from bench.devices.config import add_device
from tests.support.classifiers import colour_net, colour_set
from tests.support.modules import WORDS, saved_bert
from tests.support.shipped import assert_checks
from tests.support.texts import jsonl


@pytest.mark.parametrize(
    ("precision", "in_engine", "cuda"),
    [("fp16", "", "pycuda"), ("fp16", "pixels,top-k", "cuda-bindings"), ("int8", "pixels,top-k", "pycuda")],
)
def test_a_classifier_on_tensorrt(gpu_python, precision, in_engine, cuda):
    add_device("gpu", {"python": gpu_python, "cuda": cuda})
    colour_set()
    asked = colour_net(16, 16) | {"data": "set", "preprocess": "caffe", "batches": 2, "effort": "quick"}
    asked |= {"in_engine": in_engine} if in_engine else {}
    (result,) = bench.run(**asked | {"devices": "gpu"}, precisions=precision, pipeline=True)
    assert result.outcome == "pass", result.reason
    assert result.accuracy.top1 == 100 and result.pipeline.overlapped_items_per_second
    bench.engine(result, "ship", force=True)
    assert_checks(python=gpu_python)


def test_texts_at_their_own_lengths_on_pytorch(torch_gpu):
    texts = jsonl({"text": " ".join(WORDS[-count:]), "label": count % 2} for count in range(1, 6))
    asked = {"data": texts, "dims": "sequence=4..16", "precisions": "fp16", "pipeline": True}
    for result in bench.run(saved_bert(), devices="torch-cuda", **asked):
        assert result.outcome == "pass", result.reason
        assert result.accuracy.data.items == 5 and result.pipeline.overlapped_items_per_second
