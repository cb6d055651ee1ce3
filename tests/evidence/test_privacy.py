"""What users share holds no home folder and no name of a data item."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.core.homes import recorded_command, with_homes, without_homes
from bench.devices.config import add_device
from bench.results.store import save_result
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import TINY, cli, write
from tests.support.lossy import run
from tests.support.results import changed

REPORTS = ("a.html", "a.md", "a.csv", "a.json")


@pytest.fixture
def home(monkeypatch, tmp_path):
    (folder := tmp_path / "alice smith").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


def shared_text(*patterns):
    files = [file for pattern in patterns for file in Path().glob(pattern)]
    assert len(files) >= len(patterns)
    return " ".join(file.read_text() for file in files)


@pytest.mark.slow
def test_nothing_that_is_shared_names_the_home_or_an_item_and_the_command_still_runs(home):
    colour_net(8, 8)
    for name in ("colours.prototxt", "colours.caffemodel"):
        shutil.move(name, home / name.replace("colours", "deploy"))
    colour_set(home / "set")
    write("junk", home / "set/patient_JohnDoe.png")
    listed = (home / "set/val.txt").read_text()
    write(f"{listed}patient_JohnDoe.png 1\npatient_JohnDoe.png 1\n", home / "set/val.txt")
    np.save(home / "mean.npy", np.zeros((3, 8, 8), "f4"))
    net = (home / "deploy.prototxt", "--weights", home / "deploy.caffemodel", "--device", "cpu")
    flags = ("--data", home / "set", "--mean", home / "mean.npy", "--size", "8")
    done = cli("run", *net, *flags, "--save-outputs", home / "outputs")
    assert done.returncode == 0 and "patient_JohnDoe.png" in done.stderr
    (result,) = bench.load_results()
    assert result.accuracy.data.unreadable_items == ["item 7 (not a picture)"]
    assert cli("diagnose", *net, *flags, "--out", "results", "--dump", "dump").returncode == 0
    bench.engine(result, "ship")
    write("{", home / "more/cut.json")
    for name in REPORTS:
        bench.report(["results", home / "more"], name, on_skip=lambda message: None)
    text = shared_text("results/*.json", "results/*.diagnosis", "dump/*.json", "ship/*.json", *REPORTS)
    assert "alice" not in text and "JohnDoe" not in text
    line = f"{shlex.quote(sys.executable)} -m {result.command}"
    assert subprocess.run(line, shell=True, cwd=home / "set", capture_output=True).returncode == 0


@pytest.mark.slow
def test_what_an_earlier_release_stored_is_cleaned_on_its_way_out(home):
    colour_set()
    net = colour_net(8, 8)
    result = run(net.pop("workloads"), "fp32", data="set", out="scratch", **net)
    warnings = [
        "1 of 8 items cannot be read, and are left out: patient_JohnDoe.png (not a picture).",
        "/home/bob/set/val.txt:9: patient_JohnDoe.png is listed twice, and is scored once.",
        '/Users/bob/val.txt:1: "patient JohnDoe 1" names no file that is there, and was taken for a title.',
    ]
    old = changed(
        result,
        command=f"bench run '{home}/net.prototxt' --data /home/bob/set",
        warnings=warnings,
        accuracy__data__unreadable_items=["patient_JohnDoe.png (not a picture)"],
    )
    reason = "the scores have NaN or infinity for 2 items, first patient_JohnDoe.png. To find the layer, go."
    for one in (old, changed(old, status="failed", reason=reason, batch=2)):
        file = save_result(one, Path("results"))
    assert "JohnDoe" in json.dumps(bench.load_results(file)[0].to_dict())
    bench.engine(old, "ship")
    for name in REPORTS:
        bench.report("results", name)
    text = shared_text("ship/*.json", *REPORTS)
    assert not any(word in text for word in ("alice", "bob", "JohnDoe"))
    assert bench.engine(old, "ship").manifest["command"] == "bench run '~/net.prototxt' --data ~/set"


def test_paths_are_shortened_and_names_that_look_like_paths_are_not(home, tmp_path):
    inside, outside = write("", home / "a=b/x.npy"), write("", tmp_path / "data/y.py")
    words = [
        "bench",
        "run",
        f"{outside}:build",
        "--input",
        f"x={inside}",
        f"--mean={inside}",
        "--output",
        "/bin",
    ]
    recorded = shlex.split(recorded_command(words))
    assert recorded[2:] == ["data/y.py:build", "--input", "x=~/a=b/x.npy", "--mean=~/a=b/x.npy", *words[-2:]]
    assert with_homes(recorded)[3:] == words[3:]


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("see /home/ubuntu/.cache/x.", "see ~/.cache/x."),
        ('File "/root/venv/a.py"', 'File "~/venv/a.py"'),
        ("the layer /level2/root/Conv, or https://host/home/page", None),
        ("/homework/a and /usr/lib", None),
    ],
)
def test_only_home_folders_are_replaced(text, clean):
    assert without_homes(text) == (clean or text)


@pytest.mark.slow
def test_onnx_runtime_keeps_no_record_to_report_on_the_host_or_a_device(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    add_device(
        "far", {"backend": "onnxruntime", "launch": "env -u ORT_DISABLE_TELEMETRY", "python": sys.executable}
    )
    command = [sys.executable, "-m", "bench", "run", write(TINY), "--int8", "--device", "far"]
    subprocess.run(command, check=True, capture_output=True)
    assert [folder.name for folder in (tmp_path / ".cache").iterdir()] == ["bench"]
