"""Generation on OpenVINO. Few models are used, since each export takes seconds."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import bench
from tests.support.generators import generated, saved_generator

CONVERTER = "bench.converters.decoders.openvino_graphs"
# A user's own program, which also says what OpenVINO made of the engine.
PROGRAM = """
import collections, json, sys
sys.modules["openvino.tools.ovc"] = None
import numpy as np, openvino

engine = openvino.Core().import_model(open("out/net.blob", "rb").read(), "CPU", json.loads(sys.argv[1]))
request, fed, tokens = engine.create_infer_request(), np.arange(9)[None], []
for _ in range(8):
    fed = request.infer({"input_ids": fed, "beam_idx": np.int32([0])})["logits"].argmax(axis=1)[:, None]
    tokens.append(fed.item())
layers, weights = collections.Counter(), set()
for node in engine.get_runtime_model().get_ops():
    kind = node.get_rt_info()["layerType"].astype(str)
    layers[kind] += 1
    if kind == "FullyConnected":
        weights.add(node.input(1).get_element_type().get_type_name())
cache = {state.state.element_type.get_type_name() for state in request.query_state()}
cache.add(engine.get_property("KV_CACHE_PRECISION").get_type_name())
print(json.dumps({"tokens": tokens, "layers": layers, "weights": list(weights), "cache": list(cache)}))
"""


def handed_over(result):
    needs = bench.engine(result, "out", force=True).manifest["needs"]
    onnx.checker.check_model("out/net.onnx", full_check=True)
    command = [sys.executable, "-c", PROGRAM, json.dumps(needs["load_options"])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=120).stdout)


@pytest.mark.parametrize(("kind", "batch"), [("mistral", 5), ("gpt2", 1), ("t5", 3)])
def test_it_writes_the_tokens_of_the_library_s_generate(torch, openvino, kind, batch):
    result = generated(saved_generator(kind), "openvino", batches=batch)
    assert result.outcome == "pass" and result.accuracy.error < 1e-5
    assert result.generation.matching_tokens == result.generation.new_tokens == 8


def test_the_engine_is_fused_and_generates_in_a_user_s_own_program(torch, openvino):
    folder = saved_generator("mistral")
    found = handed_over(generated(folder, "openvino"))
    generator = bench.load_workload(folder).generator
    assert found["tokens"] == generator.greedy(generator.prompt(np.arange(9)[None]), 8)[0].tolist()
    assert found["weights"] == found["cache"] == ["f32"]
    fused = {
        kind: found["layers"].get(kind) for kind in ("ScaledDotProductAttention", "RoPE", "RMS", "Softmax")
    }
    assert fused == {"ScaledDotProductAttention": 2, "RoPE": 4, "RMS": 5, "Softmax": None}


@pytest.mark.parametrize(
    ("precision", "scheme", "group_size", "kernel"),
    [
        ("int8", "nearest-symmetric", 64, "i8"),
        ("int4", "nearest", 16, "u4"),
        ("int4", "nearest-symmetric", 32, "i4"),
    ],
)
def test_its_kernels_compute_with_the_very_integers(
    torch, openvino, monkeypatch, precision, scheme, group_size, kernel
):
    from bench.converters.decoders import openvino_weights, quantizing
    from bench.precision.weights import quantized_matrix

    def rounding_the_reference_too(weights, generator):
        weights, model = quantizing.with_common_rows(weights, generator), generator.model
        table = quantized_matrix(model.get_input_embeddings().weight.data, openvino_weights._TABLE_GRID)
        for path, matrix in {**weights.layers, "model.embed_tokens": table}.items():
            model.get_submodule(path).weight.data = torch.from_numpy(matrix.dequantized())
        for rows in weights.common_rows.values():
            model.lm_head.weight.data[: len(rows.scales)] = torch.from_numpy(rows.dequantized())
        return weights

    monkeypatch.setattr(f"{CONVERTER}.with_common_rows", rounding_the_reference_too)
    options = [f"scheme={scheme}", f"group_size={group_size}"]
    result = generated(
        saved_generator("mistral"), "openvino", precisions=precision, options=options, batches=2
    )
    assert result.accuracy.verdict == "pass" and result.accuracy.error < 1e-5
    assert (result.quantization.method, result.quantization.group_size) == (scheme, group_size)
    assert set(handed_over(result)["weights"]) == {kernel, "i8"}  # the head's first rows have 8 bits


def planted(graph, fault):
    nodes, constants = [], {"zero": [0], "two": [2], "prompt": [9]}

    def add(kind, inputs, output):
        nodes.append(helper.make_node(kind, inputs, [output]))
        return output

    for node in graph.skeleton.graph.node:
        if fault == "position" and node.op_type == "Mul" and node.input[1].endswith("inv_freq"):
            # Only after the prompt, since a rotary embedding cannot tell a shift of every position.
            is_later = add("Sign", [add("ReduceMin", [node.input[0]], "first")], "is_later")
            node.input[0] = add("Add", [node.input[0], is_later], "late")
        if fault == "mask" and node.op_type == "Attention":
            del node.input[3]
        nodes.append(node)
    if fault == "cache":  # it keeps the prompt, and forgets each later token
        for name in [port.name for port in graph.skeleton.graph.output[1:]]:
            for node in nodes:
                for names in (node.input, node.output):
                    names[:] = [f"whole {own}" if own == name else own for own in names]
            add("Slice", [f"whole {name}", "zero", "prompt", "two"], name)
    return graph.rewritten(
        nodes, {**graph.weights, **{name: np.array(own) for name, own in constants.items()}}
    )


@pytest.mark.parametrize("fault", ["position", "cache", "mask"])
def test_a_planted_fault_fails(torch, openvino, monkeypatch, fault):
    from bench.converters.decoders.openvino_graphs import _standard

    monkeypatch.setattr(f"{CONVERTER}._standard", lambda graph: planted(_standard(graph), fault))
    result = generated(saved_generator("mistral"), "openvino")
    assert result.outcome == "fail" and "the logits for token" in result.reason
    assert not result.generation
