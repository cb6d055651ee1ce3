import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.core.graph import Graph
from bench.frontends.onnx.probe import evaluate
from bench.precision import at_precision
from bench.precision.rewrites import effective_rewrites, rewritten
from bench.precision.wiring import Wiring
from tests.support.helpers import cli, data, layer, load, write
from tests.support.quantizing import BLOCKS, WITH_INT8, conv
from tests.support.tiny_onnx import noise, parsed


def staged(side=9, stride=2, kernel=3, last=1, more=""):
    """A residual block, and then two strided convolutions that read it."""
    halving = f"convolution_param {{ num_output: 8 kernel_size: {last} stride: {stride} }}"
    return (
        data(1, 3, side, side + 1)
        + conv("stem", "data", 8, relu=True)
        + conv("wide", "stem", 4, kernel, relu=True)
        + conv("back", "wide", 8, 1)
        + layer("Eltwise", "", "stem back", "sum")
        + layer("ReLU", "", "sum", "sum", "sum/relu")
        + layer("Convolution", halving, "sum", "a")
        + layer("Convolution", halving, "sum", "b")
        + layer("Eltwise", "", "a b", "out")
        + more
    )


def folded(text):
    workload = load(text)
    return at_precision(workload.frontend.graph(1, logits=True), "fp32"), workload.inputs(1)


def assert_same(before, after, inputs):
    (theirs,), (ours,) = evaluate(before, inputs), evaluate(after, inputs)
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-4, atol=1e-5 * abs(values).max())


@given(st.integers(4, 12), st.integers(2, 3), st.sampled_from([1, 3, 5]))
def test_a_stride_moves_up_and_changes_no_output(side, stride, kernel):
    graph, inputs = folded(staged(side, stride, kernel))
    thin = rewritten(graph, ["strides"])
    assert_same(graph, thin, inputs)
    assert Wiring(thin).sizes("wide")[2:] == Wiring(thin).sizes("out")[2:] != Wiring(graph).sizes("wide")[2:]


@pytest.mark.parametrize("text", [staged(last=3), staged(more=conv("other", "sum"))])
def test_a_stride_stays_where_the_other_positions_are_needed(text):
    assert effective_rewrites(folded(text)[0]) == []


def test_branches_become_one_convolution():
    graph, inputs = folded(BLOCKS)
    merged = rewritten(graph, ["branches"])
    assert_same(graph, merged, inputs)
    assert effective_rewrites(graph) == ["branches"] and effective_rewrites(merged) == []
    assert len(graph.skeleton.graph.node) - len(merged.skeleton.graph.node) == 3


@pytest.mark.parametrize(
    "settings", ["pads=[2,2,0,0]", "pads=[2,2,2,2], dilations=[2,2]", 'auto_pad="SAME_UPPER"']
)
def test_a_branch_that_is_not_centred_or_dense_is_left(settings):
    text = f"""g (float[1,2,5,5] x) => (float[1,4,5,5] y) {{
        a = Conv(x, small) b = Conv<{settings}>(x, large)
        c = Relu(a) d = Relu(b) y = Concat<axis=1>(c, d) }}"""
    assert (
        effective_rewrites(Graph.from_model(parsed(text, small=noise(2, 2, 1, 1), large=noise(2, 2, 3, 3))))
        == []
    )


@pytest.mark.slow
@pytest.mark.parametrize("text", [BLOCKS, staged()])
def test_a_rewritten_engine_is_checked_and_recorded(fake_gpu, text):
    options = {"devices": fake_gpu(env=WITH_INT8), "precisions": ["fp16", "int8"]}
    plain, changed = (bench.run(write(text), **options, rewrite=r) for r in ((), " Strides, BRANCHES"))
    for before, after in zip(plain, changed, strict=True):
        assert (after.outcome, after.options) == ("pass", {"rewrite": "branches,strides"})
        assert "--rewrite branches,strides" in after.command
        assert after.workload.graph_sha256 != before.workload.graph_sha256
    assert changed[1].quantization.kept_layers == []
    assert changed[1].quantization.quantized_layers == plain[1].quantization.quantized_layers


@pytest.mark.slow
def test_a_layer_that_is_kept_is_not_merged(fake_gpu):
    (result,) = bench.run(
        write(BLOCKS),
        devices=fake_gpu(env=WITH_INT8),
        precisions="int8",
        rewrite="branches",
        keep_fp16="left",
    )
    assert (result.outcome, result.quantization.kept_layers) == ("pass", ["left"])


def test_an_unknown_rewrite_is_refused_with_the_list():
    assert (
        "Choose from attention, branches, strides, none"
        in cli("run", write(BLOCKS), "--rewrite", "stride").stderr
    )
