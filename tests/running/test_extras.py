"""Layers, builds, streams, the batch search, and what the host does meanwhile."""

import json
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.agent.backends.tensorrt_layers import describe_layer
from bench.devices.connection import Connection
from bench.results.selection import best_batches
from bench.running import host
from bench.running.plan import MAX_BATCH, next_batch
from tests.support.helpers import TINY, cli, write
from tests.support.quantizing import BLOCKS

pytestmark = pytest.mark.slow


def run(device, net=TINY, **options):
    (result,) = bench.run(write(net), devices=device, **options)
    return result


@pytest.mark.parametrize("version", ["8.5.2", "8.6.1", "11.4.0"])
def test_layers_have_the_net_s_names_and_their_real_precision(fake_gpu, version):
    device = fake_gpu(version=version, env="FAKE_LAYERS=1 FAKE_CAPABILITY=8.7")
    plain, timed = (run(device, precisions="int8", keep_fp16="fc", profile=asked) for asked in (False, True))
    rest = "fp16" if version == "11.4.0" else "fp32"
    wanted = [(["conv", "relu"], "int8"), (["fc"], rest), (["prob"], "fp32")]
    assert [(layer.sources, layer.precision) for layer in timed.layers] == wanted
    assert [[layer.ms for layer in result.layers] for result in (plain, timed)] == [[None] * 3, [1, 2, 3]]
    assert timed.timing.median_ms == plain.timing.median_ms and bench.load_results()[-1] == timed


def test_an_engine_that_fell_back_is_warned_of(fake_gpu):
    result = run(fake_gpu(fault="falls-back", env="FAKE_LAYERS=1"), precisions="fp16")
    assert "100% of the arithmetic did not run in fp16" in str(result.warnings)


def test_the_inspector_s_spellings():
    def described(spelt, tactic=""):
        metadata = "[ONNX Layer: a[0]]\x1e[ONNX Layer: b]\x1f[ONNX Layer: c]"
        return describe_layer(
            {"Name": "n", "Inputs": [{"Format/Datatype": spelt}], "TacticName": tactic, "Metadata": metadata}
        )

    assert described("Half")["nodes"] == ["a[0]", "b", "c"]
    assert described("Thirty-two wide channel vectorized row major Int8 format")["precision"] == "int8"
    assert described("Channel major FP16 format where channel % 8 == 0")["precision"] == "fp16"
    assert described("BFloat16")["precision"] == "bf16"
    assert described("Row major linear FP32", "sm80_xmma_fprop_f32f32_tf32f32")["precision"] == "tf32"


@pytest.mark.parametrize(("device", "precision"), [("cpu", "fp32"), ("cpu", "int8"), ("caffe", "fp32")])
def test_cpus_time_each_layer_too(caffe_device, device, precision):
    layers = run(device, BLOCKS, precisions=precision, profile=True).layers
    assert all(layer.ms is not None for layer in layers) and sum(layer.ms for layer in layers) > 0
    groups = [layer.sources for layer in layers]
    assert {"stem", "pool", "branch", "last/bn", "sum", "left", "right", "fc", "prob"} <= set().union(*groups)
    assert (["stem", "stem/relu"] in groups) == (device == "cpu")


def test_builds_are_independent_and_each_is_checked(fake_gpu):
    result = run(fake_gpu(), builds=3)
    assert (len(result.builds.engines), result.builds.spread, result.command.count("--builds 3")) == (3, 0, 1)
    run("gpu", builds=3)
    assert [json.loads(line)["timings"] for line in Path("builds.log").read_text().splitlines()] == [
        0,
        None,
        None,
    ]
    broken = run(fake_gpu("other", "8.6.2", "rebuilt:conv"), builds=3)
    assert broken.reason.startswith("in build 2 of 3, the check") and broken.timing.median_ms is None


def test_an_engine_is_timed_in_a_process_that_has_not_built(fake_gpu):
    assert "run the builder" not in str(run(fake_gpu()).warnings)
    (builder, keeper), (timer, same) = (
        line.split()[:2] for line in Path("agents.log").read_text().splitlines()
    )
    assert builder != timer and keeper == same
    assert "had run the builder" in str(run(fake_gpu("stale", fault="stale-engines")).warnings)


def test_an_engine_is_timed_in_a_process_that_has_not_profiled(fake_gpu):
    device, log = fake_gpu(), Path("agents.log")
    bench.run(write(TINY), devices=device, batches=[1, 2])
    log.unlink()
    results = bench.run(write(TINY), devices=device, batches=[1, 2], profile=True)
    assert [(result.outcome, result.engine.cached) for result in results] == [("pass", True)] * 2
    assert len({line.split()[0] for line in log.read_text().splitlines()}) > 1


@pytest.mark.parametrize("cuda", ["cuda-bindings", "pycuda"])
def test_each_stream_is_checked(fake_gpu, cuda):
    result = run(fake_gpu(cuda=cuda), streams=[2, 3])
    assert [(found.count, found.latency_ms) for found in result.streams] == [(2, 4), (3, 6)]
    broken = run(fake_gpu("other", fault="later-streams", cuda=cuda), streams=2, batches=2, effort="max")
    assert broken.outcome == "fail" and "on 2 streams" in broken.reason and not broken.streams


def test_a_cpu_has_no_streams():
    assert "--streams changed nothing" in str(run("cpu", streams=2).warnings)


@given(st.integers(0, 3000))
def test_the_sweep_comes_within_a_quarter_of_the_largest_that_fits(limit):
    fits, batch = {}, 1
    while batch:
        assert batch not in fits
        fits[batch] = batch <= limit
        batch = next_batch(fits)
    best = max((batch for batch in fits if fits[batch]), default=0)
    assert 0.8 * min(limit, MAX_BATCH) <= best <= limit and len(fits) <= 13


def test_the_sweep_finds_the_best_throughput_and_resumes(fake_gpu):
    options = {"devices": fake_gpu(env="FAKE_ROW_MS=1"), "max_latency": 8.5}
    results = bench.run(write(TINY), **options)
    assert [result.batch for result in results] == [1, 2, 4, 6, 7, 8] and best_batches(results)[0][
        1
    ].batch == 6
    next(Path("results").glob("*-b4-*")).unlink()
    again = bench.run(write(TINY), **options, resume=True)
    assert [old == new for old, new in zip(results, again, strict=True)] == [
        True,
        True,
        False,
        True,
        True,
        True,
    ]
    assert [result.batch for result in bench.run(write(TINY), **options, batches=[20, 3, 9, 5])] == [3, 5, 9]


def test_the_terminal_tells_of_them_all(fake_gpu):
    device = fake_gpu(env="FAKE_ROW_MS=1 FAKE_LAYERS=1")
    flags = ["--max-latency", "3.5ms", "--builds", "2", "--streams", "2", "--profile"]
    said = cli("run", write(TINY.replace('"relu"', '"[bold]"')), "--device", device, *flags).stdout
    for words in ("batch 1 is best", "builds differ by 0.0%", "Streams", "conv + [bold]"):
        assert words in said


@pytest.mark.parametrize(
    "flags", ["--builds 0", "--streams 99", "--streams x", "--max-latency -1", "--max-latency inf"]
)
def test_bad_numbers_name_their_flag(flags):
    done = cli("run", write(TINY), *flags.split())
    assert done.returncode == 2 and flags.split()[0] in done.stderr


def test_the_host_works_during_a_build_and_never_during_timing(fake_gpu, monkeypatch):
    prepare, build, time = host.convert, Connection.build_from, Connection.measure
    is_building, has_prepared, is_timing, clashes = (
        threading.Event(),
        threading.Event(),
        threading.Event(),
        [],
    )

    def preparing(cell, *rest):
        if cell.batch == 2:
            assert is_building.wait(30)
            has_prepared.set()
            clashes.append(is_timing.wait(2))
        return prepare(cell, *rest)

    def building(connection, *given, **recipe):
        if connection.device.name == "gpu":
            is_building.set()
            assert has_prepared.wait(30)
        return build(connection, *given, **recipe)

    monkeypatch.setattr(host, "convert", preparing)
    monkeypatch.setattr(Connection, "build_from", building)
    monkeypatch.setattr(
        Connection, "measure", lambda *given, **named: is_timing.set() or time(*given, **named)
    )
    results = bench.run(write(TINY), devices=fake_gpu(), batches=[1, 2])
    assert [result.outcome for result in results] == ["pass"] * 2 and clashes == [False]
