import numpy as np
import pytest
from onnx import TensorProto

import bench
from bench.check.verdict import judge
from bench.precision import at_precision
from tests.support import nets
from tests.support.caffemodels import caffemodel
from tests.support.helpers import TINY, assert_holds, data, inputs_of, layer, load, run_onnx, write
from tests.support.onnx_nets import channels_last_decoder, save

NORMALIZED = (
    data(2, 1, 4, 4)
    + layer("Convolution", "convolution_param { num_output: 2 kernel_size: 1 bias_term: false }", top="conv")
    + layer("BatchNorm", "", "conv", "bn")
    + layer("Scale", "scale_param { bias_term: true }", "bn")
)


def operators(graph):
    return [node.op_type for node in graph.skeleton.graph.node]


def outputs(workload, precision=None):
    graph = workload.frontend.graph(None)
    return run_onnx((at_precision(graph, precision) if precision else graph).to_model(), inputs_of(workload))


def test_batch_norm_and_scale_fold_into_the_convolution():
    workload = load(NORMALIZED)
    assert operators(at_precision(workload.frontend.graph(None), "fp32")) == ["Conv"]
    assert_holds(outputs(workload, "fp32"), outputs(workload))


def test_a_convolution_that_another_layer_reads_is_left_alone():
    workload = load(NORMALIZED + layer("ReLU", "", "conv", "side"))
    assert_holds(outputs(workload, "fp32"), outputs(workload))


def test_a_variance_past_the_range_of_fp16_does_no_harm():
    stored = {
        "conv": [np.full((2, 1, 1, 1), 1e5)],
        "bn": [[0, 9], [1e10, 2e10], [1]],
        "out": [[1, 2], [0, 1]],
    }
    workload = load(NORMALIZED, write(caffemodel(stored), "w.caffemodel"))
    assert judge(outputs(workload, "fp16"), outputs(workload), "fp16").verdict == "pass"


def test_fp16_casts_only_at_the_edges_and_keeps_softmax_in_fp32():
    graph = at_precision(load(TINY).frontend.graph(None, logits=True), "fp16")
    assert operators(graph) == ["Cast", "Conv", "Relu", "Reshape", "Gemm", "Cast", "Softmax"]
    assert {array.dtype for array in graph.weights.values()} == {np.dtype(np.float16)}
    ports = (*graph.skeleton.graph.input, *graph.skeleton.graph.output)
    assert {port.type.tensor_type.elem_type for port in ports} == {TensorProto.FLOAT}


@pytest.mark.slow
@pytest.mark.parametrize("name", nets.ALL)
def test_every_layer_survives_fp16(name):
    workload = load(nets.ALL[name])
    indices = workload.summary().index_outputs
    judgement = judge(outputs(workload, "fp16"), outputs(workload), "fp16", index_outputs=indices)
    assert judgement.verdict != "fail", judgement.reason


def test_resize_keeps_its_scales_in_fp32():
    workload = bench.load_workload(save(channels_last_decoder((1, 5, 6, 3))))
    assert judge(outputs(workload, "fp16"), outputs(workload), "fp16").verdict == "pass"


def test_a_net_with_nothing_to_put_in_fp16_says_so(fake_gpu):
    (result,) = bench.run(write(nets.STOCK["softmax-axis-2"]), devices=fake_gpu(), precisions="fp16")
    assert any("leaves every layer" in warning for warning in result.warnings)
