"""Attention that TensorRT cannot fuse in INT8 is left unquantised, and is then held in fp16."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import bench
from bench.core.graph import Graph
from bench.precision.float_attention import fp16_tensors, unfused_attention
from bench.precision.half import with_kept
from bench.precision.quantize import quantized_nodes
from tests.support.encoders import encoder
from tests.support.helpers import cli
from tests.support.quantizing import WITH_INT8, in_8_bits
from tests.support.tiny_onnx import noise

BLOCK = {"q", "scores", "mixed", "o"}
CAUSAL = np.triu(np.full((6, 6), -1e4), 1)


def saved(**sizes):
    onnx.save(encoder(**sizes), "net.onnx")
    return "net.onnx"


@pytest.mark.parametrize(
    ("sizes", "is_fused"),
    [
        ({}, True),
        ({"heads": 1, "tokens": 512}, True),
        ({"mask": np.zeros((6, 6))}, True),
        ({"mask": CAUSAL}, False),
        ({"heads": 4}, False),
        ({"tokens": 513}, False),
    ],
)
def test_a_mask_a_head_s_size_or_a_length_keeps_the_whole_block_out(sizes, is_fused):
    assert unfused_attention(Graph.from_model(encoder(**sizes))) == (set() if is_fused else BLOCK)


def test_the_block_is_held_in_fp16_up_to_its_skip_connection_and_is_not_smoothed():
    graph = in_8_bits(bench.load_workload(saved(mask=CAUSAL)), spared=tuple(BLOCK), is_smoothed=True)
    assert quantized_nodes(graph) == ["up", "down"]
    glue = {"parts", "heads", "keys", "masked", "shares", "turned", "context"}
    assert set(fp16_tensors(graph)) == BLOCK | glue
    assert not [node for node in graph.skeleton.graph.node if "n:smoothed" in node.output]
    assert "o" not in fp16_tensors(with_kept(graph, {"o"}))


def test_a_layer_that_the_user_leaves_out_is_held_in_fp16_unless_its_weights_do_not_fit():
    workload = bench.load_workload(saved())
    assert fp16_tensors(in_8_bits(workload)) == []
    graph = in_8_bits(workload, skipped={"down"})
    assert fp16_tensors(graph) == ["down"]
    huge = {**graph.weights, "narrow": graph.weights["narrow"] * 1e7}
    assert fp16_tensors(graph.rewritten(graph.skeleton.graph.node, huge)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("version", "is_held"), [("8.6.1", True), ("11.0.0", False)])
def test_only_a_weakly_typed_tensorrt_is_told_and_an_exported_file_needs_no_telling(
    fake_gpu, version, is_held
):
    gpu, net = fake_gpu(version=version, env=WITH_INT8), saved(mask=CAUSAL)
    np.savez("items.npz", x=noise(20, 6, 32))
    done = cli("run", net, "--device", gpu, "--int8", "--calibration", "items.npz")
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("cannot fuse in INT8" in " ".join(done.stdout.split())) == is_held
    (build,) = map(json.loads, Path("builds.log").read_text().splitlines())
    assert ("OBEY_PRECISION_CONSTRAINTS" in build["flags"]) == is_held
    path = bench.export(net, "out.onnx", precision="int8", device=gpu, force=True).path
    assert set(quantized_nodes(Graph.from_model(onnx.load(path)))) >= BLOCK
