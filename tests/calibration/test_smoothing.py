import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.calibration.observers import ChannelSizes, Histogram
from bench.calibration.planning import plan_calibration
from bench.core.graph import Graph
from bench.core.options import QuantizationOptions
from bench.frontends.onnx.probe import evaluate
from bench.precision import at_precision
from bench.precision.biases import corrected
from bench.precision.quantize import quantized
from bench.precision.smoothing import channel_groups, smoothed
from bench.precision.targets import Target
from tests.support.helpers import load
from tests.support.onnx_nets import items_for
from tests.support.quantizing import BLOCKS
from tests.support.tiny_onnx import noise, parsed, saved

MOBILE = """g (float[1,3,6,6] x) => (float[1,4,4,4] y) {
    a = Conv(x, first) b = Relu(a) c = Conv<group=8>(b, depthwise, bias) d = Relu(c)
    e = Conv<group=2>(d, grouped) f = Sigmoid(e) y = Conv(f, last) }"""
TOKENS = """g (float[1,5,16] x) => (float[1,5,16] y) {
    n = LayerNormalization(x, gain, shift) q = MatMul(n, one) k = MatMul(n, two) p = Mul(q, k)
    m = LayerNormalization(p, gain, shift) o = MatMul(m, one) y = Add(o, m) }"""


def graphs():
    kernels = {"first": noise(8, 3, 1, 1), "depthwise": noise(8, 1, 3, 3), "grouped": noise(6, 4, 1, 1)}
    yield (
        Graph.from_model(parsed(MOBILE, **kernels, bias=noise(8), last=noise(4, 6, 1, 1))),
        "x",
        (1, 3, 6, 6),
    )
    matrices = {"one": noise(16, 16), "two": noise(16, 16, seed=1)}
    yield Graph.from_model(parsed(TOKENS, **matrices, gain=noise(16), shift=noise(16))), "x", (1, 5, 16)
    yield at_precision(load(BLOCKS).frontend.graph(1, logits=True), "fp32"), "data", (1, 3, 16, 16)


def test_groups_cross_sums_and_end_at_anything_that_is_not_linear():
    mobile, tokens, blocks = (
        [(sorted(g.spans), len(g.writers)) for g in channel_groups(x[0])] for x in graphs()
    )
    assert mobile == [(["a", "b"], 1), (["c", "d"], 1)]
    assert tokens == [(["n"], 1), (["m"], 0)]
    assert any({"stem", "pool", "sum"} <= set(names) and writers == 2 for names, writers in blocks)


@given(st.integers(0, 1000))
def test_any_factors_leave_the_outputs_as_they_are(seed):
    for graph, name, shape in graphs():
        factors = {g.name: np.exp(noise(g.width, seed=seed)).tolist() for g in channel_groups(graph)}
        (before,), (after,) = (evaluate(g, {name: noise(*shape)}) for g in (graph, smoothed(graph, factors)))
        for output, values in before.items():
            np.testing.assert_allclose(after[output], values, rtol=1e-3, atol=1e-4 * abs(values).max())


def lopsided(is_of_tokens):
    """A net with one channel 200 times as loud as the rest, and weights that are as much smaller."""
    loud = np.array([200] + [1] * 15, np.float32)
    if is_of_tokens:
        text = "g (float[N,8,16] x) => (float[N,8,64] y) { a = Mul(x, loud) y = MatMul(a, last) }"
        saved(text, loud=loud, last=noise(16, 64) / loud[:, None])
    else:
        text = """g (float[N,4,8,8] x) => (float[N,16,8,8] y) {
            a = Conv(x, first) b = Relu(a) c = Conv(b, last) y = Neg(c) }"""
        saved(
            text,
            first=noise(16, 4, 1, 1) * loud[:, None, None, None],
            last=noise(16, 16, 1, 1) / loud[:, None, None],
        )
    np.savez(
        "items.npz",
        x=np.random.default_rng(0)
        .uniform(-1, 1, (40, 8, 16) if is_of_tokens else (40, 4, 8, 8))
        .astype("f4"),
    )
    return {"workloads": "net.onnx", "devices": "cpu", "precisions": "int8"}


@pytest.mark.slow
@pytest.mark.parametrize("is_of_tokens", [False, True])
def test_smoothing_mends_a_loud_channel(is_of_tokens):
    options = lopsided(is_of_tokens) | {"calibration": "items.npz"}
    (on,), (off,) = bench.run(**options), bench.run(**options, without="Smoothing")
    assert (on.outcome, on.quantization.smoothed, off.quantization.smoothed) == ("pass", 1, None)
    assert on.accuracy.error < off.accuracy.error / 4
    assert off.quantization.without == ["smoothing"] and "--without smoothing" in off.command
    assert "without smoothing" in bench.report([on, off], "r.html").read_text()


@pytest.mark.slow
def test_a_scales_file_holds_the_smoothing_beside_the_plain_ranges():
    options = lopsided(False)
    bench.calibrate("net.onnx", "a.scales", calibration="items.npz")
    content = json.loads(Path("a.scales").read_text())
    Path("plain.scales").write_text(json.dumps({k: v for k, v in content.items() if k != "smoothing"}))

    workload = bench.load_workload("net.onnx")

    def graph(calibration, without=()):
        asked = QuantizationOptions(calibration=Path(calibration), without=without)
        planned = plan_calibration(workload, asked, holds_out=False)
        scheme, _ = planned.scheme(
            "int8", Target(quantized_as="cpu"), planned.scales("int8", print), (), print
        )
        return quantized(at_precision(workload.frontend.graph(1), "int8"), scheme).sha256()

    assert graph("a.scales") == graph("items.npz") != graph("plain.scales")
    assert graph("plain.scales") == graph("a.scales", without=("smoothing",))
    del content["means"], content["smoothing"]["means"]
    Path("no-means.scales").write_text(json.dumps(content))
    assert graph("no-means.scales") == graph("a.scales", without=("correction",)) != graph("a.scales")
    content["smoothing"]["factors"]["a"].pop()
    Path("a.scales").write_text(json.dumps(content))
    assert "bench calibrate" in bench.run(**options, calibration="a.scales")[0].reason


@given(st.integers(0, 100), st.sampled_from([1, 2, 4]), st.sampled_from([1, 3]))
def test_corrected_weights_give_the_exact_answer_for_the_mean_input(seed, groups, side):
    kernel, means = noise(8, 4 // groups, side, side, seed=seed), noise(4, seed=seed + 1)
    scale = abs(kernel).max(axis=(1, 2, 3)) / 127
    rounded, shift = corrected(onnx.helper.make_node("Conv", [], [], group=groups), kernel, scale, 127, means)
    steps = (rounded - kernel) / scale[:, None, None, None]
    assert abs(steps).max() < 1 and abs(steps.sum(axis=(2, 3))).max() < 0.501
    inputs = np.repeat(means.reshape(groups, -1), 8 // groups, axis=0)
    np.testing.assert_allclose(((kernel - rounded).sum(axis=(2, 3)) * inputs).sum(axis=1), shift, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("product", ["Gemm(x, w)", "Gemm<transB=1>(x, w, bias)"])
def test_correction_removes_the_error_that_a_large_mean_magnifies(product):
    kernel = noise(64, 64)
    kernel -= kernel.mean(axis=int("transB" in product), keepdims=True)
    saved(f"g (float[N,64] x) => (float[N,64] y) {{ y = {product} }}", w=kernel, bias=noise(64))
    np.savez("items.npz", x=(127 - np.random.default_rng(0).integers(0, 4, (50, 64))).astype("f4"))

    def error(**more):
        options = {"precision": "int8", "batch": 50, "target": "tensorrt", "calibration": "items.npz"}
        path = bench.export("net.onnx", "q.onnx", force=True, **options, **more).path
        (exact,), (got,) = (
            evaluate(Graph.from_model(onnx.load(f)), dict(np.load("items.npz"))) for f in ("net.onnx", path)
        )
        return np.abs(got["y"] - exact["y"]).mean()

    assert error() < error(without="correction") / 10


def test_a_channel_that_only_some_items_drive_leaves_room_in_all():
    steady, sparse = ChannelSizes(1), ChannelSizes(1)
    steady.add(np.array([[9, 1, 0.1], [8, 1, 0.1]]))
    sparse.add(np.array([[9, 0.1, 0.1], [8, 5, 0.1]]))
    assert (steady.peaks.tolist(), sparse.peaks.tolist()) == ([9, 1, 0.1], [9, 5, 5])


@pytest.mark.slow
def test_products_of_tokens_are_dynamic_on_onnx_runtime_alone():
    options = lopsided(True) | {"calibration": "items.npz"}
    (dynamic,), (static,) = bench.run(**options), bench.run(**options, without="dynamic")
    assert [(r.outcome, r.quantization.dynamic) for r in (dynamic, static)] == [("pass", 1), ("pass", None)]

    def kinds(**more):
        path = bench.export("net.onnx", "out.onnx", precision="int8", calibration="items.npz", **more).path
        return {node.op_type for node in onnx.load(path).graph.node}

    assert {"DynamicQuantizeLinear", "MatMulInteger"} <= kinds(device="cpu") - kinds(target="tensorrt")


@pytest.mark.slow
def test_onnx_runtime_runs_a_gated_block_wholly_in_8_bits():
    text = """g (float[1,8,6,6] x) => (float[1,8,6,6] y) {
        a = Conv(x, w) s = Sigmoid(a) silu = Mul(a, s) mean = GlobalAveragePool(silu) b = Conv(mean, w)
        gate = Sigmoid(b) excited = Mul(silu, gate) c = Conv(excited, w) y = Neg(c) }"""
    net = saved(text, w=noise(8, 8, 1, 1))
    (result,) = bench.run(net, devices="cpu", precisions="int8", calibration=items_for(net), profile=True)
    in_floats = [layer.name for layer in result.layers if layer.precision == "fp32"]
    assert result.outcome == "pass" and len(result.layers) > 8
    assert len(in_floats) == 2, "only the input's quantiser and Neg"


@given(st.integers(0, 100), st.sampled_from([2, 3, 30]))
def test_the_range_by_least_error_has_the_least_error(seed, freedom):
    values = np.random.default_rng(seed).standard_t(freedom, 20_000)
    (histogram := Histogram()).add(values)

    def error(limit):
        return np.square(np.rint(values * 127 / limit).clip(-127, 127) * limit / 127 - values).mean()

    least = min(map(error, np.linspace(0.1, 1, 46) * histogram.largest))
    assert error(histogram.by_least_error()) < 1.1 * least
