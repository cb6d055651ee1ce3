"""Values from --input, --inputs, workload.toml and Python."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.inputs.given import as_entries, read_given
from tests.support.helpers import TINY, cli, write
from tests.support.onnx_nets import from_text

_TEXT = """(int64[batch,length] Ids, float[batch,1] gain) => (float[?,?] y) {
    rows = Gather(table, Ids)  y = Mul(rows, gain) }"""
IDS = np.arange(12).reshape(3, 4)


@pytest.fixture
def net():
    np.save("ids.npy", IDS)
    np.savez("both.npz", Ids=IDS, gain=np.ones((3, 1)))
    return from_text(_TEXT, "lookup.onnx", table=(50,))


def test_an_array_gives_the_open_sizes_and_the_batch(net):
    (result,) = bench.run(net, devices="cpu", inputs=["Ids=ids.npy", "gain=2"])
    assert (result.outcome, result.batch, result.workload.inputs["Ids"]) == ("pass", 3, [3, 4])
    assert result.workload.input_values == {"Ids": "from ids.npy", "gain": "2, as given"}
    workload = bench.load_workload(net, inputs={"Ids": IDS, "gain": "-1..1"})
    assert workload.inputs(5)["Ids"].tolist() == IDS[[0, 1, 2, 0, 1]].tolist()
    assert abs(workload.inputs(5)["gain"]).max() <= 1


@pytest.mark.slow
def test_the_recorded_command_repeats_the_cell(net):
    (first,) = bench.run(net, devices="cpu", inputs=[Path("both.npz"), "gain=0.5..2"], batches=2)
    assert "the first 2 of its 3 items" in first.workload.input_values["Ids"]
    assert cli(*shlex.split(first.command)[1:], "--resume").returncode == 0
    assert bench.load_results() == [first]


@pytest.mark.slow
def test_values_are_part_of_a_cell_s_identity(net):
    def run(gain):
        return bench.run(net, devices="cpu", inputs={"Ids": "ids.npy", "gain": gain}, resume=True)[0]

    first, same, other = run(1), run("1.0"), run(2)
    np.save("ids.npy", IDS + 1)
    assert first == same and len({result.cell_sha256 for result in (first, other, run(1))}) == 3
    with pytest.raises(bench.BenchError, match="No cell of BASE"):
        bench.compare(first, other)


@pytest.mark.parametrize(
    "text",
    [
        '[inputs]\nIds = "ids.npy"\ngain = 1.0',
        'inputs = ["ids=ids.npy", "GAIN = 1"]',
        'inputs = "both.npz"',
    ],
)
def test_a_package_keeps_its_values(net, text):
    write(f'name = "mine"\ndefinition = "lookup.onnx"\n{text}', "workload.toml")
    bench.add(str(bench.pack(".", "mine.zip")))
    write('extends = "mine"', "child/workload.toml")
    for name in ("ids.npy", "both.npz", "workload.toml"):
        Path(name).unlink()
    for package in ("mine", "child"):
        found = bench.load_workload(package).inputs(3)
        assert (found["Ids"].tolist(), found["gain"].tolist()) == (IDS.tolist(), [[1]] * 3)
    assert bench.load_workload("mine", inputs="gain=3").inputs(1)["gain"] == 3


@pytest.mark.slow
def test_new_writes_the_values_into_the_package(net):
    assert cli("new", net, "-o", "mine", "--input", "Ids=ids.npy", "--input", "gain=2..3").returncode == 0
    Path("ids.npy").unlink()
    assert bench.load_workload("mine").default_batch() == 3


@pytest.mark.slow
def test_a_caffe_net_takes_them_in_every_command(caffe_device):
    path, flag = write(TINY), ("--input", "0..255")
    (result,) = bench.run(path, devices="cpu", precisions="int8", inputs="0..255")
    assert (result.outcome, result.quantization.source) == ("pass", "inputs")
    assert "0 to 255" in cli("diagnose", path, "--device", "cpu", *flag).stderr
    assert cli("calibrate", path, "-o", "net.scales", *flag).returncode == 0
    assert bench.calibrate(path, "a.scales", inputs="0..255")[0].ranges["data"] > 240


def test_a_recording_of_noise_does_not_judge_other_values():
    (result,) = bench.run("squeezenet1.1", devices="cpu", inputs="data=-100..100")
    assert (result.outcome, result.accuracy.reference) == ("pass", "onnxruntime")


def test_one_fixed_value_is_not_taken_for_a_dead_net():
    assert bench.run(write(TINY), devices="cpu", inputs="0.5")[0].outcome == "pass"


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["idz=1"], 'no input "idz"'),
        (["5"], "say which input"),
        (["gain=fast"], "is not understood"),
        (["gain=nan"], "is not understood"),
        (["gain=3..1"], "runs downward"),
        (["gain=1", "gain=2"], "given twice"),
        (["gain=1e60"], "is float32"),
        (["Ids=0.5"], "whole numbers"),
        (["Ids=50"], "out of data bounds.*Check --input"),
        (["gain=ids.npy"], "are 3×4, but the input is 3×1"),
        (["gain=gone.npy"], "gone.npy: no such"),
        (["gain=cut.npy"], "not a whole NumPy file"),
        (["gain=objects.npy"], "not a whole NumPy file of plain numbers"),
        (["gain=both.npz"], "Give it to --inputs"),
    ],
)
def test_wrong_values_are_refused(net, entries, cause):
    write(Path("ids.npy").read_bytes()[:-9], "cut.npy")
    np.save("objects.npy", np.array([{}]))
    with pytest.raises(bench.BenchError, match=cause):
        bench.run(net, devices="cpu", inputs=entries, input_shapes="Ids=3x4")


@given(st.lists(st.floats(-1e30, 1e30) | st.integers(-(2**62), 2**62), min_size=1, max_size=2).map(sorted))
def test_a_spec_reads_back_as_it_is_recorded(ends):
    values = read_given([f"x={'..'.join(map(str, ends))}"])
    assert read_given(list(as_entries(values))) == values and values["x"].high == ends[-1]
