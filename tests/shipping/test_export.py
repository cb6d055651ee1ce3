"""`bench export` at a precision."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import bench
from bench.core.graph import Graph
from bench.frontends.onnx.probe import evaluate
from bench.precision.quantize import quantized_nodes, with_packed_weights
from bench.precision.targets import Target
from tests.support import onnx_nets
from tests.support.helpers import TINY, cli, load, run_onnx, write
from tests.support.quantizing import BLOCKS
from tests.support.tiny_onnx import noise, saved


def types_in(path):
    return {tensor.data_type for tensor in onnx.load(path).graph.initializer if np.prod(tensor.dims) > 100}


@pytest.mark.slow
def test_it_writes_the_graph_that_a_mixed_search_found():
    net = write(BLOCKS)
    (whole,) = bench.run(net, devices="cpu", precisions="int8", max_error=1, outputs="fc")
    budget = whole.quantization.reached_error / 2
    (mixed,) = bench.run(net, devices="cpu", precisions="int8", max_error=budget, outputs="fc")
    assert mixed.quantization.kept_layers
    done = cli(
        "export", net, "--int8", "--max-error", budget, "--output", "fc", "-o", "mixed.onnx", "--force"
    )
    assert ", ".join(mixed.quantization.kept_layers) in done.stdout
    assert onnx.load("mixed.onnx") == onnx.load(bench.engine(mixed, "out", force=True).path)
    (again,) = bench.run("mixed.onnx", devices="cpu")
    assert (again.precision, again.outcome) == ("int8", "pass")


@pytest.mark.parametrize(
    ("keywords", "element"),
    [
        ({}, onnx.TensorProto.FLOAT),
        ({"precision": "fp16"}, onnx.TensorProto.FLOAT16),
        ({"precision": "int8", "target": "CPU"}, onnx.TensorProto.INT8),
        ({"precision": "int8", "target": "tensorrt"}, onnx.TensorProto.FLOAT),
    ],
)
def test_each_form_has_the_net_s_own_outputs(keywords, element):
    net = load(BLOCKS, "seeded")
    bench.export(net, "a.onnx", batch=2, **keywords)
    model, inputs = onnx.load("a.onnx"), net.inputs(2)
    assert types_in("a.onnx") == {element}
    assert bool(quantized_nodes(Graph.from_model(model))) == ("target" in keywords)
    outputs = run_onnx(model, inputs)
    assert list(outputs) == ["prob"]
    np.testing.assert_allclose(outputs["prob"], run_onnx(net.to_onnx(2), inputs)["prob"], rtol=0.2)


def test_fp16_inputs_and_outputs_keep_their_names():
    net = load(TINY, "seeded", outputs=["fc", "prob"])
    bench.export(net, "a.onnx", precision="fp16", options={"input_type": "fp16", "output_type": "fp16"})
    got = run_onnx(onnx.load("a.onnx"), {"data": net.inputs(1)["data"].astype("f2")})
    for name, wanted in run_onnx(net.to_onnx(), net.inputs(1)).items():
        assert got[name].dtype == np.float16
        np.testing.assert_allclose(got[name], wanted, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--fp16 --int8", "one precision"),
        ("--max-error 0.1", "Add --int8"),
        ("--fp8", "--target cpu, tensorrt"),
        ("--int8 --target cpu --device cpu", "Keep one"),
        ("--int8 --target npu", "no target"),
        ("--fp16 -o net.prototxt", "Give -o another name"),
    ],
)
def test_what_cannot_be_written_is_refused(flags, said):
    done = cli("export", write(TINY), "-o", "a.onnx", *flags.split())
    assert done.returncode == 2 and said in done.stderr


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.sampled_from([0, 1, -1, None]))
def test_packed_weights_are_exactly_what_onnx_runtime_computes(seed, axis):
    random = np.random.default_rng(seed)
    scale = random.choice(np.float32([0.5, 0.25, 0.013]), () if axis is None else 4)
    constants = {"w": random.integers(-400, 400, (4, 4)).astype("f4") / 8, "s": scale}
    nodes = [
        onnx_nets.node("QuantizeLinear", ["w", "s", "z"], ["q"], axis=axis),
        onnx_nets.node("DequantizeLinear", ["q", "s", "z"], ["d"], axis=axis),
        onnx_nets.node("Add", ["x", "d"], ["y"]),
    ]
    model = onnx_nets.model(nodes, {"x": [4, 4]}, constants)
    model.ir_version = 8
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    graph = Graph.from_model(model)
    graph = Graph(graph.skeleton, {**graph.weights, "z": np.zeros(np.shape(scale), "i1")})
    packed, inputs = with_packed_weights(graph), {"x": np.zeros((4, 4), "f4")}
    assert "w" not in packed.weights
    assert np.array_equal(*(run_onnx(one.to_model(), inputs)["y"] for one in (graph, packed)))


def largest_signed_weight(path):
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return max((abs(values.astype(int)).max() for values in stored if values.dtype == np.int8), default=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["convolutions", "tokens"])
def test_a_file_for_a_cpu_without_vnni_cannot_saturate_in_a_plain_session(kind, monkeypatch):
    tokens = "g (float[n,5,16] x) => (float[n,5,8] y) { y = MatMul(x, w) }"
    net = load(BLOCKS) if kind == "convolutions" else bench.load_workload(saved(tokens, w=noise(16, 8)))
    options, by = {"precision": "int8", "force": True}, Target.of
    for name, is_unsigned in (("signed.onnx", False), ("unsigned.onnx", True)):
        monkeypatch.setattr(Target, "of", lambda found, u=is_unsigned: replace(by(found), unsigned_weights=u))
        bench.export(net, name, device="cpu", **options)
    bench.export(net, "any.onnx", target="cpu", **options)
    assert list(map(largest_signed_weight, ("signed.onnx", "unsigned.onnx", "any.onnx"))) == [127, 0, 63]
    (exact,) = evaluate(Graph.from_model(onnx.load("signed.onnx")), net.inputs(1))
    for name, values in run_onnx(onnx.load("unsigned.onnx"), net.inputs(1)).items():
        np.testing.assert_allclose(values, exact[name], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("zero", ["", ", zero"])
def test_the_reference_s_integer_products_are_exact_on_any_cpu(zero):
    text = f"""g (float[n,64] x) => (float[n,8] y) {{
        levels, step, offset = DynamicQuantizeLinear(x)
        sums = MatMulInteger(levels, w, offset{zero})
        y = Cast<to=1>(sums)
    }}"""
    weights = np.where(noise(64, 8) > 0, 127, -127).astype("i1")
    net = bench.load_workload(saved(text, w=weights, **{"zero": np.zeros((), "i1")} if zero else {}))
    inputs = net.inputs(1)
    (exact,) = ReferenceEvaluator(net.to_onnx(1)).run(None, inputs)
    assert np.array_equal(evaluate(net.frontend.graph(1), inputs)[0]["y"], exact)
    (result,) = bench.run(net, devices="cpu")
    assert result.outcome == "pass" and result.accuracy.error < 1e-6
