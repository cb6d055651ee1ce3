"""Each layer's arithmetic, against real Caffe and against sums done by hand."""

import numpy as np
import pytest

import bench
from bench.check.reference import open_caffe
from bench.frontends.base import NoProgram
from tests.support import nets
from tests.support.caffemodels import caffemodel
from tests.support.helpers import assert_holds, data, inputs_of, layer, load, run_onnx, write


@pytest.mark.slow
@pytest.mark.parametrize("name", nets.STOCK)
def test_stock_layers_match_live_caffe(live_caffe, tmp_path, name):
    inputs = inputs_of(load(nets.STOCK[name]))
    expected = live_caffe.run(tmp_path, inputs)
    assert expected, (tmp_path / "caffe.log").read_text()
    workload = bench.load_workload("net.prototxt", "weights.caffemodel")
    for opset in (11, 13):
        assert_holds(run_onnx(workload.to_onnx(opset=opset), inputs), expected)


@pytest.mark.slow
def test_every_net_gives_the_same_when_written_as_stock_caffe(caffe_device, subtests):
    with open_caffe() as caffe:
        for name, text in (nets.STOCK | nets.FORKS).items():
            with subtests.test(name):
                workload = load(text)
                inputs = inputs_of(workload)
                caffe.build_program(workload.frontend.reference(None))
                model = workload.frontend.graph(None, logits=True).to_model()
                assert_holds(run_onnx(model, inputs), caffe.infer(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", nets.ALL)
def test_shapes_and_both_opsets_agree(name):
    workload = load(nets.ALL[name])
    old, new = (run_onnx(workload.to_onnx(opset=opset), inputs_of(workload)) for opset in (11, 13))
    assert {blob: values.shape for blob, values in new.items()} == workload.summary().outputs
    assert_holds(old, new)


@pytest.mark.parametrize("name", nets.NOT_IN_CAFFE)
def test_what_stock_caffe_cannot_compute_is_named(name):
    with pytest.raises(NoProgram, match=r'layer "out" \(\w+, line \d\)'):
        load(nets.NOT_IN_CAFFE[name]).frontend.reference(None)


def compute(kind, options, values, weights=None):
    values = np.float32(values)
    path = write(caffemodel({"out": weights}), "w.caffemodel") if weights else None
    return run_onnx(load(data(*values.shape) + layer(kind, options), path).to_onnx(), {"data": values})["out"]


ROW = [[[[1, 2, 3, 4, 5]]]]


@pytest.mark.parametrize(
    ("kind", "options", "values", "expected"),
    [
        ("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", ROW, [2, 4, 5]),
        ("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", ROW, [1.5, 3.5, 5]),
        ("Pooling", "pooling_param { kernel_h: 1 kernel_w: 2 stride: 2 ceil_mode: false }", ROW, [2, 4]),
        ("Pooling", "pooling_param { kernel_size: 1 stride: 3 }", ROW, [1, 4, np.finfo("f4").min]),
        ("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }", ROW, [5 / 3, 25 / 7, 5]),
        ("Interp", "interp_param { zoom_factor: 2 }", [[[[0, 2, 6]]]], [0, 1, 2, 4, 6]),
        ("ShuffleChannel", "shuffle_channel_param { group: 2 }", [[0, 1, 2, 3, 4, 5]], [0, 3, 1, 4, 2, 5]),
        ("Permute", "permute_param { order: [0, 2] }", [[[1, 2, 3], [4, 5, 6]]], [1, 4, 2, 5, 3, 6]),
        ("ReLU6", "", [[-1, 3, 7]], [0, 3, 6]),
    ],
)
def test_worked_examples(kind, options, values, expected):
    np.testing.assert_allclose(compute(kind, options, values).ravel(), expected, rtol=1e-6)


def test_normalize_scales_each_position_to_unit_length():
    options = "norm_param { across_spatial: false channel_shared: false }"
    result = compute("Normalize", options, [[[[3, 0]], [[4, 2]]]], weights=[[10, 20]])
    np.testing.assert_allclose(result.ravel(), [6, 0, 16, 20], rtol=1e-6)


def test_prior_boxes_come_in_ssd_order():
    options = "prior_box_param { min_size: 4.9 max_size: 9 aspect_ratio: 4 variance: [0.1, 0.1, 0.2, 0.2] }"
    text = data(1, 1, 1, 2) + data(1, 3, 10, 20, name="image") + layer("PriorBox", options, "data image")
    workload = load(text)
    boxes, variances = run_onnx(workload.to_onnx(), inputs_of(workload))["out"].reshape(2, 2, 4, 4)
    first = np.array([[3, 3, 7, 7], [2, 2, 8, 8], [1, 4, 9, 6], [4, 1, 6, 9]])
    np.testing.assert_allclose(boxes * [20, 10, 20, 10], [first, np.add(first, [10, 0, 10, 0])], atol=1e-5)
    np.testing.assert_allclose(variances, np.broadcast_to([0.1, 0.1, 0.2, 0.2], (2, 4, 4)))


def test_a_blob_that_is_input_and_output_gets_a_suffix():
    model = load(data(1, 2) + layer("ReLU", top="data", name="relu")).to_onnx()
    assert run_onnx(model, {"data": np.float32([[-1, 2]])})["data_out"].tolist() == [[0, 2]]


@pytest.mark.slow
def test_time_is_not_taken_for_the_batch(caffe_device):
    workload = load(nets.STOCK["lstm"])
    with pytest.raises(bench.BenchError, match="is time, not the batch"):
        workload.to_onnx(batch=1)
    results = bench.run(workload, devices=["cpu", "caffe"])
    assert [(result.batch, result.accuracy.verdict) for result in results] == [(5, "pass")] * 2
