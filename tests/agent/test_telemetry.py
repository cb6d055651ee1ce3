import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.agent import hardware, telemetry
from bench.agent.telemetry.jetson import JetsonSensors
from bench.devices.health import advice
from bench.results.schema import Telemetry
from tests.support.helpers import TINY, write
from tests.support.jetsons import TREES, plant

WHOLE = {
    "source": "sysfs",
    "power_w": 6.0,
    "temperature_c": 47.5,
    "gpu_clock_mhz": 921.6,
    "gpu_max_clock_mhz": 1300.5,
    "clocks_pinned": False,
    "throttling": [],
    "power_mode": "MAXN",
    "memory_used_bytes": 2**30,
}


def known(root):
    readings = telemetry.read_once(JetsonSensors(str(root)))
    return {name: value for name, value in readings.items() if value is not None}


@pytest.mark.parametrize("board", TREES)
def test_each_board_is_told_and_read(board):
    root = plant(board)
    machine = hardware.describe(str(root))
    assert (machine["board"], machine["memory_bytes"]) == (board, 2**32)
    assert f"REVISION: {machine['l4t'][3:]}," in TREES[board]["etc/nv_tegra_release"]
    assert known(root) == WHOLE


HARMS = {
    "missing": lambda path: None,
    "unreadable": Path.mkdir,  # which stops root too
    "empty": Path.touch,
    "not text": lambda path: path.write_bytes(b"\xff\xfe"),
}


@pytest.mark.slow
@settings(max_examples=150)
@given(st.sampled_from(list(TREES)), st.data())
def test_a_harmed_file_gives_unknown_and_never_a_wrong_figure(board, data):
    with tempfile.TemporaryDirectory() as folder:
        root = plant(board, folder)
        for name in data.draw(st.sets(st.sampled_from(list(TREES[board])), min_size=1, max_size=6)):
            (root / name).unlink()
            HARMS[data.draw(st.sampled_from(list(HARMS)))](root / name)
        assert known(root).items() <= WHOLE.items()
        assert hardware.describe(str(root))["board"] in (board, None)


def test_a_board_with_no_sensors_has_only_unknowns():
    root = plant("tx2")
    for folder in ("sys", "usr", "proc"):
        shutil.rmtree(root / folder)
    assert known(root) == {"source": "sysfs"}


def test_heat_pinned_clocks_and_a_sensor_that_is_off():
    root = plant("orin")
    write("2", root / "sys/devices/virtual/thermal/cooling_device4/cur_state")
    write("-256000", root / "sys/devices/virtual/thermal/thermal_zone2/temp")
    write("1300500000", root / "sys/class/devfreq/17000000.gpu/min_freq")
    found = known(root)
    assert (found["throttling"], found["clocks_pinned"], "temperature_c" in found) == (
        ["thermal"],
        True,
        False,
    )


def test_a_container_finds_the_mounted_device_tree():
    write("nvidia,tegra186\0", "root" + hardware.MOUNTED_DEVICE_TREE + "/compatible")
    assert hardware.describe("root")["board"] == "tx2"


def test_energy_is_power_over_the_inferences_of_the_same_window():
    calls = []
    found = telemetry.watch(JetsonSensors(str(plant("tx2"))), lambda: calls.append(time.sleep(0.2)) or 4, 0.1)
    assert len(calls) == 2  # one to settle
    assert found["energy_mj"] == pytest.approx(6000 * found["seconds"] / 4)
    assert found["energy_method"] == "power readings"


@given(st.floats(0, 0.1), st.floats(10, 700))
def test_a_counter_that_steps_is_read_from_step_to_step(phase, watts):
    counts = [(t / 200, (t / 200 + phase) // 0.1 * 100 * watts) for t in range(240)]
    assert telemetry.power_between_steps(counts) == pytest.approx(watts, rel=0.01)
    assert telemetry.power_between_steps(counts[:50]) is None


def run_with_nvml(fake_gpu, oddities):
    (result,) = bench.run(write(TINY), devices=fake_gpu(env=oddities and f"FAKE_NVML={oddities}"), batches=2)
    assert result.status == "ok" and bench.load_results()[-1] == result
    return result


@pytest.mark.slow
def test_a_result_carries_what_nvml_reads(fake_gpu, monkeypatch):
    monkeypatch.setenv("BENCH_TIME_CAP", "2")
    result = run_with_nvml(fake_gpu, "none")
    found = result.telemetry
    assert (found.source, found.energy_method, found.temperature_c) == ("nvml", "counter", 61)
    assert (found.gpu_clock_mhz, found.memory_clock_mhz, found.power_limit_w) == (1500, 2600, 700)
    assert (found.throttling, found.other_processes, found.memory_used_bytes) == ([], 0, 2**30)
    assert result.energy_per_item_mj == found.energy_mj / 2


def test_heat_and_company_are_warned_of_and_an_old_gpu_has_no_counter(fake_gpu):
    result = run_with_nvml(fake_gpu, "hot,shared,TotalEnergyConsumption")
    assert (result.telemetry.power_w, result.telemetry.energy_method) == (150, "power readings")
    assert "throttled (thermal)" in str(result.warnings) and "Another process" in str(result.warnings)


@pytest.mark.slow
def test_what_nvml_cannot_tell_is_unknown(fake_gpu):
    mute = run_with_nvml(fake_gpu, "mute").telemetry
    assert mute == Telemetry(source="nvml", seconds=mute.seconds)
    absent = run_with_nvml(fake_gpu, "")
    assert absent.telemetry == Telemetry() and "pip install nvidia-ml-py" in str(absent.warnings)


@pytest.mark.slow
def test_a_throttled_gpu_s_throughput_is_that_under_the_long_load(fake_gpu, monkeypatch):
    monkeypatch.setenv("BENCH_TIME_CAP", "0.4")
    hot, cool = (
        bench.run(write(TINY), devices=fake_gpu(name, fault="tires", env=f"FAKE_NVML={name}"))[0].timing
        for name in ("hot", "none")
    )
    assert (hot.median_ms, hot.throughput, cool.throughput) == (2, 250, 500)


def test_an_over_current_event_under_the_load_is_throttling():
    root = plant("orin")
    counter = write("41", root / "sys/class/hwmon/hwmon5/oc3_event_cnt")
    sensors = JetsonSensors(str(root))
    assert telemetry.watch(sensors, lambda: 1, 0.01)["throttling"] == []
    found = telemetry.watch(sensors, lambda: counter.write_text("42"), 0.01)
    assert found["throttling"] == ["over-current"]
    assert "power supply" in advice(Telemetry(**found), "gpu")["throttling"]


def test_a_container_reads_the_power_mode_without_nvpmodel():
    root = plant("orin")
    (root / "usr/sbin/nvpmodel").unlink()
    write("pmode:0002 fmode:quiet", root / "var/lib/nvpmodel/status")
    modes = "# < POWER_MODEL ID=id_num NAME=mode_name >\n< POWER_MODEL ID=0 NAME=MAXN >\n"
    write(modes + "< POWER_MODEL ID=2 NAME=MODE_30W >\n", root / "etc/nvpmodel.conf")
    assert known(root)["power_mode"] == "MODE_30W"


def test_a_mig_slice_does_not_claim_the_card_s_energy(fake_gpu):
    result = run_with_nvml(fake_gpu, "mig")
    found = result.telemetry
    assert (found.power_w, found.energy_mj, found.memory_used_bytes) == (None, None, None)
    assert found.temperature_c == 61 and "MIG slice" in str(result.warnings)
