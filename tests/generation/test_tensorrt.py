"""Generation on the stand-ins for TensorRT and CUDA, and real builds by TensorRT-RTX."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from bench.agent.backends import tensorrt_builder as building
from bench.agent.backends.decoding import NEXT, PAST, POSITION, PROMPT
from bench.agent.backends.tensorrt_logs import make_logger
from bench.agent.wire import MAIN
from bench.converters.decoders.fixed_graphs import graphs_of
from bench.converters.table import convert
from bench.core.graph import Graph
from bench.frontends.onnx.counting import known_shapes
from bench.precision.targets import Target
from tests.support.generators import generated, planned, saved_generator
from tests.support.helpers import run_onnx, write

# Tests that have the same sizes and precision share an export.
LLAMA = {"precisions": "fp16", "batches": 3}
FAKE_INFERENCE_MS, FAKE_BANDWIDTH = 2, 5e10
TEXT = "A cache of a fixed size."


def llama():
    return saved_generator("llama", with_weights=True)


def converted():
    (cell,) = planned(llama(), prompt_tokens=9, new_tokens=8, **LLAMA)
    return convert(cell, Target(generates="tensorrt", lowers_to=17), lambda done, total: None)


@pytest.mark.parametrize(
    ("version", "cuda", "method"),
    [("8.6.0", "cuda-bindings", "cuda-events, graph replay"), ("8.2.1", "pycuda", "cuda-events")],
)
def test_a_decoder_passes_on_prompts_of_every_length(torch, fake_gpu, version, cuda, method):
    device = fake_gpu(version=version, cuda=cuda)
    result = generated(llama(), device, data=write(TEXT, "text.txt"), **LLAMA)
    assert result.outcome == "pass", result.reason
    assert result.accuracy.error < 0.005 and result.accuracy.data.items == len(TEXT) - 1
    assert result.timing.method == method
    # The prompt is one pass, and so is each step.
    figures = result.generation
    assert figures.first_token_ms == figures.token_ms["max"] == pytest.approx(FAKE_INFERENCE_MS, rel=1e-3)
    assert figures.bandwidth_bytes_per_second == FAKE_BANDWIDTH
    builds = list(map(json.loads, Path("builds.log").read_text().splitlines()))
    assert [build["flags"] for build in builds] == [["FP16", "OBEY_PRECISION_CONSTRAINTS"]] * 2


@pytest.mark.parametrize(("kind", "options", "fused"), [("llama", LLAMA, 2), ("t5", {"batches": 2}, 0)])
def test_a_step_s_attention_is_left_to_be_fused_only_with_one_mask(torch, kind, options, fused):
    """TensorRT 8.6 gave wrong logits otherwise."""
    (cell,) = planned(saved_generator(kind, with_weights=True), prompt_tokens=9, new_tokens=8, **options)
    step = graphs_of(cell, lambda done, total: None)[MAIN]
    makers, shapes, masks = (
        {node.output[0]: node for node in step.skeleton.graph.node},
        known_shapes(step),
        [],
    )
    for node in makers.values():
        source = makers.get(node.input[0])
        while source and source.op_type == "Cast":
            source = makers.get(source.input[0])
        if node.op_type == "MatMul" and source and source.op_type == "Softmax":
            while source.op_type != "Add":
                source = makers[source.input[0]]
            masks.append(shapes[source.input[1]][:-1])
    assert masks == [(1, 1, 1)] * fused


def test_an_encoder_decoder_passes_on_shorter_inputs_too(torch, fake_gpu):
    folder, options = saved_generator("t5", with_weights=True), {"data": write(TEXT, "text.txt")}
    result = generated(folder, fake_gpu(), batches=2, **options)
    assert result.outcome == "pass", result.reason
    assert result.accuracy.error < 1e-5 and result.generation.matching_tokens == 8
    assert result.accuracy.data.items == len(TEXT) - 1 and result.accuracy.metrics["kl"].value < 1e-9
    assert not result.engine.cached and generated(folder, "gpu", batches=2, **options).engine.cached


def change_constants(graph, is_wanted, change):
    for tensor in graph.skeleton.graph.initializer:
        if tensor.data_type == tensor.FLOAT16 and is_wanted(values := numpy_helper.to_array(tensor)):
            tensor.CopyFrom(numpy_helper.from_array(change(values), tensor.name))


def position_off_by_one(graphs):
    def has_angles(table):
        return table.shape == (9 + 8, 16)

    change_constants(graphs[MAIN], has_angles, lambda table: np.roll(table, -1, axis=0))


def stale_cache(graphs):
    """The step attends to its own token, but hands on the cache that it was given."""
    nodes = graphs[MAIN].skeleton.graph.node
    outputs = [name for node in nodes for name in node.output if name.startswith(NEXT + PAST)]
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [name + "~" if name in outputs else name for name in names]
    nodes.extend(helper.make_node("Identity", [name.removeprefix(NEXT)], [name]) for name in outputs)


def mask_shows_the_future(graphs):
    change_constants(graphs[PROMPT], lambda mask: mask.min() < -6e4, np.zeros_like)


@pytest.mark.parametrize("plant", [position_off_by_one, stale_cache, mask_shows_the_future])
def test_a_planted_fault_fails(torch, fake_gpu, monkeypatch, plant):
    from bench.converters.decoders import fixed_graphs

    def faulty(*arguments, honest=fixed_graphs.graphs_of):
        plant(graphs := honest(*arguments))
        return graphs

    monkeypatch.setattr(fixed_graphs, "graphs_of", faulty)
    result = generated(llama(), fake_gpu(), **LLAMA)
    assert result.outcome == result.accuracy.verdict == "fail" and "are off by" in result.reason


@pytest.mark.parametrize(
    ("device", "options", "reason"),
    [
        ({"version": "7.1.3"}, {}, "cannot generate tokens here"),
        ({"dla": 0, "env": "FAKE_DLA_CORES=2"}, {"precisions": "fp16"}, "cannot generate tokens here"),
        ({}, {"precisions": "int4"}, "cannot generate in int4"),
        ({}, {"options": {"input_layout": "hwc8"}}, "input_layout cannot apply"),
    ],
)
def test_what_cannot_work_is_unsupported(torch, fake_gpu, device, options, reason):
    result = generated(saved_generator("llama"), fake_gpu(**device), **options)
    assert result.outcome == "unsupported" and reason in result.reason


@pytest.mark.parametrize("has_tables", [True, False], ids=["short cache", "long cache"])
def test_tensorrt_rtx_builds_both_engines(torch, rtx, monkeypatch, has_tables):
    if not has_tables:
        monkeypatch.setattr("bench.converters.decoders.lookups.MOST_VALUES", 200)
    logger = make_logger(rtx)
    builder, ports = rtx.Builder(logger), {}
    for name, source in converted().engines.items():
        network, _parser = building.parse(rtx, logger, builder, b"".join(source.files.model))
        held = {layer.type for layer in building.layers_writing(rtx, network, source.fp32_tensors)}
        assert rtx.LayerType.REDUCE in held
        assert held.isdisjoint([rtx.LayerType.MATRIX_MULTIPLY, rtx.LayerType.SHUFFLE])
        config = building.configure(rtx, builder, "fp16", "quick", 2**30)
        config.num_compute_capabilities = 1
        config.set_compute_capability(rtx.ComputeCapability.SM89, 0)
        assert building.build_plan(logger, builder, network, config).nbytes
        ports[name] = {network.get_input(index).name for index in range(network.num_inputs)}
    assert ports[PROMPT] == {PROMPT} and {POSITION, PAST + "3"} <= ports[MAIN]


@pytest.mark.parametrize(
    ("most", "left"), [(12, {"Gather", "Reshape", "Mul"}), (11, {"Add", "Cast", "Sin", "Mul"})]
)
def test_a_table_replaces_what_depends_on_the_position_unless_it_is_too_large(monkeypatch, most, left):
    from bench.converters.decoders import lookups

    nodes = [
        helper.make_node("Neg", ["offsets"], ["negated"]),
        helper.make_node("Add", [POSITION, "negated"], ["distance"]),
        helper.make_node("Cast", ["distance"], ["angle"], to=TensorProto.FLOAT),
        helper.make_node("Sin", ["angle"], ["sine"]),
        helper.make_node("Mul", ["x", "sine"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [3]) for name in "xy")
    inputs = [x, helper.make_tensor_value_info(POSITION, TensorProto.INT32, [1])]
    offsets = numpy_helper.from_array(np.arange(3, dtype=np.int32), "offsets")
    whole = helper.make_graph(nodes, "step", inputs, [y], [offsets])
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    monkeypatch.setattr(lookups, "MOST_VALUES", most)
    graph = lookups.with_lookups(Graph.from_model(model), positions=4)
    assert {node.op_type for node in graph.skeleton.graph.node} == left
    found = run_onnx(graph.to_model(), {"x": np.float32([1, 2, 3]), POSITION: np.int32([3])})
    np.testing.assert_allclose(found["y"], [1, 2, 3] * np.sin([3, 2, 1]), rtol=1e-6)
