"""The first release's files and interface keep working. That release wrote the files in v1/."""

import csv
import inspect
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import bench
from bench.cli import app
from bench.devices.config import load_devices
from bench.precision import at_precision
from bench.results.store import gather
from tests.support.classifiers import colour_set, shades

V1 = Path(__file__).with_name("v1")
INTERFACE = json.loads((V1 / "interface.json").read_text())


@pytest.fixture(autouse=True)
def their_folder(own_folders):
    shutil.copytree(V1, ".", dirs_exist_ok=True)
    colour_set("set", 6)


def is_within(old, new):
    """Whether every stored value is still there. Later releases may add fields."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.slow
def test_its_program_runs():
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_results_sweeps_and_diagnoses_open_whole():
    found = gather("stored", pytest.fail)
    for suffix, entries in (("json", found.results), ("sweep", found.sweeps), ("diagnosis", found.diagnoses)):
        files = [json.loads(path.read_text()) for path in sorted(Path("stored").glob(f"*.{suffix}"))]
        assert files and is_within(files, [entry.to_dict() for entry in entries])


def test_reports_keep_their_fields_and_columns():
    assert bench.load_results("report.json") == bench.load_results("stored")
    old, new = (
        json.loads(path.read_text()) for path in (V1 / "report.json", bench.report("stored", "a.json"))
    )
    assert is_within(old | {"bench_version": bench.__version__}, new)
    columns = next(csv.reader(bench.report("stored", "a.csv").read_text().splitlines()))
    assert columns[: len(INTERFACE["csv_columns"])] == INTERFACE["csv_columns"]


def test_devices_keep_their_settings():
    devices = {name: vars(device) for name, device in load_devices().items()}
    assert is_within(tomllib.loads(Path("devices.toml").read_text())["devices"], devices)


def test_an_archive_with_its_recording_and_scales_runs_as_the_same_package():
    bench.add("colours-1.bench.zip", name="added")
    flags = {"devices": "cpu", "precisions": "int8", "batches": 2, "calibration": "colours.scales"}
    (result,) = bench.run("added", **flags)
    stored = next(old for old in bench.load_results("stored") if old.precision == "int8")
    assert (result.outcome, result.accuracy.reference) == ("unchecked", "caffe-recorded")  # see CHANGELOG.md
    assert result.accuracy.error <= result.accuracy.tolerance
    assert bench.run("added", data=shades("more", 10), **flags)[0].outcome == "pass"
    assert result.workload.package == stored.workload.package
    assert result.workload.graph_sha256 == stored.workload.graph_sha256


def test_a_package_that_extends_a_built_in_loads():
    assert bench.load_workload("squeezed").summary().parameters == 1_235_496


def test_resume_knows_its_results():
    before = bench.load_results("stored")
    flags = {"precisions": "int8", "batches": 2, "calibration": "colours.scales", "effort": "quick"}
    assert bench.run("colours", devices="caffe", out="stored", resume=True)[0] in before
    # This cell is known too, but its pass was not earned on real items, so it is measured again.
    (again,) = bench.run("colours", devices="cpu", out="stored", resume=True, **flags)
    assert again.outcome == "unchecked" and again.cell_sha256 in {old.cell_sha256 for old in before}


@pytest.mark.parametrize("words", INTERFACE["flags"])
def test_each_command_keeps_its_flags(words):
    command = typer.main.get_command(app)
    for word in words.split():
        command = command.commands[word]
    assert set(INTERFACE["flags"][words]) <= {flag for option in command.params for flag in option.opts}


@pytest.mark.parametrize("name", INTERFACE["arguments"])
def test_each_function_keeps_its_arguments(name):
    assert set(INTERFACE["arguments"][name]) <= inspect.signature(getattr(bench, name)).parameters.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", INTERFACE["graphs"])
def test_the_built_in_graphs_hash_as_before(name):
    graph, hashes = bench.load_workload(name).frontend.graph(1, logits=True), INTERFACE["graphs"][name]
    assert {precision: at_precision(graph, precision).sha256() for precision in hashes} == hashes
