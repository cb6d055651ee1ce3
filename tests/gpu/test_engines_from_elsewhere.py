"""Standard plugins, and engines that bench did not build, on real TensorRT 8.6 or 10.

They need the libraries nvinfer_lean and nvinfer_vc_plugin too, which the wheel of 8.6.0 leaves out.
"""

import hashlib
import subprocess
from pathlib import Path

import pytest

import bench
from bench.devices.config import add_device
from tests.support import onnx_nets
from tests.support.caffemodels import caffemodel
from tests.support.engine_files import roi_align, with_ultralytics_header
from tests.support.helpers import ROOT, TINY, write
from tests.support.modules import run_one
from tests.support.onnx_nets import weights

NET = """(float[N,3,8,8] x, float[1,4,1,1] gain) => (float[N,5] y) {
    conv = Conv<kernel_shape=[3,3]>(x, w)  scaled = Mul(conv, gain)  relu = Relu(scaled)
    flat = Flatten(relu)  y = Gemm<transB=1>(flat, fc)
}"""


@pytest.fixture(scope="module")
def release(gpu_python):
    version = subprocess.check_output([gpu_python, "-c", "import tensorrt; print(tensorrt.__version__)"])
    return int(version.split(b".")[0])


@pytest.fixture(scope="module")
def built(gpu_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        onnx_nets.from_text(NET, w=(4, 3, 3, 3), fc=(5, 144))
        write(TINY, "net.prototxt")
        layers = {"conv": [weights(4, 3, 3, 3), weights(4)], "fc": [weights(5, 144), weights(5)]}
        write(caffemodel(layers), "net.caffemodel")
        subprocess.run([gpu_python, ROOT / "tests/support/foreign_builder.py"], check=True)
    return folder


def run(built, name, **options):
    return bench.run(built / f"{name}.engine", reference=built / "net.onnx", devices="gpu", **options)


def test_a_cached_engine_with_a_standard_plugin_loads_in_a_fresh_process(gpu_python):
    add_device("gpu", {"python": gpu_python})
    first, second = (run_one(roi_align(), devices="gpu", effort="quick") for _ in range(2))
    assert (first.outcome, second.outcome, second.engine.cached) == ("pass", "pass", True), first.reason
    assert second.engine.sha256 == first.engine.sha256


def test_a_version_compatible_plan_loads_when_named_and_not_from_the_cache(gpu_python, built):
    add_device("gpu", {"python": gpu_python})
    (named,) = run(built, "compatible", batches=2, streams=2)
    assert named.outcome == "pass", named.reason
    content = (built / "compatible.engine").read_bytes()
    own = {"devices": "gpu", "batches": 2, "effort": "quick"}
    run_one(built / "net.onnx", **own)
    (cached,) = Path(".cache/bench").glob("*.engine")
    cached.write_bytes(hashlib.sha256(content).digest() + content)
    Path(f"{cached}.notes").unlink()
    again = run_one(built / "net.onnx", **own)
    assert (again.outcome, again.engine.cached) == ("pass", False), again.reason


@pytest.mark.parametrize("api", ["tensors", "bindings"])
@pytest.mark.parametrize(("name", "batches"), [("open", [3]), ("pinned", [2]), ("profiles", [1, 3, 8])])
def test_open_sizes_run_on_streams_in_a_profile_that_fits(gpu_python, release, built, api, name, batches):
    if api == "bindings" and release >= 10:
        pytest.skip("TensorRT 10 has no bindings")
    add_device("gpu", {"python": gpu_python, "tensorrt_api": api})
    *held, beyond = run(built, name, batches=[*batches, 9], streams=3, profile=True)
    for result in held:
        assert result.outcome == "pass" and result.layers[0].ms > 0, result.reason
    assert beyond.status == "failed" and "--batch" in beyond.reason


def test_an_engine_of_the_caffe_parser_runs_with_its_implicit_batch(gpu_python, release, built):
    if release >= 10:
        pytest.skip("TensorRT 10 has no implicit batches")
    add_device("gpu", {"python": gpu_python})
    net = {"reference": built / "net.prototxt", "weights": built / "net.caffemodel"}
    options = {"devices": "gpu", "batches": [3, 5], "streams": 2, "profile": True}
    within, beyond = bench.run(built / "implicit.engine", **net, **options)
    assert within.outcome == "pass" and within.layers[0].ms > 0, within.reason
    assert "a batch of at most 4" in beyond.reason


def test_an_engine_with_ultralytics_header_runs_as_the_header_says(gpu_python, built):
    add_device("gpu", {"python": gpu_python})
    plan = (built / "half.engine").read_bytes()
    write(with_ultralytics_header(plan, batch=4, args={"half": True}), built / "yolo.engine")
    (result,) = run(built, "yolo", streams=2)
    assert (result.outcome, result.precision, result.batch) == ("pass", "fp16", 4), result.reason
    write(with_ultralytics_header(plan[: len(plan) // 2]), built / "cut.engine")
    assert "the file is damaged" in run(built, "cut")[0].reason
