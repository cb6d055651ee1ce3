from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.calibration.scales import probe_of
from bench.core.graph import Graph
from bench.frontends.onnx.opening import marked
from bench.frontends.onnx.probe import evaluate
from bench.precision import at_precision
from bench.precision.placement import measurable
from bench.precision.quantize import Scheme, quantized, quantized_nodes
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
        "Choose from attention, branches, gelu, linear, patches, resizes, shortcuts, strides, sums, none"
        in cli("run", write(BLOCKS), "--rewrite", "stride").stderr
    )


def projected(width=4, stride=1, kernel=1, more=""):
    """A ResNet's first block of a stage, after the last block of the stage before."""

    def halving(outputs):
        return f"convolution_param {{ num_output: {outputs} kernel_size: 1 stride: {stride} }}"

    return (
        data(2, 3, 8, 9)
        + conv("stem", "data", 8, relu=True)
        + layer("Convolution", halving(12), "stem", "shortcut")
        + layer("Convolution", halving(width), "stem", "narrow")
        + conv("wide", "narrow", width, 3, relu=True)
        + conv("back", "wide", 12, kernel)
        + layer("Eltwise", "", "shortcut back", "sum")
        + layer("ReLU", "", "sum", "sum", "sum/relu")
        + conv("out", "sum", 5, 1)
        + more
    )


def kinds(graph):
    return Counter(node.op_type for node in graph.skeleton.graph.node)


@given(st.integers(1, 9), st.integers(1, 3))
def test_a_shortcut_joins_the_last_convolution_and_changes_no_output(width, stride):
    graph, inputs = folded(projected(width, stride))
    merged = rewritten(graph, ["shortcuts", "strides"])
    assert_same(graph, merged, inputs)
    assert (kinds(merged)["Conv"], kinds(merged)["Add"]) == (kinds(graph)["Conv"] - 1, 0)


@pytest.mark.parametrize(
    "text",
    [projected(stride=2), projected(kernel=3), *(projected(more=conv("b", n)) for n in ("shortcut", "wide"))],
)
def test_a_shortcut_stays_if_it_is_strided_or_needed_elsewhere(text):
    assert "shortcuts" not in effective_rewrites(folded(text)[0])


@pytest.mark.parametrize("target", ["flags", "cpu"])
@pytest.mark.parametrize("loudness", [1e-2, 1, 1e2])
def test_a_merged_shortcut_in_int8_is_as_accurate_however_loud_the_branch_is(target, loudness):
    graph, inputs = folded(projected())
    weights, nodes = dict(graph.weights), {node.name: node for node in graph.skeleton.graph.node}
    weights |= {name: weights[name] * loudness for name in nodes["wide"].input[1:]}
    weights[nodes["back"].input[1]] = weights[nodes["back"].input[1]] / loudness
    graph = Graph(graph.skeleton, weights)
    values = probe_of(graph, measurable(graph)).run(inputs)
    ranges = {name: float(abs(own).max()) for name, own in values.items()}
    means = {name: own.mean(axis=(0, 2, 3)).tolist() for name, own in values.items()}
    scheme = Scheme("int8", target, ranges, means=means, is_centred=True)
    plain, merged = (quantized(graph, replace(scheme, rewrites=names)) for names in ((), ("shortcuts",)))
    exact, *rounded = (evaluate(own, inputs)[0]["out"] for own in (graph, plain, merged))
    before, after = (np.linalg.norm(own - exact) for own in rounded)
    assert len(quantized_nodes(merged)) == len(quantized_nodes(plain)) - 1 and after < 1.3 * before


def attending(mask):
    text = """g (float[1,2,3,4] q, float[1,2,4,3] k, float[1,1,1,3] given) => (float[1,2,3,4] y) {
        products = MatMul(q, k) computed = Neg(constant) scores = Add(products, MASK)
        shares = Softmax(scores) y = MatMul(shares, q) }"""
    return lambda values: Graph.from_model(parsed(text.replace("MASK", mask), constant=values))


@pytest.mark.parametrize("mask", ["constant", "computed", "given"])
@pytest.mark.parametrize("last", [0, -1])
def test_only_a_mask_that_is_always_zero_is_left_out(mask, last):
    graph = attending(mask)(np.float32([[[[0, 0, last]]]]))
    plain = rewritten(graph, ["attention"])
    assert_same(graph, plain, {"q": noise(1, 2, 3, 4), "k": noise(1, 2, 4, 3), "given": noise(1, 1, 1, 3)})
    assert kinds(plain)["Add"] == (mask == "given" or last != 0)


def inverted_block(height=5, width=3, middle="", shown="", scale=(6,)):
    """A ConvNeXt's block. `middle` may put a node between `gelu` and `hidden`, and `shown` add an output."""
    ports = f"float[2,6,{height},{width}]"
    text = f"""g ({ports} x) => ({ports} y {shown}) {{
        mixed = Conv<group=6, pads=[1,1,1,1]>(x, filters) last = Transpose<perm=[0,2,3,1]>(mixed)
        normed = LayerNormalization(last, gain, gain) up = MatMul(normed, wide) biased = Add(up, bias)
        e = Erf(biased) f = Add(e, one) h = Mul(half, f) gelu = Mul(biased, h)
        {middle or "hidden = Relu(gelu)"} down = MatMul(hidden, narrow) scaled = Mul(scale, down)
        first = Transpose<perm=[0,3,1,2]>(scaled) y = Add(first, x) }}"""
    constants = {"filters": (6, 1, 3, 3), "gain": (6,), "wide": (6, 8), "bias": (8,), "narrow": (8, 6)}
    weights = {
        name: noise(*shape) for name, shape in (constants | {"scale": scale, "gains": (width, 8)}).items()
    }
    graph = Graph.from_model(parsed(text, one=np.float32(1), half=np.float32(0.5), **weights))
    return graph, {"x": noise(2, 6, height, width)}


@given(st.integers(1, 6), st.integers(1, 6))
def test_a_block_s_products_get_one_axis_of_positions(height, width):
    graph, inputs = inverted_block(height, width)
    flat = rewritten(graph, ["linear"])
    assert_same(graph, flat, inputs)
    wiring = Wiring(flat)
    assert wiring.sizes("up") == (2, height * width, 8) and wiring.sizes("down") == (2, height * width, 6)
    assert kinds(flat)["Reshape"] == 2 and wiring.writer("gelu", "Mul").input[1] == "half"
    assert effective_rewrites(graph) == ["linear"] and effective_rewrites(flat) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"middle": "means = ReduceMean<axes=[1,2]>(gelu) hidden = Mul(gelu, means)"},  # as in ConvNeXt V2
        {"middle": "hidden = Softmax<axis=1>(gelu)"},
        {"middle": "hidden = LayerNormalization<axis=2>(gelu, gains)"},
        {"shown": ", float[2,5,3,8] biased, float[2,5,3,6] last"},
        {"scale": (5, 3, 6)},
    ],
)
def test_what_needs_rows_and_columns_still_gets_them(changes):
    graph, inputs = inverted_block(**changes)
    flat = rewritten(graph, ["linear"])
    assert_same(graph, flat, inputs)
    assert Wiring(flat).sizes("up") == (2, 15, 8)


def test_positions_stay_apart_in_an_engine_for_a_range():
    assert effective_rewrites(marked(inverted_block()[0], {"x": {2: "height"}})) == []


@pytest.mark.parametrize("shown", ["", ", float[2,5,3,8] hidden"])
def test_flat_positions_are_quantised_as_the_others_were(shown):
    graph, inputs = inverted_block(shown=shown)
    values = probe_of(graph, measurable(graph)).run(inputs) | inputs
    ranges = {name: float(abs(own).max()) for name, own in values.items()}
    scheme = Scheme("int8", "flags", ranges, is_smoothed=True)
    plain, flat = (quantized(graph, replace(scheme, rewrites=names)) for names in ((), ("linear",)))
    assert quantized_nodes(flat) == quantized_nodes(plain) and len(quantized_nodes(flat)) == 3
    assert_same(plain, flat, inputs)


def positioned(side=3, table="grid", shown=""):
    """Tokens get a table of positions that is resized to their number, as in DINOv2."""
    tokens = f"float[2,{1 + side * side},4]"
    text = f"""g ({tokens} x, float[1,4,5,5] given) => ({tokens} y {shown}) {{
        grid = Transpose<perm=[0,3,1,2]>(table) fitted = Resize<mode="cubic">({table}, , , sizes)
        last = Transpose<perm=[0,2,3,1]>(fitted) rows = Reshape(last, flat)
        positions = Concat<axis=1>(first, rows) placed = Add(x, positions)
        mixed = MatMul(placed, weights) y = Add(mixed, placed) }}"""
    constants = {"table": noise(1, 5, 5, 4), "first": noise(1, 1, 4), "weights": noise(4, 4)}
    model = parsed(text, sizes=np.int64([1, 4, side, side]), flat=np.int64([1, -1, 4]), **constants)
    return Graph.from_model(model), {"x": noise(2, 1 + side * side, 4), "given": noise(1, 4, 5, 5)}


@given(st.integers(1, 9))
def test_a_resize_of_constants_is_computed_once(side):
    graph, inputs = positioned(side)
    folded = rewritten(graph, ["resizes"])
    assert_same(graph, folded, inputs)
    assert kinds(folded) == {"Add": 2, "MatMul": 1} and set(folded.weights) == {"positions", "weights"}
    assert effective_rewrites(graph) == ["resizes"] and effective_rewrites(folded) == []


def test_the_sums_after_a_folded_resize_run_in_fp16():
    graph, _ = positioned()
    plain, folded = (at_precision(graph, "fp16", rewrites=names) for names in ((), ("resizes",)))
    assert Wiring(plain).writer("y", "Add") and Wiring(folded).writer("y:fp16", "Add")


def test_a_resize_stays_if_it_reads_an_input_or_is_to_be_kept():
    assert effective_rewrites(positioned(table="given")[0]) == []
    graph, _ = positioned()
    assert kinds(rewritten(graph, ["resizes"], apart=["fitted"]))["Resize"] == 1
    assert kinds(at_precision(graph, "fp16", keep_fp32=["fitted"], rewrites=["resizes"]))["Resize"] == 1


@pytest.mark.parametrize("shown", ["float[1,4,3,3] fitted", "float[1,9,4] rows"])
def test_a_resized_constant_may_be_an_output(shown):
    graph, inputs = positioned(shown=f", {shown}")
    assert_same(graph, rewritten(graph, ["resizes"]), inputs)


def test_a_folded_resize_is_quantised_as_before():
    graph, inputs = positioned()
    values = probe_of(graph, measurable(graph)).run(inputs) | inputs
    scheme = Scheme("int8", "flags", {name: float(abs(own).max()) for name, own in values.items()})
    plain, folded = (quantized(graph, replace(scheme, rewrites=names)) for names in ((), ("resizes",)))
    assert quantized_nodes(folded) == quantized_nodes(plain) != [] and not kinds(folded)["Resize"]
    assert_same(plain, folded, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "network"), [("linear", inverted_block), ("resizes", positioned)])
def test_tensorrt_gets_these_rewrites_by_default(fake_gpu, name, network):
    onnx.save(network()[0].to_model(), "net.onnx")
    default, asked, plain = (
        bench.run("net.onnx", devices=fake_gpu(), precisions="fp16", rewrite=names)[0]
        for names in ((), f"{name},none", "none")
    )
    assert {default.outcome, asked.outcome, plain.outcome} == {"pass"}
    assert default.workload.graph_sha256 == asked.workload.graph_sha256 != plain.workload.graph_sha256
