import itertools
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.check.recorded import recorded_outputs
from bench.check.reference import open_caffe
from bench.check.verdict import TOLERANCES, judge
from bench.workloads.catalog import built_ins
from tests.support import nets
from tests.support.caffemodels import caffemodel
from tests.support.helpers import TINY, cli, write


def check(path, **options):
    (result,) = bench.run(path, **{"devices": "cpu"} | options)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("name", built_ins())
def test_recordings_are_what_live_caffe_gives(caffe_device, name):
    workload = bench.load_workload(name)
    with open_caffe() as caffe:
        caffe.build_program(workload.frontend.reference(4))
        live = caffe.infer(workload.inputs(4))
    recorded = recorded_outputs(workload, 4)
    assert recorded.keys() == live.keys()
    assert judge(recorded, live, "fp32").verdict == "pass"


@pytest.mark.parametrize("name", built_ins())
def test_recorded_rows_differ_enough_to_show_a_mix_up(name):
    rows = recorded_outputs(bench.load_workload(name), 4)
    for one, other in itertools.permutations(range(4), 2):
        pair = ({output: values[[row]] for output, values in rows.items()} for row in (one, other))
        assert judge(*pair, "fp16").error > 5 * TOLERANCES["fp16"]


def test_a_recording_serves_any_batch_size_logits_included():
    accuracy = check("squeezenet1.1", batches=6).accuracy
    assert (accuracy.verdict, accuracy.reference) == ("pass", "caffe-recorded")
    assert accuracy.outputs.keys() == {"prob", "pool10"}


def test_a_recording_is_not_used_for_another_size():
    assert check("squeezenet1.1", input_shapes="1x3x67x67").accuracy.reference == "onnxruntime"


@pytest.mark.slow
def test_a_package_can_be_recorded_until_its_definition_changes(caffe_device):
    write("", "mine/workload.toml")
    write(TINY, "mine/deploy.prototxt")
    assert cli("record", "mine").returncode == 0
    write("# a comment\r\n" + TINY, "mine/deploy.prototxt")
    assert check("mine").accuracy.reference == "caffe-recorded"
    write(TINY.replace("num_output: 5", "num_output: 6"), "mine/deploy.prototxt")
    assert check("mine").accuracy.reference == "caffe"
    Path("mine/reference.npz").write_bytes(b"damaged")
    assert "recording is damaged" in check("mine").reason


@pytest.mark.slow
def test_rows_that_depend_on_one_another_are_not_recorded(caffe_device):
    write("", "mine/workload.toml")
    write(nets.STOCK["batch-norm-own-statistics"], "mine/deploy.prototxt")
    assert "mix the items of a batch" in cli("record", "mine").stderr


def test_without_caffe_onnx_runtime_stands_in_and_says_so():
    result = check(write(TINY))
    assert (result.accuracy.verdict, result.accuracy.reference) == ("pass", "onnxruntime")
    assert "bench install-caffe" in result.warnings[0]


def test_a_layer_that_caffe_cannot_judge_is_named(caffe_device):
    result = check(write(nets.NOT_IN_CAFFE["pool-stochastic"]))
    assert result.accuracy.reference == "onnxruntime"
    assert 'Stock Caffe cannot run it: layer "out"' in result.warnings[0]


@pytest.mark.slow
def test_caffe_can_be_timed(caffe_device):
    result = check("squeezenet1.1", devices="caffe")
    assert (result.backend.name, result.accuracy.verdict) == ("caffe", "pass")
    assert result.timing.median_ms > 0


@pytest.mark.slow
@pytest.mark.parametrize("bias", [np.zeros(5), np.arange(5)])
def test_zero_weights_are_vacuous_whatever_the_biases(bias):
    stored = {"conv": [np.zeros((4, 3, 3, 3)), np.zeros(4)], "fc": [np.zeros((5, 144)), bias]}
    result = check(write(TINY), weights=write(caffemodel(stored), "zero.caffemodel"))
    assert (result.status, result.accuracy.verdict) == ("ok", "vacuous")
