"""Containers and Slurm. The real ones are opt-in: CONTRIBUTING.md says how."""

import os
import shlex
import sys
from pathlib import Path

import pytest

import bench
from bench.devices.config import add_device, find_device
from bench.devices.launchers import python_command
from tests.support.helpers import TINY, cli, write
from tests.support.slurm import one_node


def command(*arguments):
    assert cli("devices", "add", *arguments).returncode == 0
    return python_command(find_device(arguments[0]), "code")


@pytest.mark.slow
def test_a_container_gets_what_its_backend_needs():
    add_device("caffe", {"python": "/of/the/host"})
    plain = shlex.join(command("caffe", "--docker", "image"))
    assert plain.startswith("docker run --rm -i") and plain.endswith(" image python3 -c code")
    assert "--network none" in plain and "--gpus" not in plain
    assert command("caffe", "--podman", "other")[0] == "podman"
    assert "--gpus all --ipc host" in shlex.join(command("pc", "--docker", "image"))
    own = shlex.join(command("pc", "--container-options", "--gpus device=1 --net=host", "--cache", "/ssd"))
    assert (own.count("--gpus"), own.count("--net"), "-v /ssd:/ssd" in own) == (1, 1, True)
    far = command("orin", "--ssh", "me@board", "--launch", "sudo -n", "--docker", "image")
    assert far[-2] == "me@board" and far[-1].startswith("sudo -n docker run")
    assert "--runtime nvidia" in far[-1] and "devicetree" in far[-1] and "--gpus" not in far[-1]
    assert "-e NVIDIA_VISIBLE_DEVICES=all" in far[-1] and "-v /var/lib/nvpmodel:" in far[-1]
    assert "me@board sudo -n docker image" in cli("devices").stdout
    assert command("pc", "--docker", "")[0] == sys.executable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allotted", "choice", "visible"),
    [("", 1, "1"), ("", "GPU-5f2a", "GPU-5f2a"), ("CUDA_VISIBLE_DEVICES=4,6", 1, "6")],
)
def test_the_chosen_gpu_is_the_only_one_seen(fake_gpu, allotted, choice, visible, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert bench.run(write(TINY), devices=fake_gpu(env=allotted, gpu=choice))[0].status == "ok"
    assert Path("agents.log").read_text().split()[-1] == visible


def test_a_gpu_outside_the_allotment_is_refused(fake_gpu):
    with pytest.raises(bench.BenchError, match="no GPU 1 among"):
        bench.run(write(TINY), devices=fake_gpu(env="CUDA_VISIBLE_DEVICES=4", gpu=1))


@pytest.mark.slow
def test_a_launcher_that_never_starts_is_stopped():
    add_device("stuck", {"launch": "sh -c 'echo queued >&2; sleep 600' --", "start_timeout": 1})
    with pytest.raises(bench.BenchError, match=r"no answer in 1 s.*start_timeout"):
        bench.run(write(TINY), devices="stuck")


@pytest.mark.skipif(not os.environ.get("BENCH_CAFFE_IMAGE"), reason="opt-in: set BENCH_CAFFE_IMAGE")
@pytest.mark.parametrize("over_ssh", [False, True])
def test_caffe_judges_from_a_real_container(over_ssh, request, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME")  # where Podman keeps a user's images
    tool, image, *options = shlex.split(os.environ["BENCH_CAFFE_IMAGE"])
    settings = {tool: image, "container_options": shlex.join(options), "cache": str(tmp_path)}
    add_device("caffe", settings | ({"ssh": "board"} if over_ssh and request.getfixturevalue("sshd") else {}))
    judged, timed = bench.run(write(TINY), devices=["cpu", "caffe"])
    assert (judged.accuracy.reference, judged.outcome) == ("caffe", "pass"), judged.warnings
    assert (timed.backend.version, timed.outcome) == ("1.0.0", "pass")
    assert bench.run(write(TINY), devices="caffe")[0].engine.sent_bytes == 0


@pytest.mark.skipif(not os.environ.get("BENCH_SLURM"), reason="opt-in: set BENCH_SLURM")
def test_a_workload_runs_through_real_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    with one_node(tmp_path) as ask:
        launch = "srun --unbuffered --ntasks=1"
        add_device("cluster", {"launch": launch, "python": sys.executable, "backend": "onnxruntime"})
        results = bench.run("squeezenet1.1", devices="cluster", batches=[1, 4])
        assert [result.outcome for result in results] == ["pass", "pass"]
        assert ask("squeue", "--states=all", "--format=%T") in ("COMPLETED", "COMPLETING")
