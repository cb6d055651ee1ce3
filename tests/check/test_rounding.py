"""The check passes honest engines in every precision, and catches broken ones."""

import json
from pathlib import Path

import pytest

import bench
from tests.support.helpers import write
from tests.support.quantizing import BLOCKS

pytestmark = pytest.mark.slow

HOPPER = "FAKE_CAPABILITY=9.0"


def run(device, precision="int8", net=BLOCKS, **options):
    (result,) = bench.run(write(net) if "{" in net else net, devices=device, precisions=precision, **options)
    return result


@pytest.mark.parametrize("name", ["squeezenet1.1", "resnet50", "fpn-seg", "c3d"])
def test_built_ins_pass_in_int8_on_the_cpu_and_really_run_in_it(name):
    result = run("cpu", net=name, profile=True)
    assert (result.outcome, result.accuracy.reference) == ("pass", "caffe-recorded"), result.reason
    assert 1e-3 < result.accuracy.error < result.accuracy.tolerance < 0.2
    assert "did not run in int8" not in str(result.warnings)


@pytest.mark.parametrize(
    ("version", "precision", "flags"),
    [
        ("8.2.1", "int8", ["FP16", "INT8"]),
        ("8.6.1", "tf32", ["TF32"]),
        ("10.3.0", "int8", ["FP16", "INT8"]),
        ("10.3.0", "bf16", ["BF16"]),
        ("10.3.0", "fp8", ["FP16", "FP8"]),
        ("11.4.0", "int8", []),
        ("11.4.0", "bf16", []),
        ("11.4.0", "fp8", []),
    ],
)
def test_each_release_gets_its_flags_and_its_form_of_graph(fake_gpu, version, precision, flags):
    result = run(fake_gpu(version=version, env=HOPPER), precision, batches=9)
    assert result.outcome == "pass", result.reason
    build = json.loads(Path("builds.log").read_text())
    assert (build["flags"], build["quantized_graph"]) == (flags, precision.endswith("8"))
    assert build["half_graph"] == (version == "11.4.0" and precision.endswith("8"))


@pytest.mark.parametrize(
    ("version", "capability", "precision", "need"),
    [
        ("7.1.3", "7.2", "int8", "needs TensorRT 8"),
        ("8.6.1", "7.5", "tf32", "Ampere"),
        ("8.6.1", "9.0", "bf16", "TensorRT 10"),
        ("8.6.1", "9.0", "fp8", "TensorRT 10"),
        ("10.3.0", "8.7", "fp8", "Ada"),
    ],
)
def test_what_a_device_lacks_is_unsupported(fake_gpu, version, capability, precision, need):
    result = run(fake_gpu(version=version, env=f"FAKE_CAPABILITY={capability}"), precision)
    assert result.status == "unsupported" and need in result.reason


@pytest.mark.parametrize(
    "fault",
    ["last-row", "logits", "idle-when-timed", "node:prob", "node:left", "scale:branch", "scale:stem::1.15"],
)
def test_a_broken_int8_engine_gets_no_figure(fake_gpu, fault):
    result = run(fake_gpu(fault=fault, env=HOPPER), batches=4)
    assert (result.outcome, result.timing.median_ms) == ("fail", None)
    assert "Rounding explains only" in result.reason


def test_one_wrong_scale_deep_in_resnet_is_caught(fake_gpu):
    assert run(fake_gpu(fault="scale:res4a_branch2b", env=HOPPER), net="resnet50").outcome == "fail"


def test_kept_layers_are_held_in_fp32_beside_int8(fake_gpu):
    result = run(fake_gpu(version="11.4.0", env=HOPPER), keep_fp32="branch")
    assert (result.outcome, result.quantization.kept_layers) == ("pass", ["branch", "last"])


def test_a_layer_with_no_int8_kernel_has_a_remedy(fake_gpu):
    assert "--keep-fp16" in run(fake_gpu(fault="no-kernel", env=HOPPER)).reason


def test_a_sweep_does_not_pretend_to_do_int8():
    with pytest.raises(bench.BenchError, match="needs calibration"):
        bench.sweep("pooling", device="cpu", precision="int8")
