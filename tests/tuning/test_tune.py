import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import bench
from bench.running.observer import Observer
from tests.support import onnx_nets
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import cli, write
from tests.support.quantizing import BLOCKS, WITH_INT8

pytestmark = pytest.mark.slow


def test_every_trial_is_stored_and_the_printed_line_repeats_the_winner():
    done = cli(
        "tune",
        write(BLOCKS),
        "--device",
        "cpu",
        "--goal",
        "Throughput",
        "--batch",
        "1,8",
        "--budget",
        "12s",
        "--json",
    )
    found = json.loads(done.stdout)
    assert done.returncode == 0 and found["gain"] >= 1 and found["best"] in found["tried"]
    assert sorted(r.created for r in bench.load_results()) == sorted(r["created"] for r in found["tried"])
    assert found["command"] in done.stderr and found["best"]["cell_sha256"]
    assert "cell_sha256" not in found["tried"][0]
    (again,) = json.loads(cli(*shlex.split(found["command"])[1:], "--json").stdout)
    assert again["cell_sha256"] == found["best"]["cell_sha256"]


def test_on_a_gpu_one_builder_shares_its_timing_cache_and_times_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "fakes"))
    for name, value in {"TENSORRT": "8.6.1", "FAULT": "", "CAPABILITY": "8.7"}.items():
        monkeypatch.setenv(f"FAKE_{name}", value)
    found = bench.tune(write(BLOCKS), precisions="int8")
    assert found.ended == "complete" and found.best is found.default
    assert {result.outcome for result in found.tried} == {"pass"}
    assert "input_type=int8" in str([result.command for result in found.tried])
    assert "had run the builder" not in str([result.warnings for result in found.tried])
    builds = [json.loads(line) for line in Path("builds.log").read_text().splitlines()]
    assert [build["timings"] for build in builds if build["level"] == 3] == list(range(len(builds) - 1))
    assert len(Path("agents.log").read_text().splitlines()) < len(builds)


def test_the_budget_ends_a_build_that_never_would(fake_gpu):
    class Hanger(Observer):
        def finished(self, result):
            Path("hang-in-build").touch()

    found = bench.tune("squeezenet1.1", device=fake_gpu(env=WITH_INT8), budget=8, observer=Hanger())
    assert (found.ended, found.best.precision, found.best.outcome) == ("budget", "fp32", "pass")


def test_ctrl_c_keeps_the_best_so_far():
    command = [sys.executable, "-m", "bench", "tune", "squeezenet1.1", "--device", "cpu", "--json"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        while len(list(Path("results").glob("*.json"))) < 2 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        found = json.loads(process.communicate()[0])
    assert (process.returncode, found["ended"], found["best"]["status"]) == (130, "interrupted", "ok")


def test_8_bits_do_not_compete_on_trained_weights_without_data():
    found = bench.tune(onnx_nets.save(onnx_nets.classifier()), device="cpu", threads=1)
    assert {result.precision for result in found.tried} == {"fp32"} and "Add --data" in found.notes[0]


def test_with_max_drop_the_winner_is_scored():
    colour_set(count=12)
    options = colour_net()
    found = bench.tune(options.pop("workloads"), **options, device="cpu", data="set", max_drop=0, threads=1)
    assert "int8" in {result.precision for result in found.tried}
    assert found.best.accuracy.data.top1_change == 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--goal", "speed"], "Choose from latency, throughput, energy"),
        (["--budget", "0"], "--budget is 0"),
        (["--budget", "nan"], "--budget"),
        (["--max-drop", "1"], "Add --data"),
        (["--fp8"], "Choose another precision"),
        (["--option", "nothing=1"], "there is no key"),
    ],
)
def test_bad_input_is_refused_before_any_trial(flags, said):
    done = cli("tune", write(BLOCKS), "--device", "cpu", *flags)
    assert done.returncode == 2 and said in done.stderr and not list(Path().glob("results/*.json"))


def test_energy_needs_a_sensor(fake_gpu):
    with pytest.raises(bench.BenchError, match="no power sensor"):
        bench.tune(write(BLOCKS), device=fake_gpu(env=WITH_INT8), goal="energy")


@pytest.mark.parametrize(("gib", "builders"), [(80, 1), (8, 3)])
def test_a_run_s_cells_share_one_builder_if_the_gpu_has_room_for_it(monkeypatch, gib, builders):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "fakes"))
    for name, value in {"TENSORRT": "8.6.1", "FAULT": "", "CAPABILITY": "8.7", "GPU_GIB": gib}.items():
        monkeypatch.setenv(f"FAKE_{name}", str(value))
    results = bench.run(write(BLOCKS), batches=(1, 2, 4))
    assert [(result.outcome, result.engine.cached) for result in results] == [("pass", False)] * 3
    assert all(result.engine.build_seconds is not None for result in results)
    assert "had run the builder" not in str([result.warnings for result in results])
    assert len(Path("agents.log").read_text().splitlines()) == builders + 1
