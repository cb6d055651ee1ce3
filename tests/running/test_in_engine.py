"""Engines that take a picture's bytes, and find the best classes, themselves."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.agent.steps.classes import top_classes
from bench.converters import in_engine
from bench.converters.in_engine import CannotMove, InEngine
from bench.core.graph import Graph
from bench.data.pixels import Normalizing
from bench.frontends.onnx.probe import Probe
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import write
from tests.support.quantizing import BLOCKS, WITH_INT8
from tests.support.shipped import answers, assert_checks
from tests.support.tiny_onnx import noise, parsed, saved, text_net

BOTH = {"in_engine": "pixels,top-k"}
STEPS = Normalizing(
    "x", (104.5, 117.0, 123.0), 1 / 255, (0.2, 0.3, 0.4), is_bgr=True, has_channels_last=False
)


@settings(max_examples=12)
@given(
    is_bgr=st.booleans(), is_last=st.booleans(), opset=st.sampled_from([9, 13, 18]), seed=st.integers(0, 99)
)
def test_the_graph_normalises_as_the_step_does(is_bgr, is_last, opset, seed):
    steps = replace(STEPS, is_bgr=is_bgr, has_channels_last=is_last)
    shape = "2, 4, 5, 3" if is_last else "2, 3, 4, 5"
    graph = Graph.from_model(parsed(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}", opset))
    pixels = np.random.default_rng(seed).integers(256, size=(2, 4, 5, 3), dtype=np.uint8)
    values = steps.applied(pixels, "float32")
    assert np.array_equal(InEngine(steps).fed({"x": values})["x"], pixels)
    assert np.allclose(Probe(InEngine(steps).graph(graph)).run({"x": pixels})["y"], -values, 1e-5, 1e-6)


def test_the_graph_finds_the_classes_as_the_step_does_and_wrong_ones_are_seen():
    graph = Graph.from_model(parsed("g (float[3, 9, 1] x) => (float[3, 9, 1] y) { y = Relu(x) }", 9))
    moved = InEngine(scores="y", count=5)
    scores = abs(noise(3, 9, 1)) * np.float32([9, 0.1, 3]).reshape(3, 1, 1)  # logits, and probabilities
    outputs = Probe(moved.graph(graph)).run({"x": scores})
    for row in range(3):
        wanted = top_classes({"y": scores[row]}, "y", 5)
        assert np.array_equal(outputs["top_classes"][row], wanted["classes"])
        assert np.allclose(outputs["top_scores"][row], wanted["scores"])
    assert moved.fault(outputs, "fp32") is None
    for name in ("top_classes", "top_scores"):
        assert name in moved.fault(outputs | {name: outputs[name][:, ::-1]}, "fp32")


def test_a_tensor_that_no_picture_gives_is_never_rounded_to_one():
    with pytest.raises(CannotMove, match="not made of normalised pixels"):
        InEngine(STEPS).fed({"x": noise(1, 3, 4, 5)})


@pytest.mark.slow
def test_such_an_engine_is_checked_scored_and_shipped():
    colour_set()
    asked = colour_net(16, 16) | {"data": "set", "preprocess": "caffe", "batches": 2}
    (moved,) = bench.run(**asked, **BOTH)
    assert (moved.outcome, moved.options) == ("pass", BOTH)
    assert (moved.accuracy.top1, moved.accuracy.data.agreement) == (100, 100)
    assert "--in-engine pixels,top-k" in moved.command

    folder = bench.engine(moved, "ship")
    session = onnxruntime.InferenceSession(folder.path)
    assert folder.manifest["inputs"] == {port.name: port.shape for port in session.get_inputs()}
    assert folder.manifest["outputs"] == {port.name: port.shape for port in session.get_outputs()}
    assert folder.manifest["input_ports"]["data"]["dtype"] == "uint8"
    assert [found["classes"][0] for found in answers("set/my 2.png", "set/my 0.png")] == [2, 0]
    assert_checks()


@pytest.mark.slow
def test_a_graph_that_normalises_wrongly_fails(monkeypatch):
    right = in_engine.with_pixel_input
    monkeypatch.setattr(
        in_engine, "with_pixel_input", lambda g, steps: right(g, replace(steps, is_bgr=False))
    )
    (result,) = bench.run(write(BLOCKS), devices="cpu", preprocess="caffe", in_engine="pixels")
    assert result.outcome == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("version", ["8.2.1", "8.6.1"])
def test_tensorrt_takes_bytes_in_each_precision_from_8_5(fake_gpu, version):
    device, precisions = fake_gpu(version=version, env=WITH_INT8), ["fp16", "int8"]
    results = bench.run(write(BLOCKS), devices=device, precisions=precisions, preprocess="imagenet", **BOTH)
    assert [one.outcome for one in results] == ["pass" if version == "8.6.1" else "unsupported"] * 2


@pytest.mark.slow
def test_a_net_without_such_steps_is_unsupported():
    (result,) = bench.run(text_net(), devices="cpu", dims="seq_len=4", in_engine="pixels")
    assert result.status == "unsupported" and "one input of pictures" in result.reason


@pytest.mark.slow
def test_tune_tries_each_step_in_the_engine_for_a_pipeline():
    colour_set()
    asked = colour_net(16, 16) | {"data": "set", "precisions": "fp32", "threads": 1}
    found = bench.tune(asked.pop("workloads"), device=asked.pop("devices"), pipeline=True, **asked)
    assert found.goal == "pipeline" and found.best.accuracy.top1 == 100
    tried = {(result.options or {}).get("in_engine"): result for result in found.tried}
    assert "pixels" in tried and tried.keys() & {"top-k", "pixels,top-k"}


@pytest.mark.slow
def test_a_pipeline_leaves_those_steps_to_the_engine_at_each_size_of_a_range():
    colour_set()
    weights = {"w": np.eye(3, dtype=np.float32)}
    text = """g (float[n, 3, 8, 8] x) => (float[n, 3] y) {
        p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w) }"""
    asked = {"data": "set", "preprocess": "caffe", "batches": "1..2..5", "pipeline": True}
    results = bench.run(saved(text, **weights), devices="cpu", **asked, **BOTH)
    assert [(one.outcome, one.accuracy.top1) for one in results] == [("pass", 100)] * 3
    assert "normalize" not in [stage.name for one in results if one.pipeline for stage in one.pipeline.stages]
