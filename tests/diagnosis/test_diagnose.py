import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import bench
from bench.check.reference import References
from bench.diagnosis.search import gap
from tests.support import nets, onnx_nets
from tests.support.helpers import ROOT, TINY, cli, data, inputs_of, layer, load, run_onnx, write
from tests.support.tiny_onnx import noise, saved

pytestmark = pytest.mark.slow


def convolution(bottom, top):
    return layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }", bottom, top)


def in_place(kind, blob, name, options=""):
    return layer(kind, options, blob, blob, name)


DEEP = (
    data(1, 3, 8, 8)
    + convolution("data", "a")
    + in_place("BatchNorm", "a", "bn")
    + in_place("Scale", "a", "scale")
    + in_place("ReLU", "a", "relu_a")
    + convolution("a", "b")
    + in_place("ReLU", "b", "relu_b")
    + in_place("Dropout", "b", "drop")
    + layer("Eltwise", "", "a b", "sum")
    + layer("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }", "sum", "pool")
    + layer("InnerProduct", "inner_product_param { num_output: 5 }", "pool", "fc")
    + layer("Softmax", "", "fc", "prob")
)


def states(found):
    return {blob.layer: blob.state for blob in found.blobs}


def test_every_blob_of_every_layer_matches_caffe(caffe_device):
    references = References()
    for name, text in nets.ALL.items():
        workload = load(text)
        trace, inputs = workload.frontend.trace(None), inputs_of(workload)
        _, theirs, _ = references.consult(
            workload,
            lambda: workload.frontend.traced_reference(None),  # noqa: B023
            lambda: trace.graph,  # noqa: B023
            lambda judge, _: judge.infer(inputs),  # noqa: B023
        )
        ours = run_onnx(trace.graph.to_model(), inputs)
        assert not any(
            gap(tap, ours[tap.tensor], theirs[tap.tensor], "fp32").problem for tap in trace.taps
        ), name
    references.close()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_right_engine_passes_with_in_place_layers_shown(caffe_device, precision):
    found = bench.diagnose(write(DEEP), precision=precision, batch=2)
    assert (found.verdict, found.reference, set(states(found).values())) == ("pass", "caffe", {"ok"})
    convolved, *_, rectified = [blob for blob in found.blobs if blob.blob == "a"]
    assert convolved.reference_range[0] < 0 == rectified.reference_range[0]
    assert [blob.layer for blob in found.blobs if blob.is_folded] == ["a", "bn"] * (precision == "fp16")


def test_a_planted_fault_at_res5c_is_named(fake_gpu, caffe_device):
    found = bench.diagnose("resnet50", device=fake_gpu(fault="node:res5c"))
    assert (found.verdict, found.first_wrong) == ("fail", "res5c")
    assert list(states(found).values()) == ["ok"] * 223 + ["local"] + ["inherited"] * 4


def test_a_changed_res5c_is_named(caffe_device):
    text = (ROOT / "workloads/resnet50/deploy.prototxt").read_text()
    other = write(text.replace('name: "res5c" ', 'name: "res5c" eltwise_param { operation: MAX } '))
    done = cli("diagnose", "resnet50", "--against", other)
    assert done.returncode == 1 and 'The first layer to go wrong is "res5c" (Eltwise)' in done.stdout


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("pool: MAX", "pool: AVE", "pool"),
        ('type: "ReLU" bottom: "b"', 'type: "TanH" bottom: "b"', "relu_b"),
        (in_place("ReLU", "a", "relu_a"), "", "scale"),
        ('"sum"', '"renamed"', None),
    ],
    ids=["pooling method", "activation", "missing layer", "renamed"],
)
def test_two_definitions_are_compared_on_the_same_weights(caffe_device, old, new, culprit):
    found = bench.diagnose(write(DEEP), against=write(DEEP.replace(old, new), "other.prototxt"))
    assert found.first_wrong == culprit
    assert [blob.layer for blob in found.blobs if blob.state == "local"] == [culprit] * bool(culprit)


def test_another_shape_is_named_at_its_layer():
    text = (
        data(1, 2, 9, 9)
        + layer("Pooling", "pooling_param { kernel_size: 9 }")
        + layer("ReLU", "", "out", "y")
    )
    found = bench.diagnose(write(text), against=write(text.replace("size: 9", "size: 7"), "other.prototxt"))
    assert states(found) == {"out": "local", "y": "inherited"} and "1×2×3×3" in found.conclusion


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_dump_holds_both_sides_and_a_net_that_fails_by_itself(fake_gpu, precision):
    done = cli(
        "diagnose",
        write(DEEP),
        "--device",
        fake_gpu(fault="node:b"),
        f"--{precision}",
        "--dump",
        "d",
        "--json",
    )
    assert done.returncode == 1 and json.loads(done.stdout) == json.loads(
        Path("d/diagnosis.json").read_text()
    )
    ours, theirs = np.load("d/device.npz"), np.load("d/reference.npz")
    np.testing.assert_allclose(ours["b@b"], 1.5 * theirs["b@b"], atol=0.02)
    minimal = onnx.load("d/minimal.onnx")
    assert [node.name for node in minimal.graph.node] == ["b"]
    right = run_onnx(minimal, np.load("d/minimal-inputs.npz"))["b@b"]
    np.testing.assert_allclose(right, np.load("d/minimal-expected.npz")["b@b"], atol=1e-5)
    assert bench.run("d/minimal.onnx", devices="gpu", precisions=precision)[0].outcome == "fail"


@pytest.mark.parametrize(("first", "second"), [("b", "relu_b"), ("sum", "pool"), ("pool", "fc")])
def test_a_fault_that_exposing_hides_is_bisected(fake_gpu, first, second):
    found = bench.diagnose(write(DEEP), device=fake_gpu(fault=f"fusion:{first}:{second}"), dump="d")
    assert set(states(found).values()) == {"ok"}
    assert (found.verdict, found.fused) == ("fail", [first, second])
    assert bench.run("d/minimal.onnx", devices="gpu")[0].outcome == "fail"


def test_overflow_is_named_and_the_flags_that_it_gives_mend_it(fake_gpu, caffe_device):
    text = (
        data(1, 3, 8, 8)
        + convolution("data", "a")
        + layer("Power", "power_param { scale: 60000 }", "a", "big")
    )
    text += in_place("ReLU", "big", "relu") + layer("Power", "power_param { scale: 1e-4 }", "big", "small")
    command = (write(text + convolution("small", "b") + convolution("b", "c")), "--fp16", "--device")
    assert "bench diagnose" in cli("run", *command, fake_gpu(fault="rounds")).stdout
    for device in ("cpu", "gpu"):
        found = json.loads(cli("diagnose", *command, device, "--json").stdout)
        assert (found["first_wrong"], found["overflows"]) == ("big", ["big", "relu"])
    flags = shlex.split(found["conclusion"].rpartition(": ")[2])
    assert flags == ["--keep-fp32", "big"]
    assert (
        cli("run", *command, "gpu", *flags).returncode
        == cli("diagnose", *command, "gpu", *flags).returncode
        == 0
    )
    build = json.loads(Path("builds.log").read_text().splitlines()[-1])
    assert build["half_graph"] and "OBEY_PRECISION_CONSTRAINTS" in build["flags"]


def test_an_onnx_net_is_diagnosed_by_its_nodes(fake_gpu):
    path = onnx_nets.save(onnx_nets.channels_last_decoder())
    workload = bench.load_workload(path, input_shapes="2x5x6x3")
    found = bench.diagnose(workload, device=fake_gpu())
    assert (found.verdict, found.reference) == ("pass", "onnxruntime") and len(found.blobs) > 3


def test_a_fault_in_the_reference_is_not_laid_on_the_device():
    found = bench.diagnose(
        write(data(1, 4) + layer("Power", "power_param { scale: 0 }") + layer("Log", "", "out", "log"))
    )
    assert found.verdict == "fail" and found.conclusion.startswith(
        'The reference itself has NaN or infinity from "log"'
    )


def test_a_dead_net_is_called_all_zeros():
    found = bench.diagnose(write(data(1, 4) + layer("Power", "power_param { scale: 0 }", top="dead")))
    assert found.verdict == "vacuous" and 'all zeros, first at "dead"' in found.conclusion


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("run net.prototxt --fp16 --keep-fp32 cnov", 'Did you mean "conv"'),
        ("run net.prototxt --keep-fp32 conv", "Add --fp16"),
        ("run net.prototxt --data gone", "gone: no such file or folder"),
        ("diagnose net.prototxt --against alexnet.prototxt", "no such definition"),
        ("diagnose net.prototxt --against wide.prototxt", 'layer "conv" has 108 weights'),
        ("diagnose net.prototxt --dump net.prototxt/d", "Change --dump"),
    ],
)
def test_bad_input_exits_with_2_and_a_remedy(arguments, remedy):
    write(TINY)
    write(TINY.replace("num_output: 4", "num_output: 6"), "wide.prototxt")
    done = cli(*arguments.split())
    assert done.returncode == 2 and remedy in done.stderr


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_file_in_fp64_is_held_to_its_expected_outputs(factor, verdict):
    x, w = noise(2, 3).astype(np.float64), noise(3, 4, seed=1).astype(np.float64)
    net = saved("g (double[n,3] x) => (double[n,4] y) { y = MatMul(x, w) }", w=w)
    np.savez("in.npz", x=x)
    np.savez("out.npz", y=x @ w * factor)
    found = bench.diagnose(net, inputs="in.npz", reference="out.npz", device="cpu")
    assert (found.precision, found.verdict) == ("fp64", verdict)
