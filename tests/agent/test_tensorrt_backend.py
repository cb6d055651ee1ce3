"""The backend's logic on each API generation, against the stand-ins. tests/gpu runs the real thing."""

import json
from pathlib import Path

import pytest

import bench
from tests.support.helpers import TINY, write


def run(device, **options):
    return bench.run(write(TINY), devices=device, **options)


def builds():
    return [json.loads(line) for line in Path("builds.log").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "cuda", "api", "fp16_flags", "level", "ir_version"),
    [
        ("7.1.3", "pycuda", "bindings", ["FP16"], None, 6),
        ("8.2.1", "pycuda", "bindings", ["FP16"], None, 7),
        ("8.6.1", "cuda-bindings", "tensors", ["FP16"], 0, 7),
        ("10.3.0", "pycuda", "tensors", ["FP16"], 0, 7),
        ("11.4.1", "cuda-bindings", "tensors", [], 0, 7),
    ],
)
def test_each_generation_builds_checks_and_times(fake_gpu, version, cuda, api, fp16_flags, level, ir_version):
    results = run(
        fake_gpu(version=version, cuda=cuda), precisions=["fp32", "fp16"], batches=3, effort="quick"
    )
    for result in results:
        assert (result.status, result.accuracy.verdict) == ("ok", "pass"), result.reason
        assert (result.timing.median_ms, result.timing.throughput) == (2.0, 1500)
        assert ("graph replay" in result.timing.method) == (cuda == "cuda-bindings")
        assert (result.backend.details["api"], result.device.hardware) == (api, "Fake GPU")
        assert any("no builder levels" in warning for warning in result.warnings) == (level is None)
    assert [(b["flags"], b["half_graph"]) for b in builds()] == [([], False), (fp16_flags, True)]
    assert {(b["level"], b["ir_version"], b["workspace"]) for b in builds()} == {(level, ir_version, 2**29)}


def test_the_stack_of_a_tx2_runs_on_python_3_6(fake_gpu, python36):
    (result,) = run(fake_gpu(version="8.2.1", cuda="pycuda", python=python36), precisions="fp16")
    assert (result.accuracy.verdict, result.device.details["python"][:3]) == ("pass", "3.6")


@pytest.mark.slow
def test_engines_and_timings_are_cached_by_what_they_depend_on(fake_gpu):
    first, again, other_batch = (run(fake_gpu(), batches=batch)[0] for batch in (1, 1, 2))
    other_effort, other_version = run("gpu", effort="max")[0], run(fake_gpu(version="10.3.0"))[0]
    assert [r.engine.cached for r in (first, again, other_batch, other_effort, other_version)] == [
        0,
        1,
        0,
        0,
        0,
    ]
    assert again.engine.sha256 == first.engine.sha256
    assert [build["timings"] for build in builds()] == [0, 1, 0, 0]


@pytest.mark.slow
def test_a_damaged_cached_engine_is_rebuilt(fake_gpu):
    run(fake_gpu())
    (engine,) = Path(".cache/bench").glob("*.engine")
    engine.write_bytes(engine.read_bytes()[:-9])
    (result,) = run("gpu")
    assert (result.accuracy.verdict, result.engine.cached) == ("pass", False)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(fake_gpu):
    (result,) = run(fake_gpu(cache=str(write("", "a-file") / "cache")))
    assert result.status == "ok"
    assert any("cache cannot be written" in warning for warning in result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("last-row", "row 5 of"), ("logits", 'of "fc" is off'), ("idle-when-timed", "NaN")],
)
def test_a_wrong_engine_fails_and_has_no_figure(fake_gpu, fault, reason):
    (result,) = run(fake_gpu(fault=fault), batches=6)
    assert (result.status, result.accuracy.verdict) == ("failed", "fail")
    assert reason in result.reason
    assert (result.timing.median_ms, result.timing.throughput, result.timing.samples_ms) == (None, None, [])


@pytest.mark.slow
def test_a_crashed_build_fails_its_own_cell_only(fake_gpu):
    crashed, next_one = run(fake_gpu(fault="crash-in-fp16"), precisions=["fp16", "fp32"])
    assert (crashed.status, next_one.status) == ("failed", "ok")
    assert "signal 6" in crashed.reason
    assert len(bench.load_results()) == 2


def test_a_failed_build_quotes_tensorrt(fake_gpu):
    reason = run(fake_gpu(fault="no-kernel"))[0].reason
    assert "Could not find any implementation" in reason and "due to insufficient memory" in reason


def test_fp16_without_the_hardware_is_unsupported(fake_gpu):
    assert run(fake_gpu(fault="no-fp16"), precisions="fp16")[0].status == "unsupported"


@pytest.mark.slow
def test_auto_takes_tensorrt_where_it_runs(fake_gpu):
    assert run(fake_gpu(backend="auto"))[0].backend.name == "tensorrt"


def test_an_api_that_the_release_lacks_is_refused(fake_gpu):
    with pytest.raises(bench.BenchError, match='no "bindings" API'):
        run(fake_gpu(version="10.3.0", tensorrt_api="bindings"))
