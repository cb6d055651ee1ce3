import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.calibration.planning import plan_calibration
from bench.check.verdict import judge
from bench.core.graph import Graph
from bench.core.options import QuantizationOptions
from bench.frontends.onnx.probe import Probe
from bench.precision import at_precision
from bench.precision.quantize import Scheme, quantized, quantized_nodes
from bench.precision.workarounds import with_planar_pooling
from tests.support import nets, onnx_nets
from tests.support.helpers import TINY, data, inputs_of, layer, load, run_onnx
from tests.support.quantizing import BLOCKS, conv, in_8_bits


def quantized_inputs(graph):
    """For each node of the net, which of its variable inputs come from a DQ."""
    nodes = graph.skeleton.graph.node
    unpacked = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    sizes = {"Add": 2, "Concat": 2}
    return {
        node.name: [name in unpacked for name in node.input[: sizes.get(node.op_type, 1)]]
        for node in nodes
        if "uantize" not in node.op_type
    }


def scale_of(graph, name, position=0):
    nodes = graph.skeleton.graph.node
    source = next(node for node in nodes if node.name == name).input[position]
    return graph.weights[next(node for node in nodes if node.output[0] == source).input[1]]


def test_adds_pooling_and_concatenation_stay_in_int8():
    graph = in_8_bits(load(BLOCKS))
    found = quantized_inputs(graph)
    assert found["sum"] == [True, False]  # the skip, and not the convolution that the add is fused into
    assert (found["pool"], found["both"], found["mean"]) == ([True], [True, True], [True])
    assert found["prob"] == [False] and len(quantized_nodes(graph)) == 6
    assert scale_of(graph, "both", 0) == scale_of(graph, "both", 1) == scale_of(graph, "mean")
    assert scale_of(graph, "pool") == scale_of(graph, "branch") == scale_of(graph, "sum")
    assert quantized_inputs(in_8_bits(load(BLOCKS), "cpu"))["sum"] == [True, True]


def test_weights_have_a_scale_for_each_output_channel():
    upward = "convolution_param { num_output: 7 kernel_size: 4 stride: 2 }"
    text = data(1, 4, 6, 6) + conv("a", "data", 5) + layer("Deconvolution", upward, "a", "up")
    workload = load(text)
    graph, kernels = in_8_bits(workload), list(workload.frontend.graph(None).weights.values())
    np.testing.assert_allclose(scale_of(graph, "a", 1) * 127, abs(kernels[0]).max((1, 2, 3)), rtol=1e-6)
    np.testing.assert_allclose(scale_of(graph, "up", 1) * 127, abs(kernels[2]).max((0, 2, 3)), rtol=1e-6)


def test_a_layer_that_is_left_out_reads_nothing_rounded():
    found = quantized_inputs(in_8_bits(load(BLOCKS), skipped=["branch", "fc:2"]))
    assert found["branch"] == found["pool"] == found["mean"] == [False] and found["both"] == [False, False]


@pytest.mark.slow
def test_tensorrt_gets_no_convolution_that_it_could_not_write_floats_from():
    assert [name.split(":")[0] for name in quantized_nodes(in_8_bits(bench.load_workload("alexnet")))] == [
        *("conv3", "conv4", "conv5", "fc6", "fc7", "fc8")
    ]


def test_strong_typing_gets_the_rest_in_fp16():
    graph = in_8_bits(load(BLOCKS), "typed")
    onnx.checker.check_model(graph.to_model(), full_check=True)
    types = graph.inferred_types()
    for node in graph.skeleton.graph.node:
        if node.op_type in ("Conv", "Gemm", "Add", "Relu", "DequantizeLinear"):
            assert types[node.output[0]].elem_type == onnx.TensorProto.FLOAT16, node.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "target"), [("int8", "flags"), ("int8", "typed"), ("int8", "cpu"), ("fp8", "typed")]
)
def test_every_layer_gives_a_valid_graph_that_is_near_the_exact_one(precision, target):
    done = 0
    for name, text in {"blocks": BLOCKS, **nets.ALL}.items():
        workload = load(text)
        graph = in_8_bits(workload, target, precision, batch=workload.summary().batch)
        onnx.checker.check_model(graph.to_model(), full_check=True)
        if quantized_nodes(graph):
            inputs, done = inputs_of(workload), done + 1
            wanted = run_onnx(workload.to_onnx(), inputs)
            assert (
                judge(Probe(graph, False).run(inputs), wanted, precision, tolerance=0.12).verdict == "pass"
            ), name
    assert done > 3


@pytest.mark.slow
@pytest.mark.parametrize("opset", [9, 11, 17])
def test_an_onnx_file_is_raised_to_the_opset_that_it_needs(opset):
    net = onnx_nets.classifier()
    net.opset_import[0].version = opset
    net.graph.node[4].input.append("bias")
    net.graph.initializer.append(onnx.numpy_helper.from_array(onnx_nets.weights(5), "bias"))
    path = onnx_nets.save(net)
    (result,) = bench.run(path, devices="cpu", precisions="int8", calibration=onnx_nets.items_for(path))
    assert (result.outcome, result.quantization.quantized_layers) == ("pass", 2), result.reason


def test_a_file_that_is_already_quantised_runs_as_written():
    path = onnx_nets.save(in_8_bits(load(TINY), batch=1).to_model())
    (result,) = bench.run(path, devices="cpu", precisions="int8")
    assert (result.outcome, result.quantization.quantized_layers) == ("pass", 2), result.reason


def test_a_channel_of_tiny_weights_keeps_its_bias_on_the_cpu():
    kernel = onnx_nets.weights(4, 3, 1, 1) * np.float32([1, 1e-9, 0, 1]).reshape(-1, 1, 1, 1)
    nodes = [onnx_nets.node("Conv", ["x", "w", "b"], ["c"]), onnx_nets.node("Neg", ["c"], ["y"])]
    net = onnx_nets.model(nodes, {"x": ["N", 3, 8, 8]}, {"w": kernel, "b": np.float32([9, 9, -9, -9])})
    path = onnx_nets.save(net)
    (result,) = bench.run(path, devices="cpu", precisions="int8", calibration=onnx_nets.items_for(path))
    assert result.outcome == "pass" and result.accuracy.error < 0.01


def test_a_tensor_with_no_range_is_left_in_floats():
    workload = load(TINY)
    ranges = plan_calibration(workload, QuantizationOptions()).scales("int8", print).ranges
    graph = at_precision(workload.frontend.graph(1), "int8")
    assert quantized_nodes(quantized(graph, Scheme("int8", "flags", {"data": ranges["data"]}))) == ["conv"]


@settings(max_examples=40)
@given(st.randoms(use_true_random=False))
def test_planar_pooling_is_exact(random):
    kernel, strides = ([random.randint(1, 3) for _ in range(3)] for _ in range(2))
    pads = [random.randrange(size) for size in kernel * 2]
    shape = [2, 3, *(random.randint(3, 6) for _ in range(3))]
    pool = onnx_nets.node("MaxPool", ["x"], ["p"], kernel_shape=kernel, strides=strides, pads=pads)
    net = onnx_nets.model([pool, onnx_nets.node("Neg", ["p"], ["y"])], {"x": shape}, {})
    net.ir_version = 7
    graph, inputs = Graph.from_model(net), {"x": onnx_nets.weights(*shape)}
    planar = with_planar_pooling(graph)
    assert "Reshape" in [node.op_type for node in planar.skeleton.graph.node]
    np.testing.assert_array_equal(Probe(planar).run(inputs)["y"], Probe(graph).run(inputs)["y"])
