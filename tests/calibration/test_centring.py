"""Centring, which gives a rectified tensor the negative levels too."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from onnx.helper import make_tensor_value_info

import bench
from bench.core.graph import Graph
from bench.frontends.onnx.probe import evaluate
from bench.precision.quantize import Scheme, quantized
from tests.support.quantizing import WITH_INT8
from tests.support.tiny_onnx import noise, parsed, saved

# Each block reads {i} and writes {o}, with eight channels and the same size.
BLOCKS = {
    "point": "{o}a = Conv({i}, point, bias) {o} = Relu({o}a)",
    "padded": "{o}a = Conv<pads=[1,1,1,1]>({i}, square) {o} = Relu({o}a)",
    "same": '{o}a = Conv<auto_pad="SAME_UPPER">({i}, square) {o} = Relu({o}a)',
    "depthwise": "{o}a = Conv<group=8>({i}, single) {o} = Relu({o}a)",
    "pool": "{o} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({i})",
    "average": "{o} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>({i})",
    "residual": "{o}a = Conv({i}, point) {o}b = Add({o}a, {i}) {o} = Relu({o}b)",
    "unrectified": "{o}a = Conv({i}, point) {o} = Add({i}, {o}a)",
    "projected": "{o}a = Conv({i}, point) {o}b = Conv({i}, point) {o}c = Add({o}a, {o}b) {o} = Relu({o}c)",
    "doubled": "{o}a = Conv({i}, point) {o}b = Add({o}a, {o}a) {o} = Relu({o}b)",
    "twice": "{o} = Add({i}, {i})",
    "joined": "{o}a = Relu({i}) {o}b = Concat<axis=1>({o}a, {i}) {o} = Conv({o}b, wide)",
    "fire": "{o}a = Conv({i}, point) {o}b = Relu({o}a) {o}c = Concat<axis=1>({o}b,{i}) {o}=Conv({o}c, wide)",
    "opaque": "{o} = Tanh({i})",
}


def whole(*shape):
    """Weights that 8 bits hold exactly, so that only the activations are rounded."""
    kernel = noise(*shape)
    return np.rint(kernel * 127 / abs(kernel).max(axis=(1, 2, 3), keepdims=True)) / 256


WEIGHTS = {
    "point": whole(8, 8, 1, 1),
    "square": whole(8, 8, 3, 3),
    "single": noise(8, 1, 1, 1),
    "wide": whole(8, 16, 1, 1),
    "bias": noise(8) / 4,
}


def chain(blocks):
    body = " ".join(BLOCKS[kind].format(i=f"t{n}", o=f"t{n + 1}") for n, kind in enumerate(blocks))
    return f"g (float[N,8,8,8] t0) => (float[N,8,8,8] y) {{ {body} y = Conv(t{len(blocks)}, point) }}"


def errors_and_relus(blocks, target="flags"):
    """Returns the error and the number of ReLUs, without centring and then with it."""
    graph = Graph.from_model(parsed(chain(blocks).replace("N,", "4,"), **WEIGHTS))
    inputs = {"t0": np.rint(noise(4, 8, 8, 8) * 40).clip(-127, 127) / 32}
    taps = [make_tensor_value_info(node.output[0], 1, None) for node in graph.skeleton.graph.node]
    (exact,) = evaluate(graph.with_ports(graph.skeleton.graph.input, taps), inputs)
    ranges = {name: float(abs(values).max()) for name, values in (exact | inputs).items()}
    for is_centred in (False, True):
        rounded = quantized(graph, Scheme("int8", target, ranges, is_centred=is_centred))
        error = np.linalg.norm(evaluate(rounded, inputs)[0]["y"] - exact["y"]) / np.linalg.norm(exact["y"])
        yield error, sum(node.op_type == "Relu" for node in rounded.skeleton.graph.node)


@given(st.lists(st.sampled_from(sorted(BLOCKS)), min_size=1, max_size=4))
@example(["depthwise", "pool", "opaque"])
@example(["point", "doubled"])
@example(["point", "twice"])
@example(["point", "same"])
@example(["point", "average"])
@example(["point", "unrectified", "unrectified"])
def test_no_arrangement_of_blocks_is_made_worse(blocks):
    (plain, _), (centred, _) = errors_and_relus(blocks)
    assert centred <= 1.2 * plain + 1e-6


@pytest.mark.parametrize("target", ["flags", "typed"])
@pytest.mark.parametrize("blocks", [["point"], ["padded", "residual", "pool", "residual"]])
def test_the_error_is_halved_and_no_layer_is_added(blocks, target):
    (plain, _), (centred, relus) = errors_and_relus(blocks, target)
    assert 0.4 < centred / plain < 0.6 and relus == 0


@pytest.mark.parametrize("settings", ["", "<transB=1>"])
def test_inner_products_are_centred(settings):
    text = f"g (float[N,8] x) => (float[N,8] y) {{ a = Gemm(x,w,bias) b = Relu(a) y = Gemm{settings}(b,w) }}"
    graph, inputs = (
        Graph.from_model(parsed(text.replace("N", "64"), w=noise(8, 8), bias=noise(8))),
        {"x": noise(64, 8)},
    )
    rounded = quantized(graph, Scheme("int8", "flags", {"x": 4, "b": 20}, is_centred=True))
    exact, got = (evaluate(one, inputs)[0]["y"] for one in (graph, rounded))
    assert np.linalg.norm(got - exact) < 0.03 * np.linalg.norm(exact)
    assert "Relu" not in {node.op_type for node in rounded.skeleton.graph.node}


def test_a_tensor_that_is_read_with_padding_keeps_its_relu():
    assert [relus for _, relus in errors_and_relus(["point", "padded", "point"])] == [3, 1]


def test_a_convolution_that_is_pooled_keeps_its_relu():
    assert [relus for _, relus in errors_and_relus(["point", "pool", "point"])] == [2, 1]


@pytest.mark.slow
def test_a_run_and_a_diagnosis_centre_when_they_have_real_data(fake_gpu):
    net, device = saved(chain(["point", "residual"]), **WEIGHTS), fake_gpu(env=WITH_INT8)
    np.savez("items.npz", t0=noise(40, 8, 8, 8))
    given = {"devices": device, "precisions": "int8", "batches": 2, "calibration": "items.npz"}
    (on,), (off,) = bench.run(net, **given), bench.run(net, **given, without="centring")
    assert on.outcome == off.outcome == "pass" and on.accuracy.error < off.accuracy.error
    found = bench.diagnose(net, device=device, precision="int8", calibration="items.npz")
    assert len(found.blobs) == 3 and all(blob.error < 0.05 for blob in found.blobs)
