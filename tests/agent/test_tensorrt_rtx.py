"""Real builds, with no GPU, by the strongly typed TensorRT-RTX."""

import onnx
import pytest

import bench
from bench.agent.backends import tensorrt_builder as building
from bench.agent.backends import tensorrt_settings
from bench.agent.backends.tensorrt_logs import make_logger
from bench.agent.errors import Failure
from bench.precision import at_precision
from bench.precision.float_attention import fp16_tensors
from bench.precision.half import kept_tensors
from bench.precision.targets import with_port_types
from bench.workloads.catalog import DEFAULT_SET
from tests.support import onnx_nets
from tests.support.encoders import encoder
from tests.support.helpers import TINY, data, layer, load, write
from tests.support.merging import merged, own_cases, shared_cases
from tests.support.quantizing import in_8_bits


def convolution(bottom, top, options, kind="Convolution"):
    return layer(kind, f"convolution_param {{ {options} }}", bottom, top)


def pooling(bottom, top, options, kind="Pooling"):
    return layer(kind, f"pooling_param {{ {options} }}", bottom, top)


def in_place(kind, blob):
    return layer(kind, "", blob, blob, f"{blob}/{kind}")


def head(bottom):
    return (
        layer("InnerProduct", "inner_product_param { num_output: 1024 }", bottom, "hidden")
        + in_place("ReLU", "hidden")
        + in_place("Dropout", "hidden")
        + layer("InnerProduct", "inner_product_param { num_output: 1000 }", "hidden", "logits")
        + layer("Softmax", "", "logits", "prob")
    )


# One of each structure of the built-in nets. Convolutions and inner products each hold about half of the
# weights, so an engine is small enough only if both are in its precision.
PICTURES = (
    data(1, 3, 99, 99)
    + convolution("data", "stem", "num_output: 32 kernel_size: 11 stride: 4")
    + in_place("ReLU", "stem")
    + layer("LRN", "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }", "stem", "norm")
    + pooling("norm", "pool", "pool: MAX kernel_size: 2 stride: 2")
    + convolution("pool", "grouped", "num_output: 64 kernel_size: 5 pad: 2 group: 2")
    + convolution("grouped", "depthwise", "num_output: 64 kernel_size: 3 pad: 1 group: 64 bias_term: false")
    + in_place("BatchNorm", "depthwise")
    + in_place("Scale", "depthwise")
    + in_place("ReLU", "depthwise")
    + convolution("depthwise", "down", "num_output: 64 kernel_size: 7 stride: 2 pad: 3")
    + convolution("down", "up", "num_output: 64 kernel_size: 4 stride: 2 pad: 1", "Deconvolution")
    + convolution("depthwise", "lateral", "num_output: 64 kernel_size: 1")
    + layer("Eltwise", "", "up lateral", "sum")
    + in_place("ReLU", "sum")
    + convolution("sum", "left", "num_output: 192 kernel_size: 1")
    + in_place("ReLU", "left")
    + pooling("sum", "right", "pool: MAX kernel_size: 3 stride: 1 pad: 1")
    + layer("Concat", "", "left right", "both")
    + pooling("both", "overlapped", "pool: MAX kernel_size: 3 stride: 2")
    + convolution("overlapped", "wide", "num_output: 512 kernel_size: 3 pad: 1")
    + pooling("wide", "window", "pool: AVE kernel_size: 5 stride: 1")
    + pooling("window", "mean", "pool: AVE global_pooling: true")
    + head("mean")
)
CUBE = "kernel_shape { dim: [3, 3, 3] } pad_shape { dim: [1, 1, 1] }"
CLIPS = (
    data(1, 3, 4, 6, 6)
    + convolution("data", "first", f"num_output: 256 {CUBE}", "NdConvolution")
    + in_place("ReLU", "first")
    + pooling("first", "pool", "kernel_shape { dim: [1, 2, 2] } stride_shape { dim: [1, 2, 2] }", "NdPooling")
    + convolution("pool", "second", f"num_output: 256 {CUBE}", "NdConvolution")
    + in_place("ReLU", "second")
    + pooling("second", "up", "kernel_shape { dim: [4, 2, 2] } stride_shape { dim: [4, 2, 2] }", "NdPooling")
    + head("up")
)
# The blocks of vit-s and swin-t. Swin's second block shifts its windows, and its second stage merges patches.
TRANSFORMERS = {
    "vit": "timm.models.VisionTransformer(img_size=32, embed_dim=384, depth=1, num_heads=6)",
    "swin": "timm.models.SwinTransformer(img_size=32, embed_dim=288, depths=(2, 1), "
    "num_heads=(9, 18), window_size=4)",
}


def build(rtx, model, precision):
    logger = make_logger(rtx)
    builder = rtx.Builder(logger)
    network, _parser = building.parse(rtx, logger, builder, model)
    config = building.configure(rtx, builder, precision, "quick", 2**30)
    config.num_compute_capabilities = 1
    config.set_compute_capability(rtx.ComputeCapability.SM89, 0)
    return building.build_plan(logger, builder, network, config)


def build_graph(rtx, graph, precision):
    return build(rtx, b"".join(at_precision(graph, precision).chunks()), precision)


def test_the_small_nets_have_every_kind_of_layer_that_the_built_in_ones_have():
    def kinds(workloads):
        return {one.type for workload in workloads for one in workload.summary().layers}

    built_in = map(bench.load_workload, [*DEFAULT_SET, "fpn-seg", "mobilenet", "googlenet"])
    assert kinds(built_in) <= kinds([load(PICTURES), load(CLIPS)])


@pytest.mark.parametrize("definition", [PICTURES, CLIPS], ids=["pictures", "clips"])
def test_each_precision_builds_and_holds_weights_of_its_size(rtx, definition):
    assert building.is_strongly_typed(rtx)
    workload = load(definition)
    graph, parameters = workload.frontend.graph(1, logits=True), workload.summary().parameters
    full, half = (build_graph(rtx, graph, precision).nbytes for precision in ("fp32", "fp16"))
    assert full - half > 1.5 * parameters
    for precision in ("int8", "fp8"):
        graph = in_8_bits(workload, "typed", precision, is_centred=precision == "int8")
        stays_in_fp16 = "NdConvolution" if precision == "fp8" else None
        halved = sum(one.parameters for one in workload.summary().layers if one.type != stays_in_fp16)
        assert half - build(rtx, b"".join(graph.chunks()), precision).nbytes > 0.6 * halved, precision


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_every_layer_builds(rtx, precision):
    assert build_graph(rtx, merged(list(own_cases())), precision).nbytes


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_shared_cases_build(rtx, shared, precision):
    assert build_graph(rtx, merged(list(shared_cases(shared))), precision).nbytes


def test_a_graph_that_it_cannot_read_gives_a_reason(rtx):
    with pytest.raises(Failure, match="could not read the graph"):
        build(rtx, b"not a graph", "fp32")


@pytest.mark.parametrize("model", TRANSFORMERS.values(), ids=TRANSFORMERS)
def test_transformers_build_in_8_bits_and_hold_smaller_weights(rtx, torch, model):
    source = f"import timm, torch\ndef build(): return {model}, (torch.zeros(1, 3, 32, 32),)"
    workload = bench.load_workload(f"{write(source, 'model.py')}:build")
    graph = in_8_bits(workload, "typed", rewrites=("attention",))
    size = build(rtx, b"".join(graph.chunks()), "int8").nbytes
    assert size < 2 * workload.summary().parameters  # fp16's weights alone would take this


def test_a_kept_inner_product_includes_its_matrix_layer(rtx):
    workload = load(TINY)
    graph = at_precision(workload.frontend.graph(1), "fp16", workload.nodes_of(["fc"], 1))
    logger = make_logger(rtx)
    builder = rtx.Builder(logger)
    network, _parser = building.parse(rtx, logger, builder, b"".join(graph.chunks()))
    kinds = {layer.type for layer in building.layers_writing(rtx, network, kept_tensors(graph))}
    assert rtx.LayerType.MATRIX_MULTIPLY in kinds and rtx.LayerType.CONVOLUTION not in kinds


def test_an_operator_that_it_lacks_gets_advice(rtx):
    net = onnx_nets.model([onnx_nets.node("Fancy", ["x"], ["y"])], {"x": [2, 3, 3]}, {})
    with pytest.raises(Failure, match="has no such operator"):
        build(rtx, net.SerializeToString(), "fp32")


@pytest.mark.parametrize("layout", ["hwc8", "chw2", "hwc"])
def test_types_layouts_and_the_other_settings_build(rtx, layout):
    chosen = {"input_type": "fp16", "output_type": "fp16", "input_layout": layout}
    chosen |= {"workspace": "64", "sparsity": "on", "aux_streams": "2"}
    graph = with_port_types(at_precision(load(TINY).frontend.graph(1, logits=True), "fp16"), chosen)
    logger = make_logger(rtx)
    builder = rtx.Builder(logger)
    network, _parser = building.parse(rtx, logger, builder, b"".join(graph.chunks()))
    config = building.configure(rtx, builder, "fp16", "quick", 2**30)
    config.num_compute_capabilities = 1
    config.set_compute_capability(rtx.ComputeCapability.SM89, 0)
    tensorrt_settings.apply(rtx, config, network, chosen)
    assert not tensorrt_settings.refusals(rtx)
    assert config.get_memory_pool_limit(rtx.MemoryPoolType.WORKSPACE) == 64 * 2**20
    assert config.get_flag(rtx.BuilderFlag.SPARSE_WEIGHTS) and config.max_aux_streams == 2
    assert {network.get_input(0).dtype, network.get_output(0).dtype} == {rtx.float16}
    assert network.get_input(0).allowed_formats == 1 << int(getattr(rtx.TensorFormat, layout.upper()))
    assert building.build_plan(logger, builder, network, config).nbytes


def test_the_layers_of_unfused_attention_are_found_in_the_parser_s_network(rtx):
    onnx.save(encoder(heads=4), "net.onnx")
    graph = in_8_bits(bench.load_workload("net.onnx"), spared=("q", "scores", "mixed", "o"))
    logger = make_logger(rtx)
    network, _parser = building.parse(rtx, logger, rtx.Builder(logger), b"".join(graph.chunks()))
    kinds = [layer.type for layer in building.layers_writing(rtx, network, fp16_tensors(graph))]
    assert kinds.count(rtx.LayerType.MATRIX_MULTIPLY) == 4 and rtx.LayerType.SOFTMAX in kinds
    assert rtx.LayerType.DEQUANTIZE not in kinds
