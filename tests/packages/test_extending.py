"""Packages that extend others, parameters, tags, and CK's packages."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.check.recorded import recorded_outputs
from bench.workloads.package import tagged
from tests.support.helpers import TINY, cli, write

BASE = """
tags = ["small"]
[parameters]
classes = 5
[preprocessing]
size = [8, 8]
mean_file = "mean.npy"
[published]
dataset = "d"
source = "s"
top1 = 50.5
"""


@pytest.fixture
def base():
    write(TINY.replace("num_output: 5", "num_output: $#Classes#$"), "base/deploy.prototxt")
    write(BASE, "base/workload.toml")
    np.save("base/mean.npy", np.ones((3, 8, 8), np.float32))


def child(text):
    write(text, "child/workload.toml")
    return bench.load_workload("child")


def test_a_child_overrides_key_by_key(base):
    own = 'extends = "../base"\nversion = 1.10\n[parameters]\nclasses = 7\n[preprocessing]\nchannels = "rgb"'
    net = child(own)
    assert (net.name, net.manifest.version, net.manifest.tags) == ("child", "1.10", ("small",))
    assert net.summary().outputs == {"prob": (1, 7)}
    assert (net.manifest.preprocessing.channels, net.manifest.preprocessing.size) == ("RGB", (8, 8))
    assert net.mean_image is not None and net.published is None
    assert child(own + "\nmean = [1, 2, 3]").mean_image is None


def test_a_child_s_own_definition_wins(base):
    write(TINY.replace("num_output: 5", "num_output: $#classes#$0"), "child/deploy.prototxt")
    assert child('extends = "../base"').summary().outputs == {"prob": (1, 50)}


def test_a_child_shares_a_recording_only_while_the_net_is_the_same():
    assert recorded_outputs(child('extends = "squeezenet1.1"'), 1)
    smaller = child('extends = "squeezenet1.1"\ninput_shapes = "1x3x67x67"')
    assert smaller.summary().inputs["data"].shape == (1, 3, 67, 67)
    assert recorded_outputs(smaller, 1) is None


def test_a_recording_is_not_used_for_louder_inputs():
    assert recorded_outputs(replace(bench.load_workload("squeezenet1.1"), loudness=40.0), 1) is None


@pytest.mark.parametrize(
    "flags", [{}, {"std": "2,2,2"}, {"mean": "1,2,3"}, {"mean": "mean.npy"}, {"size": "256"}], ids=str
)
def test_new_extends_a_package_with_what_its_flags_change(base, flags):
    np.save("mean.npy", np.zeros((3, 8, 8), np.float32))
    wanted = bench.load_workload("base", outputs="fc", preprocessing=flags)
    made = bench.load_workload(bench.new(wanted, "child"))
    assert not Path("child/deploy.prototxt").exists()
    assert made.sha256 == wanted.sha256 and np.array_equal(made.mean_image, wanted.mean_image)
    assert replace(made.manifest.preprocessing, mean_file="") == replace(
        wanted.manifest.preprocessing, mean_file=""
    )


def test_the_hash_follows_content_but_not_line_endings(base):
    def sha256():
        return bench.load_workload("base").package.sha256

    first, definition = sha256(), Path("base/deploy.prototxt")
    write("\ufeff" + definition.read_text().replace("\n", "\r\n"), definition)
    write(
        "# a note\r\n"
        + BASE.upper()
        .replace("SMALL", "small")
        .replace('"D"', '"d"')
        .replace('"S"', '"s"')
        .replace("MEAN.NPY", "mean.npy"),
        "base/workload.toml",
    )
    assert sha256() == first
    np.save("base/mean.npy", np.zeros((3, 8, 8), np.float32))
    assert sha256() != first


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('extends = "."', "circle"),
        ('extends = "resnet5"', 'Did you mean "resnet50"'),
        ('extends = "../base"\n[parameters]\nclases = 3', 'Did you mean "classes"'),
        ('extends = "../base"\ninput_shapes = ["big"]', 'workload.toml: input_shapes "big"'),
    ],
)
def test_a_wrong_child_gives_its_cause(base, text, cause):
    with pytest.raises(bench.BenchError, match=cause):
        child(text)


@pytest.mark.slow
def test_tags_select_as_in_ck():
    assert {"squeezenet1.0", "squeezenet1.1"} <= set(tagged("Small, imagenet")) - {"alexnet"}
    assert "alexnet" in tagged("imagenet,~small") and "squeezenet1.1" not in tagged("imagenet,~small")
    assert [w["name"] for w in json.loads(cli("list", "--tags", "small", "--json").stdout)] == tagged("small")
    assert 'Did you mean "small"' in cli("run", "--tags", "smal").stderr


@pytest.mark.slow
def test_the_three_ck_packages_install_and_run(shared, caffe_device):
    alexnet, squeezenet, resnet = bench.add(shared / "data/ck-packages")
    results = bench.run(tags="caffemodel", devices="cpu")
    assert [r.workload.name for r in results] == [alexnet.name, squeezenet.name, resnet.name]
    assert [(r.outcome, r.accuracy.reference) for r in results] == [("pass", "caffe")] * 3
    assert [r.workload.package.version for r in results] == ["bvlc-alexnet", "1.1", "fp32"]
    assert [r.workload.published and r.workload.published.top1 for r in results] == [56.8279, 58.388, None]
    assert bench.load_workload(resnet.name).mean_image.shape == (3, 224, 224)
    assert bench.load_workload(alexnet.name).manifest.weights.checksum.startswith("sha1:9116a64c")
    assert (squeezenet.folder / "LICENSE").is_file()


def test_a_ck_package_s_scripts_are_neither_run_nor_copied():
    write(TINY, "repo/package/net/deploy.prototxt")
    write(json.dumps({"process_script": "install", "tags": ["x"]}), "repo/package/net/.cm/meta.json")
    write("{}", "repo/package/library/.cm/meta.json")
    for script, text in (("install.sh", "touch {}"), ("custom.py", "open('{}', 'w')")):
        write(text.format(Path("ran").absolute()), f"repo/package/net/{script}").chmod(0o755)
    (one,) = bench.add("repo")
    assert sorted(path.name for path in one.folder.iterdir()) == ["deploy.prototxt", "workload.toml"]
    assert bench.run("net", devices="cpu")[0].outcome == "pass" and not Path("ran").exists()
