import importlib.util
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import onnx
import pytest

import bench
from bench.devices.config import add_device
from tests.support.helpers import ROOT, TINY, cli, write

pytestmark = pytest.mark.slow


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bench", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "report" in done.stdout
    assert not imported & {"numpy", "onnx", "onnxruntime", "jinja2"}


def test_run_covers_the_matrix_and_prints_json_alone():
    done = cli(
        "run", write(TINY), "--device", "CPU", "--fp32", "--fp16", "--batch", "1,3", "--json", "--out", "out"
    )
    results = json.loads(done.stdout)
    cells = [(r["batch"], r["precision"], r["status"], r["timing"]["median_ms"] is not None) for r in results]
    assert cells == [
        (b, *cell) for b in (1, 3) for cell in (("fp32", "ok", True), ("fp16", "unsupported", False))
    ]
    assert done.returncode == 0
    assert all(result["device"]["hardware"].startswith("CPU") for result in results)
    assert [result.to_dict() for result in bench.load_results("out")] == results
    assert cli("report", "out", "-o", "page.html").returncode == 0
    assert "unsupported" in Path("page.html").read_text(encoding="utf-8")


def test_a_failed_check_exits_with_1_and_names_stay_text(fake_gpu):
    done = cli("run", write(TINY, "[bold]:smile:.prototxt"), "--device", fake_gpu(fault="logits"))
    assert done.returncode == 1
    assert "failed: [bold]:smile: fp32 batch 1 on gpu: the check against onnxruntime failed" in done.stdout


def test_a_terminal_shows_progress():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "bench", "run", "squeezenet1.1", "--device", "cpu"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    assert b"1/1" in shown and b"on cpu: timing" in shown and b"Latency" in shown


def test_list_show_and_export():
    assert [entry["name"] for entry in json.loads(cli("list", "--json").stdout) if entry["default"]][
        -1
    ] == "c3d"
    assert "fpn-seg" in cli("list").stdout
    shown = json.loads(cli("show", "alexnet", "--json").stdout)
    assert (shown["inputs"], shown["outputs"]) == ({"data": [1, 3, 227, 227]}, {"prob": [1, 1000]})
    assert (shown["parameters"], shown["macs"]) == (60_965_224, 724_406_816)
    assert "96×55×55" in cli("show", "AlexNet").stdout
    assert cli("export", write(TINY), "-o", "net.onnx", "--batch", 2, "--weights", "seeded").returncode == 0
    assert onnx.load("net.onnx") == bench.load_workload("net.prototxt").to_onnx(2)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("run alexnt", 'Did you mean "alexnet"? `bench list`'),
        ("run alexnet --device tx3", "The devices are local, cpu"),
        ("run --device tx2 --fp16", "bench devices add tx2 --ssh USER@HOST"),
        ("run gone.prototxt", "gone.prototxt: no such file"),
        ("run net.prototxt --weights gone.caffemodel", "gone.caffemodel: no such weights file"),
        ("run w.caffemodel --weights net.prototxt", "swapped"),
        ("run alexnet vgg16 --weights w.caffemodel", "exactly one"),
        ("run net.prototxt --batch 0", "1 or more"),
        ("run net.prototxt --batch many", "--batch 1,8"),
        ("run net.prototxt --batch 999999999", "smaller batch"),
        ("run net.prototxt --effort huge", "quick, default, max"),
        ("run net.prototxt --input-shape big", "1x3x224x224"),
        ("run net.prototxt --out net.prototxt/results", "Change --out"),
        ("export net.prototxt -o net.prototxt", "another name"),
        ("report", "`bench run` writes results"),
        ("report . -o net.prototxt", ".html"),
    ],
)
def test_bad_input_exits_with_2_and_a_remedy(arguments, remedy):
    write(TINY)
    done = cli(*arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert remedy in done.stderr and len(done.stderr) < 400
    assert Path("net.prototxt").read_text() == TINY and not Path("results").exists()


@pytest.mark.skipif(importlib.util.find_spec("tensorrt") is not None, reason="TensorRT is installed")
def test_a_missing_tensorrt_gives_the_remedy():
    add_device("gpu", {"backend": "tensorrt"})
    done = cli("run", "alexnet", "--device", "gpu")
    assert done.returncode == 2 and "pip install tensorrt" in done.stderr
    assert cli("doctor", "--device", "gpu").returncode == 1


def test_doctor_tells_how_to_get_caffe():
    done = cli("doctor", "--device", "cpu")
    assert done.returncode == 0 and "bench install-caffe" in done.stdout


def test_the_wheel_works_outside_the_checkout(tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    subprocess.run([sys.executable, "-m", "zipfile", "-e", *tmp_path.glob("*.whl"), "site"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    where = subprocess.check_output(
        [sys.executable, "-c", "from bench.core.files import SHIPPED; print(SHIPPED)"], text=True
    )
    assert where.startswith(str(tmp_path))
    assert "caffe-recorded" in cli("run", "squeezenet1.1", "--device", "cpu").stdout
    assert cli("report").returncode == 0


def test_an_ascii_terminal_gets_its_tables(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "96?55?55" in cli("show", "alexnet").stdout
