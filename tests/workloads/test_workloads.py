import hashlib

import numpy as np
import pytest

import bench
from bench.inputs.seeding import uniform
from bench.workloads.catalog import packages
from bench.workloads.package import read_package
from tests.support.caffemodels import caffemodel
from tests.support.helpers import TINY, data, layer, load, run_onnx, write
from tests.support.onnx_nets import weights

PUBLISHED = {
    "alexnet": 60_965_224,
    "squeezenet1.0": 1_248_424,
    "squeezenet1.1": 1_235_496,
    "vgg16": 138_357_544,
    "resnet50": 25_610_269,
    "c3d": 17_444_965,
    "googlenet": 6_998_552,
    "vgg19": 143_667_240,
    "mobilenet": 4_253_891,
}


@pytest.mark.parametrize(("name", "count"), PUBLISHED.items())
def test_parameter_counts_are_the_published_ones(name, count):
    summary = bench.load_workload(name).summary()
    assert (summary.parameters, summary.warnings) == (count, [])
    manifest = read_package(packages()[name]).manifest
    assert manifest.citation and manifest.tags and manifest.preprocessing and manifest.published
    assert manifest.weights.url and (manifest.weights.checksum or name == "c3d")


def test_c3d_rounds_its_last_pooling_up():
    assert bench.load_workload("c3d").frontend.graph(1).weights["fc6:weights"].size == 8_388_608


def test_the_seeded_stream_is_frozen():
    assert hashlib.sha256(uniform("conv1/0", (1001,), 0.5).tobytes()).hexdigest()[:16] == "8c6b281e40a34e45"


def test_seeded_weights_keep_activations_in_range_through_depth():
    text = data(4, 32, 8, 8, name="x0")
    for depth in range(100):
        options = "convolution_param { num_output: 32 kernel_size: 3 pad: 1 }"
        text += layer("Convolution", options, f"x{depth}", f"c{depth}")
        text += layer("Eltwise", "", f"x{depth} c{depth}", f"s{depth}")
        text += layer("ReLU", "", f"s{depth}", f"x{depth + 1}")
    workload = load(text)
    assert 0.5 < np.std(run_onnx(workload.to_onnx(), workload.inputs(4))["x100"]) < 100


@pytest.mark.slow
def test_a_package_may_hold_its_weights():
    stored = {"conv": [weights(4, 3, 3, 3), weights(4)], "fc": [weights(5, 144), weights(5)]}
    write(caffemodel(stored), "mine/w.caffemodel")
    write(TINY, "mine/net.prototxt")
    write(
        '\ufeffName = "tiny"\r\ndefinition = "net.prototxt"\r\n[weights]\r\nfile = "w.caffemodel"',
        "mine/workload.toml",
    )
    (result,) = bench.run("mine", devices="cpu")
    assert (result.workload.name, result.workload.weights) == ("tiny", "w.caffemodel")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 9", "Upgrade bench"),
        ("tag = []", '"tag" is not a known key'),
        ('definition = "../net.prototxt"', "outside the package"),
        ('definition = "gone.prototxt"', "no such definition"),
        ('[preprocessing]\nchannels = "GBR"', '"preprocessing.channels" should be'),
    ],
)
def test_a_wrong_manifest_gives_its_cause(text, cause):
    write(text, "mine/workload.toml")
    with pytest.raises(bench.BenchError, match=cause):
        bench.load_workload("mine")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a/lenet.prototxt", "lenet"),
        ("lenet/deploy.prototxt", "lenet"),
        ("a/alexnet.prototxt", "a/alexnet.prototxt"),
    ],
)
def test_a_file_is_named_for_itself_but_never_as_a_built_in(path, name):
    assert bench.load_workload(write(TINY, path)).name == name
