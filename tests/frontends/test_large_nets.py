"""Nets that need external data, and weights that are sent only once."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.core import external
from bench.devices.config import add_device
from bench.devices.transfers import blocks_of, pieces_of
from benchmarks.large import write_large_net
from benchmarks.scoring import resident_bytes
from tests.support.onnx_nets import items_for
from tests.support.tiny_onnx import noise, parsed, saved

GRAPH = "g (float[batch,256] x) => (float[batch,256] y) { a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }"
WEIGHTS = {"v": noise(256, 256) / 16, "w": noise(256, 256, seed=1)}
SIZE = 2 * 4 * 256 * 256


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(external, "MAX_WHOLE_BYTES", SIZE // 8)
    monkeypatch.setattr(external, "_MIN_MAPPED_BYTES", 0)


def test_weights_are_sent_once_for_all_batch_sizes_unless_they_were_damaged():
    add_device("far", {"backend": "onnxruntime", "cache": "far"})
    first, second = bench.run(saved(GRAPH, **WEIGHTS), devices="far", batches=[1, 8])
    assert first.engine.sent_bytes > SIZE > 100 * second.engine.sent_bytes and second.outcome == "pass"
    for path in Path("far").glob("*.graph"):
        path.write_bytes(path.read_bytes()[:-9] + b"different")
    (third,) = bench.run("net.onnx", devices="far", batches=3)
    assert third.outcome == "pass" and SIZE / 2 < third.engine.sent_bytes < SIZE


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 5000, 9000]), st.booleans()), max_size=8),
    st.integers(100, 20000),
)
def test_pieces_add_up_to_the_file(parts, piece_bytes):
    chunks = [bytes([index]) * size for index, (size, _) in enumerate(parts)]
    held = {index: block for index, block in blocks_of(chunks).items() if parts[index][1]}
    blocks, rebuilt = {block.sha256: chunks[index] for index, block in held.items()}, b""
    for piece in pieces_of(chunks, held, piece_bytes):
        payload = b"".join(piece.payload)
        assert len(payload) <= piece_bytes
        for step in piece.steps:
            rebuilt, payload = (
                (rebuilt + blocks[step], payload)
                if step in blocks
                else (rebuilt + payload[:step], payload[step:])
            )
    assert rebuilt == b"".join(chunks)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_every_command_takes_a_net_that_is_too_large_for_one_file(small_limit, dtype):
    model = parsed(
        GRAPH.replace("float", dtype.__name__.replace("32", "")),
        **{n: w.astype(dtype) for n, w in WEIGHTS.items()},
    )
    onnx.save(model, "net.onnx", save_as_external_data=True, location="net.data")
    add_device("far", {"backend": "onnxruntime", "cache": "far"})
    results = bench.run(
        "net.onnx", devices="far", batches=[1, 2], precisions=["fp32", "int8"], data=items_for("net.onnx", 40)
    )
    assert {result.outcome for result in results} == {"pass"} and list(Path("far").glob("*.weights"))
    assert results[-1].engine.sent_bytes < SIZE / 20 and results[0].engine.bytes > SIZE / 2
    assert bench.diagnose("net.onnx", device="cpu").verdict == "pass"
    bench.load_workload("net.onnx").export("again.onnx")
    assert Path("again.onnx").stat().st_size < 1000 and len(onnx.load("again.onnx").graph.initializer) == 2


def test_data_outside_the_model_s_folder_is_refused():
    onnx.save(parsed(GRAPH, **WEIGHTS), "net.onnx", save_as_external_data=True, location="net.data")
    Path("in").mkdir()
    model = onnx.load("net.onnx", load_external_data=False)
    Path("in/net.onnx").write_bytes(model.SerializeToString())
    Path("in/net.data").symlink_to("../net.data")
    with pytest.raises(bench.BenchError, match="outside the model's folder"):
        bench.load_workload("in/net.onnx")


@pytest.mark.slow
def test_a_net_of_over_2_gib_needs_under_two_and_a_half_times_its_weights():
    size, peak = write_large_net(Path("large.onnx")), 0
    try:
        with subprocess.Popen(
            [sys.executable, "-m", "bench", "run", "large.onnx", "--device", "cpu"]
        ) as process:
            while process.poll() is None:
                peak = max(peak, resident_bytes(process.pid))
                time.sleep(0.02)
    finally:
        for path in (Path("large.data"), *Path(os.environ["XDG_CACHE_HOME"]).rglob("*.weights")):
            path.unlink()
    (result,) = (json.loads(path.read_text()) for path in Path("results").iterdir())
    assert result["accuracy"]["verdict"] == "pass" and 2**31 < size < peak < 2.5 * size
