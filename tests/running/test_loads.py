"""MLPerf's scenarios, a camera's pace, and the CPU's energy."""

import shlex
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.agent import telemetry
from bench.agent.backends.base import CpuEngine
from bench.agent.scenarios import loadgen as mlperf
from bench.agent.scenarios.load import Camera, under_load
from bench.agent.telemetry import pc
from bench.agent.telemetry.sensors import Sensors
from bench.devices.config import add_device
from bench.results.schema import Scenario
from bench.running.measuring import _doubt
from tests.support.helpers import TINY, cli, write


class Simulated(CpuEngine):
    """Each inference takes the next of the given times, on a clock of its own."""

    def __init__(self, *times_ms):
        self.now, self._times, self._inputs = 0.0, list(times_ms), {}

    def run(self, inputs):
        self.now += self._times.pop(0) / 1000

    def sleep(self, seconds):
        self.now += seconds


class Sleeper(CpuEngine):
    def __init__(self, fails_at=None):
        self._inputs, self.runs, self._fails_at = {}, 0, fails_at

    def run(self, inputs):
        self.runs += 1
        assert self.runs != self._fails_at, "broken"
        time.sleep(0.001)
        return {}


def filmed(rate, *times_ms):
    engine = Simulated(*times_ms)
    camera = Camera(engine, rate, lambda: engine.now, engine.sleep)
    for _ in times_ms:
        camera.serve()
    return camera.figures(1000 / rate)


def test_a_stall_misses_the_frames_that_came_meanwhile_and_delays_the_next():
    found = filmed(10, 20, 350, 20, 20)  # frames 2 and 3 are replaced, and frame 4 waits for 50 ms
    assert (found["missed"], found["late"], found["inferences"]) == (2, 1, 4)
    assert found["percentiles_ms"] == pytest.approx({"p50": 20, "p90": 350, "p95": 350, "p99": 350})
    assert filmed(10, 350, 20)["percentiles_ms"]["p50"] == pytest.approx(70)


@given(st.floats(1, 500), st.lists(st.floats(0.01, 300), min_size=1, max_size=40))
def test_every_frame_is_answered_or_missed(rate, times_ms):
    found = filmed(rate, *times_ms)
    frames = found["inferences"] + found["missed"]
    assert -1e-6 <= found["seconds"] * rate - frames <= times_ms[-1] * rate / 1000 + 1e-6
    if max(times_ms) < 999 / rate:
        assert (found["missed"], found["late"]) == (0, 0)


def test_energy_a_frame_includes_the_idle_time():
    class Steady(Sensors):
        source = "rapl"

        def energy_mj(self):
            return 6000 * time.perf_counter()

    asked = {"scenario": "paced", "seconds": 0.4, "rate": 20, "deadline_ms": None}
    found, _ = under_load(Sleeper(), asked, Steady(), lambda: 1)
    assert found["power_w"] == pytest.approx(6, rel=0.2) and found["energy_mj"] > 200


def test_rapl_sums_the_packages_across_a_wrap_and_needs_them_all(tmp_path, monkeypatch):
    def counters(*values):
        zones = {":0": "package-0", ":1": "package-1", ":0:0": "core", ":2": "psys", "-mmio:0": "package-0"}
        for (zone, name), value in zip(zones.items(), values, strict=True):
            for file, text in {"name": name, "energy_uj": value, "max_energy_range_uj": 10**6}.items():
                write(f"{text}\n", f"intel-rapl{zone}/{file}")

    monkeypatch.setattr(pc, "FOLDER", tmp_path)
    assert telemetry.open_sensors(None, is_cpu=True).source is None
    counters(999_000, 5000, 0, 0, 0)
    sensors = telemetry.open_sensors(None, is_cpu=True)
    counters(2000, 9000, 70_000, 70_000, 70_000)
    assert (sensors.source, sensors.energy_mj()) == ("rapl", 7)
    assert telemetry.open_sensors(None).source is None  # an accelerator's energy is not the CPU's
    (tmp_path / "intel-rapl:1/energy_uj").unlink()
    assert telemetry.open_sensors(None, is_cpu=True).source is None


def test_each_scenario_gets_loadgen_s_figures_and_reaches_the_reports(loadgen):
    write("*.*.min_duration = 600000\n", "audit.config")
    flags = [
        "--scenario",
        "SingleStream, offline",
        "--scenario",
        "server",
        "--rate",
        "1000",
        "--deadline",
        "2000ms",
    ]
    done = cli("run", write(TINY), "--device", "cpu", "--batch", "2", "--duration", "0.5s", *flags)
    (result,) = bench.load_results("results")
    single, offline, server = result.scenarios
    assert [(one.name, one.is_valid) for one in (offline, server)] == [("offline", True), ("server", True)]
    assert single.loadgen and single.percentiles_ms["p50"] <= single.percentiles_ms["p99"]
    assert server.throughput == pytest.approx(2 * server.inferences / server.seconds, rel=1e-4)
    assert (server.rate, server.deadline_ms, offline.percentiles_ms) == (1000, 2000, {})
    for text in (done.stdout, *(bench.report("results", name).read_text() for name in ("a.html", "a.md"))):
        assert "server at 1000 Hz" in text and "valid, for p99 within 2000 ms" in text
    assert "1 finished earlier" in cli(*shlex.split(result.command)[1:], "--resume").stderr


def test_an_overloaded_server_is_invalid_and_ends(loadgen):
    found = mlperf.run(Sleeper(), "server", 1.0, 0.2, rate=20_000, deadline_ms=5)
    assert (found["is_valid"], found["reason"]) == (False, "the 99th percentile is past the deadline")
    assert found["inferences"] < 2000


def test_one_late_query_makes_a_short_server_run_invalid(loadgen):
    class StallsOnce(Sleeper):
        def run(self, inputs):
            self.runs += 1
            time.sleep(0.6 if self.runs == 460 else 0)  # the last query, so that none waits behind it

    found = mlperf.run(StallsOnce(), "server", 0.1, 0.3, rate=1000, deadline_ms=500)
    assert found["inferences"] == 460 and found["percentiles_ms"]["p99"] < 500
    assert found["is_valid"] is False and "too few timely queries" in found["reason"]


@pytest.mark.parametrize("name", ["single-stream", "offline", "server"])
def test_an_engine_s_error_comes_out_of_loadgen(loadgen, name):
    with pytest.raises(AssertionError, match="broken"):
        mlperf.run(Sleeper(fails_at=3), name, 1.0, 0.1)


def test_python_3_6_is_paced_and_is_told_how_to_get_loadgen(python36):
    add_device("old", {"backend": "onnxruntime", "python": python36})
    (paced,) = bench.run(write(TINY), devices="old", rate=50, duration=0.2)[0].scenarios
    assert paced.name == "paced" and paced.deadline_ms == 20 and paced.inferences + paced.missed >= 9
    (result,) = bench.run(write(TINY), devices="old", scenario="offline")
    assert result.status == "unsupported" and "pip install mlcommons-loadgen" in result.reason


@pytest.mark.slow
def test_a_gpu_s_frames_have_their_energy(fake_gpu):
    (result,) = bench.run(write(TINY), devices=fake_gpu(env="FAKE_NVML="), rate=50, duration=0.6)
    assert result.outcome == "pass" and result.scenarios[0].energy_mj > 0


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"scenario": "multi-stream"}, "Choose from single-stream, offline, server"),
        ({"rate": 0}, "--rate is 0"),
        ({"rate": float("nan")}, "--rate is nan"),
        ({"rate": 1e9}, "to 200,000"),
        ({"rate": 30, "duration": 1e6}, "--duration is"),
        ({"duration": 3}, "Add --rate or --scenario"),
        ({"scenario": "offline", "deadline": 3}, "Add --rate or --scenario server"),
    ],
)
def test_a_bad_load_is_refused(keywords, said):
    with pytest.raises(bench.BenchError, match=said):
        bench.run(write(TINY), **keywords)


@pytest.mark.parametrize(("p99", "remedy"), [(3, "Raise --duration"), (30, "Lower --rate")])
def test_only_a_late_server_is_told_to_lower_its_rate(p99, remedy):
    found = Scenario("server", 1, 50, 50, {"p99": p99}, rate=50, deadline_ms=15, is_valid=False, reason="so")
    assert remedy in _doubt(found)
