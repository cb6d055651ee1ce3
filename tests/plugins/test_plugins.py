"""A backend, a frontend and a task from outside the package, found through their entry points."""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.devices.config import add_device
from bench.results.store import save_result
from tests.support.helpers import TINY, cli, write

pytestmark = pytest.mark.slow

SCORED = {"devices": "evaluator", "data": "sales.npz", "task": "regression", "batches": 16}


@pytest.fixture
def net(plugin):
    """Saves a perceptron, and data whose targets are 0.25 above its outputs. Gives its matrices."""
    random = np.random.default_rng(0)
    first, second, x = (random.normal(size=shape) / 2 for shape in ((8, 32), (32, 2), (50, 8)))
    second = abs(second)  # or its two outputs could both be near 0, where any rounding is a large error
    np.savez("house.mlp.npz", first, second)
    np.savez("sales.npz", x=x, targets=np.maximum(x @ first, 0) @ second + 0.25)
    return first, second


def install(monkeypatch, group, name, source):
    folder = Path("site").absolute()
    write(source, folder / f"{name}_plugin.py")
    write(f"Metadata-Version: 2.1\nName: acme-{name}\nVersion: 1\n", folder / f"{name}-1.dist-info/METADATA")
    write(f"[bench.{group}]\n{name} = {name}_plugin:It\n", folder / f"{name}-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, f"{name}_plugin", raising=False)


def test_all_three_are_run_checked_reported_and_gated_from_the_command_line(net):
    flags = ["--name", "house", "--device", "evaluator", "--data", "sales.npz", "--task", "regression"]
    done = cli("run", "house.mlp.npz", *flags, "--batch", 16, "--out", "before", "--json")
    (result,) = json.loads(done.stdout)
    accuracy = result["accuracy"]
    assert (result["backend"]["name"], result["workload"]["format"]) == ("evaluator", "mlp")
    assert (accuracy["verdict"], accuracy["reference"], accuracy["task"]) == ("pass", "numpy", "regression")
    assert accuracy["metrics"]["mae"]["value"] == pytest.approx(0.25, abs=1e-5)
    assert accuracy["data"]["items"] == 50 and result["timing"]["median_ms"] > 0
    assert "mae" in done.stderr

    assert cli("report", "before", "-o", "report.html").returncode == 0
    assert "mae" in Path("report.html").read_text()
    assert "| 0.250 |" in bench.report("before", "report.md").read_text()
    (row,) = csv.DictReader(bench.report("before", "report.csv").read_text().splitlines())
    assert float(row["metric_mae"]) == pytest.approx(0.25, abs=1e-5)

    np.savez("worse.mlp.npz", net[0], net[1] * 3)
    bench.run("worse.mlp.npz", name="house", out="after", **SCORED)
    gate = ["--fail-on-regression", "--threshold", "1000"]
    assert cli("compare", "before", "before", *gate).returncode == 0
    worse = cli("compare", "before", "after", *gate)
    assert worse.returncode == 1 and "mae" in worse.stdout.split("regression:")[1]
    # An error that falls is no regression, though a falling top-1 would be.
    assert cli("compare", "after", "before", *gate).returncode == 0


def test_the_gate_sees_a_plugin_backend_slow_down(net):
    (result,) = bench.run("house.mlp.npz", devices="evaluator")
    for folder, ms in (("base", 1.0), ("new", 2.0)):
        timing = replace(result.timing, median_ms=ms, interval_ms=[ms, ms], samples_ms=[ms] * 100)
        save_result(replace(result, timing=timing), Path(folder))
    assert [change.verdict for change in bench.compare("base", "new").changes] == ["slower"]


def test_each_works_with_the_built_in_parts(net):
    (caffe_net,) = bench.run(write(TINY), devices="evaluator", precisions="fp16")
    assert caffe_net.outcome == "pass" and caffe_net.accuracy.error > 1e-5
    exact, rounded = bench.run("house.mlp.npz", **SCORED | {"devices": "cpu"}, precisions=["fp32", "int8"])
    assert (exact.outcome, rounded.outcome, rounded.quantization.quantized_layers) == ("pass", "pass", 2)
    assert rounded.metrics["mae"].reference == pytest.approx(0.25, abs=1e-5)
    assert bench.diagnose("house.mlp.npz", device="evaluator").verdict == "pass"


def test_a_plugin_s_file_goes_into_a_package(net):
    bench.add(bench.pack(bench.new("house.mlp.npz", "house")), name="priced")
    (result,) = bench.run("priced", devices="cpu")
    assert (result.outcome, result.accuracy.reference) == ("pass", "numpy") and result.workload.package


def test_a_backend_reaches_a_device_where_it_is_not_installed(net, sshd, tmp_path):
    far = {"ssh": "board", "python": sys.executable, "cache": str(tmp_path / "far")}
    add_device("far", {"backend": "evaluator", **far})
    (result,) = bench.run("house.mlp.npz", devices="far")
    assert (result.outcome, result.backend.name) == ("pass", "evaluator")


def test_results_open_once_the_plugin_is_gone(net, monkeypatch):
    bench.run("house.mlp.npz", **SCORED)
    monkeypatch.delenv("PYTHONPATH")
    assert cli("report", "-o", "report.md").returncode == 0 and "mae" in Path("report.md").read_text()
    assert cli("devices").returncode == 0
    done = cli("run", write(TINY), "--device", "evaluator")
    assert done.returncode == 2 and "install the package that adds it" in done.stderr


def test_a_frontend_s_reference_catches_its_wrong_graph(net, monkeypatch):
    source = """
from mlp_frontend import MlpFrontend

class It(MlpFrontend):
    @classmethod
    def claims(cls, source):
        return source.startswith("sloppy:")

    def read(self, path):
        model = super().read(str(path).removeprefix("sloppy:"))
        model.graph.node[1].op_type = "Identity"
        return model
"""
    install(monkeypatch, "frontends", "careless", source)
    (result,) = bench.run("sloppy:house.mlp.npz", devices="cpu")
    assert (result.outcome, result.accuracy.reference, result.timing.median_ms) == ("fail", "numpy", None)


def test_a_backend_that_computes_wrongly_gets_no_time(net, monkeypatch):
    source = """
from evaluator_backend import EvaluatorBackend

class It(EvaluatorBackend):
    def build(self, request):
        engine = super().build(request)
        run = engine.run
        engine.run = lambda inputs: {name: 1.01 * values for name, values in run(inputs).items()}
        return engine
"""
    install(monkeypatch, "backends", "askew", source)
    add_device("askew", {"backend": "askew"})
    (result,) = bench.run("house.mlp.npz", devices="askew")
    assert (result.accuracy.verdict, result.timing.median_ms) == ("fail", None)
    assert result.accuracy.error == pytest.approx(0.01, rel=0.01)


def test_an_accelerator_is_timed_by_its_own_clock_and_gets_no_advice_about_nvidia(net, monkeypatch):
    source = """
from evaluator_backend import EvaluatorBackend, EvaluatorEngine

class Queued(EvaluatorEngine):
    is_queued, method, ticks = True, "npu-counter", 0

    def enqueue(self):
        self.ticks += 3
        super().enqueue()

    def record(self, mark):
        mark[0] = self.ticks / 1000

class It(EvaluatorBackend):
    def abilities(self):
        return super().abilities()._replace(name="acme", kind="npu", options=["effort"])

    def build(self, request):
        return Queued(super().build(request)._evaluator, len(request.fields["effort"]))
"""
    install(monkeypatch, "backends", "acme", source)
    add_device("acme", {"backend": "acme"})
    results = [
        bench.run("house.mlp.npz", devices="acme", effort=effort)[0] for effort in ("quick", "default")
    ]
    assert [result.engine.bytes for result in results] == [len("quick"), len("default")]
    for result in results:
        assert (result.outcome, result.device.kind, result.timing.method) == ("pass", "npu", "npu-counter")
        assert (result.timing.median_ms, result.timing.throughput) == (3, pytest.approx(1000 / 3, rel=1e-4))
        assert not result.warnings
    assert "quick build" in bench.report(results).read_text()


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import absent_library", "No module named 'absent_library'"), ("It = 3", "is not a subclass of")],
)
@pytest.mark.parametrize("group", ["backends", "tasks"])
def test_a_broken_plugin_is_named_when_it_is_asked_for(net, monkeypatch, group, source, cause):
    install(monkeypatch, group, "broken", source)
    with pytest.raises(bench.BenchError, match=f"{cause}.*Repair or uninstall acme-broken"):
        if group == "backends":
            add_device("lab", {"backend": "broken"})
        else:
            bench.run("house.mlp.npz", **SCORED | {"task": "broken"})


def test_a_broken_frontend_does_not_stop_other_nets(monkeypatch):
    install(monkeypatch, "frontends", "broken", "import absent_library")
    with pytest.warns(UserWarning, match="acme-broken"):
        assert bench.load_workload(write(TINY)).summary().parameters == 837


def test_an_unknown_task_is_refused_with_the_choices(net):
    choices = "speech-recognition, token-classification, question-answering, ranking, multi-label, "
    choices += (
        "agreement, detection, segmentation, embedding, text-classification, classification, regression"
    )
    with pytest.raises(bench.BenchError, match=rf'Did you mean "regression"\? Choose from {choices}, or'):
        bench.run("house.mlp.npz", **SCORED | {"task": "regresion"})
