"""`bench engine`, and running an engine that was built elsewhere."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import bench
from bench.core.files import file_sha256
from bench.devices import transfers
from bench.results.cells import cells_of
from tests.support import onnx_nets
from tests.support.helpers import TINY, cli, load, run_onnx, write
from tests.support.modules import run_one, saved_bert
from tests.support.quantizing import BLOCKS
from tests.support.results import changed, failed
from tests.support.shipped import assert_checks

pytestmark = pytest.mark.slow
OWN_BYTES = "input_layout=hwc8"  # without it, the stand-in's engine is the graph itself


def cached(pattern):
    (path,) = Path(".cache/bench").glob(pattern)
    return path


def refusal(function, *arguments, **keywords):
    with pytest.raises(bench.BenchError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def test_the_timed_engine_is_written_with_what_it_needs_and_runs_again(fake_gpu, monkeypatch):
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1000)
    np.save("mean.npy", np.ones((3, 8, 8), "f4"))
    flags = {"precisions": "fp16", "batches": 2, "preprocessing": {"mean": "mean.npy"}}
    built = run_one(write(TINY), weights="seeded", devices=fake_gpu(), options=OWN_BYTES, **flags)
    manifest = bench.engine(built, "out").manifest
    assert file_sha256(Path("out/net.engine")) == built.engine.sha256
    assert manifest["files"] == {name: file_sha256(Path("out", name)) for name in manifest["files"]}
    assert manifest["files"].keys() >= {"net.engine", "net.onnx", "mean.npy", "run.py", "README.md"}
    assert manifest["files"]["net.onnx"] == built.workload.graph_sha256
    assert (manifest["needs"]["version"], manifest["preprocessing"]["mean_file"]) == ("8.6.1", "mean.npy")
    assert bench.load_results("out/result.json") == [built]
    done = cli("engine", "results", "-o", "out", "--json")
    assert json.loads(done.stdout) == manifest and "Seeded weights" in done.stderr

    again = run_one("out/net.engine", reference=write(TINY), devices="gpu", streams=2)
    assert (again.outcome, again.precision, again.batch) == ("pass", "fp16", 2)
    assert again.engine.sha256 == built.engine.sha256 and "fc" in again.accuracy.outputs
    assert len(Path("builds.log").read_text().splitlines()) == 1
    assert {cell.precision for cell in cells_of([built, again])} == {
        "fp16, input_layout hwc8",
        "fp16, from net.engine",
    }
    assert cli(*shlex.split(again.command)[1:]).returncode == 0


def test_a_damaged_or_pruned_engine_is_never_written(fake_gpu):
    result = run_one(write(TINY), weights="seeded", devices=fake_gpu(), options=OWN_BYTES)
    cached("*.graph").unlink()
    shipped = bench.engine(result, "partly")
    assert "net.onnx is no longer in the cache" in shipped.warnings[0] and shipped.path.exists()
    engine = cached("*.engine")
    engine.write_bytes(engine.read_bytes()[:-1] + b"?")
    assert "net.engine is damaged in the cache" in refusal(bench.engine, result, "out")
    engine.unlink()
    assert refusal(bench.engine, result, "out").endswith(f"Measure it again: {result.command}")
    assert not list(Path("out").iterdir())


def test_what_cannot_be_shipped_is_refused_and_no_file_is_lost():
    first, _ = bench.run(write(TINY), weights="seeded", devices="cpu", batches=[1, 2])
    assert "holds 2 results" in refusal(bench.engine, "results", "out")
    assert "it is wrong" in refusal(bench.engine, failed(first), "out")
    assert "never writes" in refusal(bench.engine, changed(first, engine__file_type="x/../../y"), "out")
    assert "never writes" in refusal(bench.engine, changed(first, engine__companions={"../y": "0"}), "out")
    own = write("mine", "out/net.onnx")
    assert "would be lost" in refusal(bench.engine, first, "out") and own.read_text() == "mine"


def test_a_result_of_the_first_release_still_gives_its_engine(fake_gpu):
    result = run_one(write(TINY), weights="seeded", devices=fake_gpu(), options=OWN_BYTES)
    old = changed(result, engine__source_sha256=None, engine__file_type=None)
    assert [file.name for file in bench.engine(old, "out").files[:2]] == ["net.engine", "net.onnx"]


def test_caffe_has_no_engine(caffe_device):
    assert "builds no engine" in refusal(bench.engine, run_one(write(TINY), devices="caffe"), "out")


def test_an_int8_engine_on_the_cpu_holds_8_bit_weights():
    wide, narrow = bench.run("squeezenet1.1", weights="seeded", devices="cpu", precisions=["fp32", "int8"])
    assert narrow.outcome == "pass" and narrow.engine.bytes < 0.28 * wide.engine.bytes
    assert bench.engine(narrow, "out").path.stat().st_size == narrow.engine.bytes


def test_a_text_model_comes_with_its_tokenizer_and_runs_in_plain_pytorch(torch):
    result = run_one(saved_bert(), devices="torch")
    program = torch.export.load(bench.engine(result, "out").path).module()
    tokens = {name: torch.ones(shape, dtype=torch.int64) for name, shape in result.workload.inputs.items()}
    assert program(**tokens)["logits"].shape == (1, 3)
    assert "plot" in json.loads(Path("out/tokenizer.json").read_text())["model"]["vocab"]
    assert "against pytorch" in assert_checks(folder="out")


def test_openvino_s_engine_runs_again_and_a_wrong_reference_fails(openvino):
    path = bench.engine(run_one(write(BLOCKS), weights="seeded", devices="openvino"), "out").path
    assert run_one(path, reference="out/net.onnx", devices="openvino", profile=True).outcome == "pass"
    other = write(BLOCKS.replace("pool: MAX", "pool: AVE"), "other.prototxt")
    assert run_one(path, reference=other, devices="openvino").outcome == "fail"
    assert "takes data 1x3x16x16" in run_one(path, reference=other, devices="openvino", batches=2).reason
    assert run_one(path, reference=other).status == "unsupported"
    assert "could not load" in run_one(write("junk", "a.blob"), reference=other, devices="openvino").reason


@pytest.mark.parametrize("version", ["8.2.1", "10.3.0"])
def test_an_engine_with_an_open_batch_and_no_logits_is_checked(fake_gpu, version):
    """The stand-in's engines are ONNX files."""
    net = onnx_nets.classifier()
    net.ir_version = 8
    reference, engine = onnx_nets.save(net), write(net.SerializeToString(), "MY.Plan")
    flags = {"reference": reference, "devices": fake_gpu(version=version)}
    within, beyond = bench.run(engine, **flags, batches=[3, 5], streams=2)
    assert (within.outcome, list(within.accuracy.outputs)) == ("pass", ["y"])
    assert "within its profile" in beyond.reason
    loose = run_one(engine, **flags | {"devices": fake_gpu(env="FAKE_CAPABILITY=8.7")}, precisions="int8")
    assert loose.accuracy.tolerance == 0.4 and any("scales are unknown" in w for w in loose.warnings)
    assert "the kind of GPU that built it" in run_one(write("ftrt, of old", "b.engine"), **flags).reason


def test_a_wrong_engine_fails_its_check(fake_gpu):
    model = load(TINY).to_onnx()
    reference = onnx_nets.save(model)
    model.graph.node.remove(relu := next(node for node in model.graph.node if node.op_type == "Relu"))
    model.graph.node.insert(1, onnx.helper.make_node("Abs", relu.input, relu.output))
    assert run_onnx(model, load(TINY).inputs(1))
    result = run_one(write(model.SerializeToString(), "a.engine"), reference=reference, devices=fake_gpu())
    assert result.outcome == "fail" and "what the engine was built from" in result.reason


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"reference": None}, "--reference net.onnx"),
        ({"effort": "max"}, "--effort cannot apply"),
        ({"builds": 2}, "--builds cannot apply"),
        ({"precisions": ["fp32", "fp16"]}, "one precision"),
    ],
)
def test_an_engine_file_is_refused_what_cannot_apply(keywords, said):
    assert said in refusal(bench.run, write("x", "a.engine"), **{"reference": write(TINY)} | keywords)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
        (lambda text: text.replace("8\n", "8,\n"), "not valid JSON"),
        (lambda text: text.replace('"sha256": "', '"sha256": "0'), "does not describe this engine"),
    ],
)
def test_a_manifest_is_used_or_a_warning_says_why_not(change, said):
    engine = write("x", "a.engine")
    text = json.dumps({"sha256": file_sha256(engine), "precision": "fp16", "batch": 8}, indent=1)
    write(change(text), "engine.json")
    found = bench.load_workload(engine, reference=write(TINY)).engine
    assert (found.precision, found.batch) == ((None, None) if said else ("fp16", 8))
    assert said in found.warning if said else found.warning is None
