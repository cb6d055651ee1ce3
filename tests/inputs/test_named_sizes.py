"""--dim, --reference with an .npz file, and life without the extra for PyTorch."""

import csv
import subprocess
import sys

import numpy as np
import pytest

import bench
from bench.workloads.package import tagged
from tests.support.helpers import TINY, cli, write
from tests.support.tiny_onnx import noise, saved, text_net

DOUBLING = "g (float[batch,3] x) => (float[batch,3] y) { y = Add(x, x) }"


@pytest.mark.slow
def test_each_size_is_a_cell_that_tables_and_reports_show():
    done = cli("run", text_net(), write(TINY, "tiny.prototxt"), "--dim", "Sequence=4, 9", "--device", "cpu")
    results = bench.load_results()
    assert [r.workload.dims for r in results] == [{"sequence": 4}, {"sequence": 9}, None]
    assert results[1].workload.inputs == {"input_ids": [1, 9], "attention_mask": [1, 9]}
    assert "--dim sequence=9" in results[1].command and "--dim" not in results[2].command
    for text in (done.stdout, *(bench.report("results", name).read_text() for name in ("a.html", "a.md"))):
        assert "sequence=4" in text and "sequence=9" in text
    rows = csv.DictReader(bench.report("results", "a.csv").read_text().splitlines())
    assert sorted(row["dims"] for row in rows) == ["", "sequence=4", "sequence=9"]
    assert bench.run("net.onnx", dims={"sequence": [4, 9]}, devices="cpu", resume=True) == results[:2]


def test_the_file_s_own_names_and_a_resolution():
    assert bench.load_workload(text_net(), dims="seq_len=7").summary(2).inputs["input_ids"].shape == (2, 7)
    picture = saved("g (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Relu(x) }")
    for net in (picture, write(TINY)):
        (spec,) = bench.load_workload(net, dims={"resolution": 10}).summary().inputs.values()
        assert spec.shape == (1, 3, 10, 10)


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ("32", "has no name"),
        ("sequence=a", "whole numbers"),
        ("sequence=0", "1 or more"),
        (["sequence=4", "batch=2"], "--batch"),
        ("length=4", "--dim seq_len=SIZE"),
        ({"a": range(1, 20), "b": range(1, 20)}, "limit of 256"),
        ("sequence=999999999", "past the limit"),
    ],
)
def test_bad_sizes(dims, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.run(text_net(), dims=dims, devices="cpu", batches=3)


def test_a_file_of_expected_outputs_may_have_an_equals_sign_in_its_name():
    np.savez("in.npz", x=(x := noise(1, 3)))
    np.savez("lr=0.1.npz", y=2 * x)
    workload = bench.load_workload(saved(DOUBLING), inputs="in.npz", reference="lr=0.1.npz")
    assert np.array_equal(workload.outside.arrays["y"], 2 * x)


def test_expected_outputs_are_the_reference():
    np.savez("in.npz", x=(x := noise(3, 3)))
    np.savez("right.npz", 2 * x)
    np.savez("wrong.npz", y=2 * x[::-1])
    right = bench.run(
        saved(DOUBLING), inputs="in.npz", reference="right.npz", batches=[1, 3, 7], devices="cpu"
    )
    assert {(r.outcome, r.accuracy.reference) for r in right} == {("pass", "expected")}
    (wrong,) = bench.run("net.onnx", inputs="in.npz", reference="wrong.npz", devices="cpu", resume=True)
    assert wrong.outcome == "fail" and "--reference wrong.npz" in wrong.command
    found = bench.diagnose(
        bench.load_workload("net.onnx", inputs="in.npz", reference="wrong.npz"), device="cpu"
    )
    assert found.verdict == "fail" and "The file itself is wrong" in found.conclusion
    np.savez("short.npz", y=x[:2])
    for options, cause in (({}, "--inputs"), ({"inputs": "in.npz"}, "is 2×3")):
        with pytest.raises(bench.BenchError, match=cause):
            bench.load_workload("net.onnx", reference="short.npz", **options)


def test_only_onnx_runtime_against_itself_is_called_weak(fake_gpu):
    results = bench.run(saved(DOUBLING), devices=["cpu", fake_gpu()])
    assert [any("against itself" in warning for warning in r.warnings) for r in results] == [True, False]


@pytest.mark.slow
def test_without_the_extra_the_error_has_the_install_line_and_nothing_else_needs_it():
    program = "import sys; sys.modules['torch'] = None; from bench.cli import main; main()"
    for arguments, status in (
        (["list"], 0),
        (["run", saved(DOUBLING), "--device", "cpu"], 0),
        (["run", "vit-s"], 2),
    ):
        done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
        assert done.returncode == status and ("pip install 'archbench[torch]'" in done.stderr) == bool(status)


def test_the_modern_names_and_tags_do_not_displace_what_users_had():
    assert "vit-s" in tagged("modern") and "vit-s" not in tagged("~small") + tagged("classification")
    bench.add(bench.new(write(TINY), "vit-s"))
    assert bench.load_workload("VIT-S").frontend.format == "caffe"
    assert bench.load_workload(saved(DOUBLING, "swin-t.onnx")).name == "swin-t"
