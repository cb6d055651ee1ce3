"""Plugins, and engines that other tools built, against the stand-in. tests/gpu runs the real thing."""

import hashlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.agent import engine_files
from bench.agent.backends.tensorrt_calls import SizeRange
from bench.agent.backends.tensorrt_elsewhere import _best_profile
from bench.agent.errors import Failure
from tests.support import onnx_nets
from tests.support.engine_files import roi_align, with_ultralytics_header
from tests.support.helpers import write
from tests.support.modules import run_one


def plan(**built):
    """Returns an engine of the stand-in's, and writes its reference to net.onnx."""
    net = onnx_nets.classifier()
    net.ir_version = 8
    onnx_nets.save(net)
    net.doc_string = "built as " + json.dumps(built)
    return net.SerializeToString()


def run(content, device, **options):
    return bench.run(write(content, "a.engine"), reference="net.onnx", devices=device, **options)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["8.6.1", "10.3.0"])
def test_a_standard_plugin_builds_once_and_loads_in_a_fresh_process(fake_gpu, version):
    first, second = (run_one(roi_align(), devices=fake_gpu(version=version)) for _ in range(2))
    assert (first.outcome, second.outcome, second.engine.cached) == ("pass", "pass", True), first.reason
    assert len(Path("builds.log").read_text().splitlines()) == 1


@pytest.mark.slow
def test_host_code_loads_from_a_named_file_and_never_from_the_cache(fake_gpu):
    content = plan(host_code=True)
    built = run_one("net.onnx", devices=fake_gpu())
    (cached,) = Path(".cache/bench").glob("*.engine")
    cached.write_bytes(hashlib.sha256(content).digest() + content)
    Path(f"{cached}.notes").unlink()
    named, again = bench.run(
        [bench.load_workload(write(content, "a.engine"), reference="net.onnx"), "net.onnx"], devices="gpu"
    )
    assert named.outcome == "pass", named.reason
    assert (again.engine.cached, again.engine.sha256) == (False, built.engine.sha256)


@pytest.mark.parametrize("key", ["definition", "extends"])
def test_a_package_cannot_bring_an_engine(key):
    write(plan(host_code=True), "theirs/net.engine")
    write(f'{key} = "net.engine"', "theirs/workload.toml")
    with pytest.raises(bench.BenchError, match=r"net\.engine"):
        bench.load_workload("theirs", reference="net.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["7.1.3", "8.2.1", "8.6.1", "10.3.0"])
def test_the_profile_that_holds_the_batch_is_used_on_every_stream(fake_gpu, version):
    content = plan(profiles=[[1, 1, 1], [2, 4, 4], [8, 8, 8]])
    *held, other = run(content, fake_gpu(version=version), batches=[1, 3, 8, 9], streams=3, profile=True)
    for result in held:
        assert result.outcome == "pass" and result.layers[0].ms == 1, result.reason
    assert "takes x 9x3x8x8" in other.reason and "; 2x3x8x8 to 4x3x8x8; " in other.reason


def test_of_several_profiles_the_one_tuned_for_the_nearest_size_is_used():
    wide, near = (SizeRange((1, 3), (best, 3), (64, 3)) for best in (32, 4))
    assert _best_profile([{"x": wide}, {"x": near}], {"x": [2, 3]}) == 1
    with pytest.raises(Failure, match="takes x -1x3, but the reference gives it x 2x5"):
        _best_profile([{"x": wide}, {"x": near}], {"x": [2, 5]})


@pytest.mark.slow
@pytest.mark.parametrize("version", ["8.2.1", "8.6.1"])
def test_an_engine_with_an_implicit_batch_runs_up_to_its_largest(fake_gpu, version):
    within, beyond = run(
        plan(max_batch=4), fake_gpu(version=version), batches=[3, 5], streams=2, profile=True
    )
    assert within.outcome == "pass" and within.layers[0].ms == 1, within.reason
    assert "a batch of at most 4" in beyond.reason


@pytest.mark.slow
def test_a_tx2_s_python_runs_such_engines(fake_gpu, python36):
    device = fake_gpu(version="8.2.1", cuda="pycuda", python=python36)
    content = with_ultralytics_header(plan(profiles=[[1, 1, 1], [2, 4, 4]]), batch=4, args={"half": True})
    (result,) = run(content, device, streams=2)
    assert (result.outcome, result.precision, result.batch) == ("pass", "fp16", 4), result.reason
    assert bench.engine(result, "out").path.read_bytes() == content


@pytest.mark.parametrize(
    ("notes", "precision", "batch"),
    [
        ({"batch": 2, "args": {"half": True, "int8": False}}, "fp16", 2),
        ({"args": {"half": True, "int8": True}}, "int8", 1),
        ({"args": {"quantize": 16}}, "fp16", 1),
        ({"args": {"quantize": 8}}, "int8", 1),
        ({"args": {"quantize": None}}, None, 1),
        ({"batch": "many", "args": []}, None, None),
    ],
)
def test_ultralytics_header_gives_the_precision_and_the_batch(notes, precision, batch):
    path = write(with_ultralytics_header(plan(), **notes), "a.engine")
    engine = bench.load_workload(path, reference="net.onnx").engine
    assert (engine.precision, engine.batch) == (precision, batch)


@pytest.mark.parametrize(("end", "said"), [(30, "damaged or cut short"), (None, "ends after")])
def test_an_ultralytics_file_that_is_cut_short_is_refused(end, said):
    with pytest.raises(bench.BenchError, match=said):
        bench.load_workload(write(with_ultralytics_header(b"")[:end], "a.engine"), reference="net.onnx")


@given(st.dictionaries(st.text(), st.text(), max_size=3), st.binary(max_size=20))
def test_the_engine_is_found_after_any_header_and_a_plain_one_is_left_whole(notes, rest):
    engine = b"ftrt" + rest
    content = with_ultralytics_header(engine, names=notes)
    assert content[engine_files.ultralytics_header(content)[1] :] == engine
    assert engine_files.ultralytics_header(engine) == ({}, 0)


@pytest.mark.slow
def test_an_engine_that_does_not_load_gets_its_true_cause(fake_gpu):
    causes = {
        "--option plugins=": plan(plugin="YoloLayer_TRT"),
        "built for the DLA": with_ultralytics_header(plan(), dla="0"),
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
        "does not start as": b"junk",
    }
    for said, content in causes.items():
        (result,) = run(content, fake_gpu())
        assert said in result.reason and "TensorRT release" not in result.reason


def test_other_files_are_named():
    assert "an ONNX graph" in engine_files.other_kind_of_file(plan())
    assert "zip archive" in engine_files.other_kind_of_file(b"PK\x03\x04")
    assert engine_files.other_kind_of_file(b"ptrt") is None
