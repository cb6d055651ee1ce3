"""Different nets keep different names, and one net is known under any name."""

from pathlib import Path

import pytest

import bench
from bench.results.cells import cells_of
from tests.support import onnx_nets
from tests.support.helpers import TINY, cli, data, layer, write
from tests.support.onnx_nets import node


def net(path, factor=1):
    made = onnx_nets.model(
        [node("MatMul", ["x", "w"], ["y"])], {"x": [1, 4]}, {"w": factor * onnx_nets.weights(4, 4)}
    )
    return onnx_nets.save(made, write("", path))


@pytest.mark.parametrize("path", ["A/onnx/model.onnx", "A/models/1/model.onnx", "A/model.onnx", "B/A.onnx"])
def test_a_net_goes_by_the_part_of_its_path_that_tells(path):
    assert bench.load_workload(net(path)).name == "A"


def test_a_net_is_not_named_after_the_checkout_that_we_work_in():
    Path(".git").mkdir()
    assert bench.load_workload(net("model.onnx")).name == "model"


@pytest.mark.slow
def test_different_nets_of_one_name_are_kept_apart():
    paths = net("A/best.onnx"), net("B/best.onnx", 2)
    together = bench.run(paths, devices="cpu")
    assert [result.workload.name for result in together] == ["A/best.onnx", "B/best.onnx"]
    apart = cells_of(bench.run(path, devices="cpu")[0] for path in paths)
    assert len({cell.workload for cell in apart}) == 2


@pytest.mark.slow
def test_one_net_pairs_under_any_name():
    for job in ("job-1", "job-2"):
        bench.run([net(f"{job}/model.onnx"), net(f"{job}/other.onnx", 3)], devices="cpu", out=f"{job}/out")
    found = bench.compare("job-1/out", "job-2/out")
    assert [change.differences.get("Name") for change in found.changes] == [["job-1", "job-2"], None]


@pytest.mark.slow
def test_a_name_can_be_given():
    assert cli("run", write(TINY), "--device", "cpu", "--name", "my net").returncode == 0
    (result,) = bench.load_results()
    assert result.workload.name == "my net" and "'--name=my net'" in result.command
    for workloads, name in ((["alexnet", "vgg16"], "x"), ("alexnet", " ")):
        with pytest.raises(bench.BenchError, match="--name"):
            bench.run(workloads, name=name)


@pytest.mark.slow
def test_seeded_weights_past_the_limit_are_bad_input():
    huge = data(1, 2**16) + layer("InnerProduct", "inner_product_param { num_output: 10000 }")
    done = cli("run", write(huge), "--device", "cpu")
    assert done.returncode == 2 and "2 GiB" in done.stderr


@pytest.mark.parametrize("size", ["32", "[32]", '"32x32"', "[32, 32]"])
def test_one_number_stands_for_a_square_or_every_channel(size):
    write(TINY, "mine/deploy.prototxt")
    write(f'tags = "mine"\n[preprocessing]\nsize = {size}\nmean = 127.5\nstd = 2', "mine/workload.toml")
    recipe = bench.load_workload("mine").manifest.preprocessing
    assert (recipe.size, recipe.mean, recipe.std) == ((32, 32), (127.5,), (2,))


def test_a_reference_that_is_killed_blames_no_device(monkeypatch, fake_gpu):
    device = fake_gpu()
    monkeypatch.setattr("sys.executable", str(write("#!/bin/sh\nkill -9 $$", "python").absolute()))
    Path("python").chmod(0o755)
    (result,) = bench.run(net("a.onnx"), devices=device)
    assert result.outcome == "unchecked" and "ONNX Runtime did not start on the host" in str(result.warnings)
    assert '"reference"' not in str(result.warnings) and "devices.toml" not in str(result.warnings)
