"""Valid nets on which a plain comparison of the outputs would give a false verdict or a false label."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import bench
from bench.check.verdict import judge
from bench.precision import at_precision
from tests.support import onnx_nets
from tests.support.helpers import TINY, cli, data, layer, load, write
from tests.support.onnx_nets import from_text

pytestmark = pytest.mark.slow


def run(path, **options):
    (result,) = bench.run(path, **{"devices": "cpu"} | options)
    return result


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_infinities_that_the_reference_has_pass(precision):
    text = "(float[1,16] x) => (float[1,8] y) { s = MatMul(x, w) m = Add(s, off) y = LogSoftmax(m) }"
    path = from_text(text, w=(16, 8), off=np.float32([0, -np.inf] * 4))
    assert run(path, precisions=precision, batches=3, data=onnx_nets.items_for(path, 40)).outcome == "pass"
    assert bench.diagnose(path, device="cpu").verdict == "pass"


@pytest.mark.parametrize("got", [[1, 2, 3, -np.inf], [1, 2, np.inf, np.inf], [1, np.inf, np.inf, -np.inf]])
def test_infinities_in_other_places_fail(got):
    wanted = {"y": np.float32([1, 2, np.inf, -np.inf])}
    assert (judge(wanted, wanted, "fp32").verdict, judge({"y": np.float32(got)}, wanted, "fp32").verdict) == (
        "pass",
        "fail",
    )


@pytest.mark.parametrize("body", ["n = RandomUniformLike(m) y = Add(m, n)", "y = Dropout(m, half, yes)"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_net_that_draws_random_numbers_is_timed_and_unchecked(body, precision):
    text = f"(float[1,16] x) => (float[1,8] y) {{ m = MatMul(x, w) {body} }}"
    result = run(from_text(text, w=(16, 8), half=np.float32(0.5), yes=True), precisions=precision, batches=2)
    assert result.outcome == "unchecked" and result.timing.median_ms
    assert "(RandomUniformLike) draws" in str(result.warnings) or "(Dropout) draws" in str(result.warnings)


@pytest.mark.parametrize(
    ("output", "body", "tensors"),
    [
        ("seq(float[1,?])", "b = Relu(a) y = SequenceConstruct(a, b)", ["a", "b"]),
        ("seq(float[1,?])", "e = SequenceEmpty() s = SequenceInsert(e, a) y = Identity(s)", ["a"]),
        ("seq(map(int64, float))", "y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(a)", ["a"]),
    ],
)
def test_a_sequence_or_map_is_run_as_the_tensors_behind_it(output, body, tensors):
    result = run(from_text(f"(float[1,9] x) => ({output} y) {{ a = MatMul(x, w) {body} }}", w=(9, 2)))
    assert (result.outcome, list(result.accuracy.outputs)) == ("pass", tensors)


@pytest.mark.parametrize(
    ("output", "body", "cause"),
    [
        ("seq(float[?])", "y = SplitToSequence(x)", 'output "y" is a sequence'),
        ("string[1,9]", "y = Cast<to = 8>(x)", 'output "y" is string'),
        ("float[1,9]", "r = Relu(x) y = vendor.Warp(r)", "vendor.Warp, which is a plugin.* --output r"),
    ],
)
def test_what_cannot_be_checked_is_refused_by_name(output, body, cause):
    with pytest.raises(bench.BenchError, match=cause):
        run(from_text(f"(float[1,9] x) => ({output} y) {{ {body} }}"))


def test_an_opset_that_is_too_new_is_named(fake_gpu):
    path = from_text("(float[1,9] x) => (float[1,9] y) { y = Relu(x) }", opset=999)
    done = cli("run", path, "--device", "cpu")
    assert done.returncode == 2 and "opset 999" in done.stderr and "Export it" in done.stderr
    path = from_text("(float[1,9] x) => (float[1,9] y) { y = Relu(x) }", opset=onnx.defs.onnx_opset_version())
    done = cli("run", path)
    assert "ONNXRuntimeError" not in done.stdout + done.stderr and done.returncode != 1


def deep_net():
    body = "".join(f"m{n} = MatMul(t{n}, w{n}) t{n + 1} = Tanh(m{n}) " for n in range(8))
    constants = {f"w{n}": np.random.default_rng(n).normal(0, 0.15, (64, 64)).astype("f4") for n in range(8)}
    return from_text(f"(float[1,32,64] t0) => (float[1,32,64] t8) {{ {body} }}", **constants)


def stored_in(kind):
    workload = bench.load_workload(deep_net())
    if kind == "dynamic":
        quantization.quantize_dynamic("net.onnx", "stored.onnx", reduce_range=True)
    elif kind == "fp16":
        onnx_nets.save(at_precision(workload.frontend.graph(1), "fp16").to_model(), "stored.onnx")
    else:
        feeds = iter([workload.inputs(1)])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static("net.onnx", "stored.onnx", reader, quantization.QuantFormat[kind])
    return "stored.onnx"


@pytest.mark.parametrize(
    ("kind", "label"), [("dynamic", "int8"), ("QDQ", "int8"), ("QOperator", "int8"), ("fp16", "fp16")]
)
def test_a_rounded_file_is_one_cell_under_its_own_label(kind, label):
    result = run(stored_in(kind), precisions=["fp32", "fp16", "int8"])
    assert (result.precision, result.outcome, result.workload.macs) == (label, "pass", 8 * 32 * 64 * 64)
    assert 0.02 <= result.accuracy.tolerance < 0.2 and "--fp32" not in result.command
    found = bench.diagnose("stored.onnx", device="cpu")
    assert (found.precision, found.verdict) == (label, "pass")


def test_a_wrong_engine_of_a_quantised_file_still_fails(fake_gpu):
    device = fake_gpu(fault="last-row", env="FAKE_CAPABILITY=8.6")
    assert run(stored_in("QDQ"), devices=device, batches=2).outcome == "fail"
    assert run("stored.onnx", devices=fake_gpu("tx2like")).status == "unsupported"


_DETECTOR = """(float[1,400,16] x) => (float[?,4] y) {
    b = MatMul(x, wb)  boxes = Sigmoid(b)  s = MatMul(x, ws)  scores = Transpose<perm = [0, 2, 1]>(s)  %s
    flat = Squeeze(boxes, zero)  y = Gather(flat, which) }"""
_SELECTIONS = [
    "kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, half) "
    "which = Gather<axis = 1>(kept, two)",
    "over = Greater(scores, half) found = NonZero(over) which = Gather(found, two)",
    "row = Reshape(scores, all) best, which = TopK(row, most)",
]


def detector(selection):
    constants = {"zero": [0], "two": 2, "most": [200], "all": [-1], "half": np.float32(0.5)}
    return from_text(_DETECTOR % selection, wb=(16, 4), ws=(16, 1), **constants)


@pytest.mark.parametrize("selection", _SELECTIONS)
def test_a_selection_is_judged_on_the_tensors_before_it(selection, fake_gpu):
    path = detector(selection)
    for device in ("cpu", fake_gpu(env="FAKE_CAPABILITY=8.6")):
        result = run(path, devices=device, precisions="int8", max_error=0.5)
        assert result.outcome == "unchecked" and "no real item" in str(result.warnings)
        assert result.accuracy.error <= result.accuracy.tolerance and result.timing.median_ms, result.reason
        assert "y" not in result.accuracy.outputs and "after that step" not in str(result.warnings)
    assert bench.diagnose(path, device="cpu").verdict == "pass"


def test_a_fault_before_the_selection_fails_and_one_after_it_does_not_pass(fake_gpu):
    net = onnx.load(detector(_SELECTIONS[0]))
    for node in net.graph.node:
        node.name = node.output[0]
    path = onnx_nets.save(net)
    assert run(path, devices=fake_gpu(fault="node:s")).outcome == "fail"
    late = run(path, devices=fake_gpu("late", "8.6.2", fault="node:y"))
    assert late.outcome == "unchecked" and "after that step" in str(late.warnings)
    assert "depends on the data" in run(path, devices=fake_gpu("old", "8.2.1")).reason


def test_a_large_error_that_rounding_explains_is_warned_of():
    spread = np.float32([[70] + [1] * 63])
    text = "(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }"
    path = from_text(text, w=onnx_nets.weights(64, 64) * (spread.T == 1))
    result = run(
        path,
        precisions="int8",
        inputs={"x": spread * onnx_nets.weights(1, 64).clip(-0.5, 0.5) + (spread > 1) * 70},
    )
    assert (
        result.outcome == "unchecked"
        and result.accuracy.error > 0.2
        and "can change answers" in str(result.warnings)
    )
    assert "can change answers" not in str(run(write(TINY), precisions="int8").warnings)


def test_a_lone_pooling_layer_is_no_classifier():
    pooling = layer("Pooling", "pooling_param { pool: AVE kernel_size: 5 }")
    assert not load(data(1, 3, 7, 7) + pooling).summary().warnings
