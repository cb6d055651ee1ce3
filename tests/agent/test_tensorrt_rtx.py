"""Real builds, with no GPU, by the strongly typed TensorRT-RTX."""

import pytest

import bench
from bench.agent.backends import tensorrt_builder as building
from bench.agent.backends import tensorrt_settings
from bench.agent.backends.tensorrt_logs import make_logger
from bench.agent.errors import Failure
from bench.precision import at_precision
from bench.precision.keep import kept_tensors
from bench.precision.ports import with_port_types
from bench.workloads.catalog import DEFAULT_SET
from tests.support import onnx_nets
from tests.support.helpers import TINY, load
from tests.support.merging import merged, own_cases, shared_cases
from tests.support.quantizing import in_8_bits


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


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DEFAULT_SET, "fpn-seg", "mobilenet", "googlenet"])
def test_built_ins_build_and_fp16_holds_smaller_weights(rtx, name):
    assert building.is_strongly_typed(rtx)
    workload = bench.load_workload(name)
    graph = workload.frontend.graph(1, logits=True)
    full, half = (build_graph(rtx, graph, precision).nbytes for precision in ("fp32", "fp16"))
    assert full - half > 1.5 * workload.summary().parameters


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


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["resnet50", "c3d", "alexnet", "fpn-seg", "googlenet"])
def test_8_bits_build_and_hold_smaller_weights(rtx, name, precision):
    workload = bench.load_workload(name)
    graph = in_8_bits(workload, "typed", precision, is_centred=precision == "int8")
    size = build(rtx, b"".join(graph.chunks()), precision).nbytes
    assert size < 1.4 * workload.summary().parameters + 8e6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit-s", "swin-t"])
def test_transformers_build_in_8_bits_and_hold_smaller_weights(rtx, torch, name):
    workload = bench.load_workload(name)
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
