"""Jetsons, as far as made-up system trees and the stand-ins go."""

import json
import sys
from pathlib import Path

import pytest

import bench
from tests.support.helpers import TINY, cli, write
from tests.support.jetsons import as_the_system, plant

pytestmark = pytest.mark.slow


def builds():
    return [json.loads(line) for line in Path("builds.log").read_text().splitlines()]


@pytest.mark.parametrize("version", ["7.1.3", "8.0.1", "8.2.1"])
def test_a_stock_tx2_runs_over_ssh(fake_gpu, sshd, python36, stock_numpy, version, tmp_path):
    fake_gpu(
        *("tx2", version, "", python36, f"LC_ALL=C FAKE_ARITHMETIC={sys.executable}"),
        path=[stock_numpy, as_the_system(plant("tx2"))],
        **{"ssh": "board", "cuda": "pycuda", "cache": str(tmp_path / "café")},
    )
    half, int8 = bench.run(write(TINY), devices="tx2", precisions=["fp16", "int8"])
    assert (half.outcome, half.device.hardware) == ("pass", "Fake GPU (tx2)"), half.reason
    assert [half.device.details[key][:4] for key in ("python", "numpy", "l4t")] == ["3.6.", "1.13", "32.7"]
    assert (half.telemetry.power_w, half.telemetry.temperature_c) == (6, 47.5) and half.telemetry.energy_mj
    assert "sudo jetson_clocks" in str(half.warnings)
    assert builds()[0]["workspace"] == 3 * 2**29  # half of MemAvailable
    assert (int8.status, int8.reason) == ("unsupported", "tensorrt has no fast int8 on this GPU")
    assert len(list(Path("café").glob("*.graph"))) == 1


@pytest.mark.parametrize(("capability", "has_int8"), [("5.3", False), ("6.1", True), ("6.2", False)])
def test_int8_does_not_follow_the_capability_s_size(fake_gpu, capability, has_int8):
    (result,) = bench.run(
        write(TINY), devices=fake_gpu(env=f"FAKE_CAPABILITY={capability}"), precisions="int8"
    )
    assert ("no fast int8" not in (result.reason or "")) == has_int8


def test_the_dla_has_its_own_engine_and_label(fake_gpu):
    def run(**options):
        return bench.run(write(TINY), devices="gpu", precisions=["fp16", "fp32"], **options)

    fake_gpu(env="FAKE_DLA_CORES=2")
    (gpu, _), (dla, fp32), (again, _) = run(), run(dla=1), run(dla=1)
    assert (gpu.engine.dla_layers, dla.engine.dla_layers, again.engine.dla_layers) == (None, [3, 4], [3, 4])
    assert (dla.engine.cached, again.engine.cached) == (False, True)
    assert dla.device.hardware == "Fake GPU, DLA 1" and "--dla 1" in dla.command
    assert "3 of 4 layers" in str(dla.warnings) and "graph" not in dla.timing.method
    assert (builds()[-1]["dla_core"], builds()[-1]["flags"]) == (1, ["FP16", "GPU_FALLBACK"])
    assert fp32.reason == "tensorrt has no fast fp32 on this DLA"
    assert run(dla=2)[0].reason == "tensorrt finds no DLA core 2 on this device"


def test_a_gpu_s_figure_is_never_filed_as_the_dla_s(fake_gpu):
    devices = [fake_gpu("none"), fake_gpu("idle", fault="nothing-for-dla", env="FAKE_DLA_CORES=1"), "cpu"]
    results = bench.run(write(TINY), devices=devices, precisions="fp16", dla=0)
    assert [result.status for result in results] == ["unsupported", "failed", "unsupported"]


def doctor(name):
    done = cli("doctor", "--device", name)
    return done.returncode, " ".join(done.stdout.partition("caffe:")[0].split())


def test_doctor_examines_a_board(fake_gpu):
    status, said = doctor(fake_gpu("tx2", "8.2.1", cuda="pycuda", path=[as_the_system(plant("tx2"))]))
    assert status == 0
    for line in (
        "ok reachable",
        "ok Python 3.",
        "ok disk",
        "L4T 32.7.4",
        "TensorRT tensorrt 8.2.1: fp32, fp16 ok",
    ):
        assert line in said
    for line in ("CUDA binding pycuda", "6.00 W, 47.5 °C", "warning clocks", "unknown other processes"):
        assert line in said


def test_doctor_gives_each_fault_its_fix(fake_gpu):
    status, said = doctor(fake_gpu(env="FAKE_NVML=shared", cache=str(write("", "a-file") / "cache")))
    assert status == 0 and "warning other processes" in said and "Set `cache`" in said
    assert "failed board" in doctor("tx2")[1]
    for module in ("cuda", "pycuda"):
        write("raise ImportError('no such library')", f"broken/{module}/__init__.py")
    status, said = doctor(fake_gpu("bare", env=f"PYTHONPATH=broken:{Path(__file__).parents[1]}/fakes"))
    assert status == 1 and "ok TensorRT 8.6.1 failed CUDA binding" in said and "driver" in said
    write("raise ImportError('No module named numpy')", "broken/numpy.py")
    assert (
        "failed Python the agent stopped with status 1: ImportError: No module named numpy"
        in doctor("bare")[1]
    )
