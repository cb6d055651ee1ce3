"""What differs in the TensorRT, JetPack and driver releases that devices really have."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.agent import hardware, remedies
from tests.support import onnx_nets
from tests.support.helpers import ROOT, TINY, write
from tests.support.jetsons import plant
from tests.support.onnx_nets import node, weights
from tests.support.quantizing import in_8_bits


def last_build():
    return json.loads(Path("builds.log").read_text().splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("version", ["7.1.3", "7.2.3", "8.0.1"])
def test_errors_and_layer_times_are_heard_on_old_releases(fake_gpu, version):
    (broken,) = bench.run(write(TINY), devices=fake_gpu(version=version, fault="no-kernel"))
    assert "could not build the engine: Could not find any implementation for node conv" in broken.reason
    (result,) = bench.run(write(TINY), devices=fake_gpu(version=version), profile=True)
    assert [(layer.sources, layer.ms) for layer in result.layers][:2] == [(["conv", "relu"], 1), (["fc"], 2)]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "has_casts"), [("7.1.3", 0), ("8.2.1", 0), ("8.4.3", 0), ("8.5.2", 1)])
def test_relu6_is_right_in_fp16_on_every_parser(fake_gpu, version, has_casts):
    nodes = [node("Conv", ["x", "w"], ["conv"]), node("Clip", ["conv", "low", "high"], ["y"])]
    constants = {"w": 4 * weights(4, 3, 3, 3), "low": np.float32(0), "high": np.float32(6)}
    path = onnx_nets.save(onnx_nets.model(nodes, {"x": [1, 3, 8, 8]}, constants, opset=11))
    (result,) = bench.run(path, devices=fake_gpu(version=version), precisions="fp16")
    assert result.outcome == "pass" and "leaves every layer" not in str(result.warnings)
    assert (last_build()["flags"], last_build()["half_graph"]) == (["FP16"], has_casts)
    assert bench.diagnose(path, device="gpu", precision="fp16").verdict == "pass"


@pytest.mark.parametrize("version", ["7.1.3", "7.2.3"])
def test_int8_is_refused_before_tensorrt_8(fake_gpu, version):
    device = fake_gpu(version=version, env="FAKE_CAPABILITY=7.2")
    (result,) = bench.run(write(TINY), devices=device, precisions="int8")
    assert result.status == "unsupported" and "needs TensorRT 8" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "verbosity", "from_a_file"),
    [
        ("8.2.1", None, False),
        ("8.4.3", None, False),
        ("8.5.2", "DETAILED", False),
        ("10.3.0", "DETAILED", True),
    ],
)
def test_details_and_files_are_used_only_where_they_cost_nothing(fake_gpu, version, verbosity, from_a_file):
    (result,) = bench.run(write(TINY), devices=fake_gpu(version=version, env="FAKE_LAYERS=1"))
    assert (last_build()["verbosity"], last_build()["from_a_file"]) == (verbosity, from_a_file)
    assert (result.layers[0].sources, bool(result.layers[0].precision)) == (["conv", "relu"], bool(verbosity))


@pytest.mark.parametrize(
    ("board", "line"),
    [
        ("tx2", "python3-numpy && PATH=/usr/local/cuda/bin:$PATH pip3 install --user pycuda==2022.1"),
        ("xavier-nx", "cuda-python==11.8.2"),
        ("orin", "cuda-bindings==12.*"),
        ("thor", "cuda-bindings==13.*"),
    ],
)
def test_each_jetpack_gets_its_own_install_line(board, line, monkeypatch):
    machine = hardware.describe(str(plant(board)))
    monkeypatch.setattr(hardware, "describe", lambda: machine)
    assert line in remedies.for_the_binding() and "JetPack's own" in remedies.for_tensorrt()


@pytest.mark.parametrize(("driver", "cuda"), [("535.104.05", 12), ("575.57", 12), ("580.65.06", 13)])
def test_make_and_doctor_choose_cuda_by_the_driver(driver, cuda, tmp_path, monkeypatch):
    write(f"#!/bin/sh\necho {driver}\necho {driver}\n", "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert f"pip install tensorrt-cu{cuda} 'cuda-bindings=={cuda}.*'" in remedies.for_tensorrt()
    plan = subprocess.check_output(["make", "-n", "-C", ROOT, "run", f"VENV={tmp_path}/venv"], text=True)
    assert f"'.[tensorrt-cu{cuda}]'" in plan


def test_a_convolution_with_no_kernel_shape_builds_in_int8(fake_gpu):
    device, path = fake_gpu(env="FAKE_CAPABILITY=8.6"), onnx_nets.save(onnx_nets.classifier())
    stored = onnx_nets.save(in_8_bits(bench.load_workload(path), "cpu", "int8").to_model(), "stored.onnx")
    (plain,) = bench.run(path, devices=device, precisions="int8", calibration=onnx_nets.items_for(path))
    assert plain.outcome == bench.run(stored, devices=device)[0].outcome == "pass"
