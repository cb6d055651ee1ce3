"""What the gate says about the nets, the data and the noise, and the other figures that it can judge."""

import json
import shutil
import subprocess
import sys
from itertools import permutations
from pathlib import Path
from statistics import median

import pytest

import bench
from bench.agent.hardware import usable_cores
from bench.devices.connection import Connection
from bench.results.schema import Timing
from bench.results.store import save_result
from bench.running.noise import doubts, pooled, wants_another_process
from tests.support.classifiers import colour_net, colour_set, picture
from tests.support.helpers import TINY, cli, write
from tests.support.results import changed, real, slowed, stored


def compared(base, new, *flags):
    for folder, results in (("base", base), ("new", new)):
        shutil.rmtree(folder, ignore_errors=True)
        for result in results:
            save_result(result, Path(folder))
    return cli("compare", "base", "new", *flags)


def test_a_wide_interval_is_shown_in_every_format():
    noisy = changed(
        real("alexnet", "cpu", "fp32"),
        timing__median_ms=182,
        timing__interval_ms=[51, 226],
        warnings=["Noisy."],
    )
    for name in ("report.html", "report.md"):
        text = bench.report(noisy, name).read_text()
        assert "182 (51.0–226)" in text and "182 ms" not in text and "Noisy." in text
    assert ",51,226," in bench.report(noisy, "report.csv").read_text()
    assert real("alexnet").timing.wide_interval_ms is None


@pytest.mark.slow
def test_a_cpu_cell_is_timed_and_checked_in_several_processes(monkeypatch):
    monkeypatch.setenv("BENCH_CPU_PROCESSES", "3")
    (result,) = bench.run(write(TINY), devices="cpu", profile=True)
    medians, (low, high) = result.timing.process_medians_ms, result.timing.interval_ms
    assert 3 <= len(medians) <= 12 and min(medians) <= low <= result.timing.median_ms <= high <= max(medians)
    assert result.timing.median_ms == pytest.approx(median(medians), rel=1e-5) and result.outcome == "pass"
    assert result.engine.memory_bytes and result.layers


IDLE = [7 + step / 500 for step in range(50)]
DISTURBED = [10.5 - 2.5 / 1.2**step for step in range(350)]


def test_more_processes_are_timed_until_one_meets_an_idle_machine():
    busy = [{"samples_ms": DISTURBED[start::7]} for start in range(7)]
    idle = [{"samples_ms": IDLE}]
    assert wants_another_process(idle * 6, 7, 1000) and not wants_another_process(idle * 7, 7, 5)
    assert wants_another_process(busy, 7, 5) and not wants_another_process(busy + idle, 7, 5)
    assert not wants_another_process(busy, 7, 60) and not wants_another_process(busy * 4, 7, 5)
    assert not wants_another_process(busy[:1], 1, 0)


@pytest.mark.slow
def test_a_cell_waits_out_a_busy_spell(monkeypatch):
    spells, timed = [DISTURBED[start::3] for start in range(3)] + [IDLE], Connection.measure

    def with_spells(*arguments, **keywords):
        phases, outputs = timed(*arguments, **keywords)
        return {"inference": phases["inference"] | {"samples_ms": spells.pop(0)}}, outputs

    monkeypatch.setenv("BENCH_CPU_PROCESSES", "2")
    monkeypatch.setattr(Connection, "measure", with_spells)
    (result,) = bench.run(write(TINY), devices="cpu")
    assert len(result.timing.process_medians_ms) == 4 and min(result.timing.samples_ms) == 7


def test_a_run_that_never_met_an_idle_machine_is_not_called_slower():
    def verdict(samples):
        sides = (
            changed(
                real("alexnet", "cpu", "fp32"), timing__samples_ms=own, timing__process_medians_ms=[9] * 7
            )
            for own in (IDLE * 7, samples)
        )
        return bench.compare(*sides).changes[0].verdict

    assert verdict(DISTURBED) == "cannot tell"
    assert verdict([1.3 * ms for ms in IDLE] + [2 * ms for ms in DISTURBED]) == "slower"


def test_two_stray_processes_move_neither_the_median_nor_its_interval():
    blank = dict.fromkeys(("others_share", "memory_bytes", "seconds", "converged")) | {"samples_ms": []}
    found = pooled(
        [blank | {"median_ms": ms, "sustained_ms": ms} for ms in (20, 20, 9.8, 10, 10.1, 9.9, 10.2)]
    )
    assert found["median_ms"] == 10.1 and found["interval_ms"] == pytest.approx((9.8, 10.44), abs=0.01)


@pytest.mark.slow
def test_a_busy_machine_is_said_to_be(monkeypatch):
    monkeypatch.setenv("BENCH_TIME_CAP", "1")
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(usable_cores())]
    try:
        (result,) = bench.run("squeezenet1.1", devices="cpu")
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert "The machine was busy" in str(result.warnings)


def test_a_warning_names_the_cap_that_stopped_the_timing():
    measured = {"converged": False, "median_ms": 1, "sustained_ms": 1}
    assert "time cap" in next(doubts(Timing(), measured, "cpu"))
    assert "cap of 5,000 samples" in next(doubts(Timing(), measured | {"hit_the_sample_cap": True}, "cpu"))
    assert "9.0 times the median" in list(doubts(Timing(), measured | {"sustained_ms": 9}, "cpu"))[1]


def test_a_swapped_net_is_not_excused_as_noise():
    base = real("alexnet", "cpu", "fp32")
    swapped = changed(slowed(base, 5.33), workload__graph_sha256="f" * 64, workload__macs=4 * 10**9)
    said = compared([base], [swapped]).stdout
    assert "the net itself has changed" in said and "differs: MACs: 724 M -> 4.00 G" in said
    assert "shared CPU" not in said


def test_when_nothing_pairs_each_side_is_listed():
    said = compared([real("alexnet")], [real("vgg16")]).stderr
    assert "BASE has:\n  alexnet · fp16 · batch 1 on h100, input 3×227×227\nNEW has:\n  vgg16" in said


@pytest.mark.parametrize("older", [[3], [3, 1.002], [1.001, 3, 0.999, 1.002]])
def test_one_old_slow_run_hides_no_regression(older):
    base = real("resnet50")
    history = [changed(slowed(base, factor), created=f"200{year}") for year, factor in enumerate(older)]
    assert bench.compare([*history, base], slowed(base, 1.1)).has_regressed


@pytest.mark.slow
def test_data_sets_are_told_apart_by_content():
    def run(folder, out):
        return bench.run(**colour_net(8, 8), data=folder, out=out, resume=True)[0]

    for folder in ("a/set", "b/set", "renamed"):
        colour_set(folder)
    picture("b/set/my 0.png", "red")
    first, other, same = (run(folder, "out") for folder in ("a/set", "b/set", "renamed"))
    (found,) = bench.compare(first, other).changes
    assert not found.metrics and "Data, so accuracy is not compared" in found.differences
    assert same == first and bench.compare(first, run("renamed", "afresh")).changes[0].metrics["top1"]


@pytest.mark.slow
def test_resume_goes_by_what_the_flags_mean():
    def run(**options):
        return bench.run(write(TINY), devices="cpu", precisions="int8", resume=True, **options)

    first = run(max_error=1, keep_fp32=["relu", "prob"], max_latency=1000, batches=1, input_shapes="1x3x8x8")
    again = run(
        max_error=1.0,
        keep_fp32=["prob", "relu"],
        max_latency=1e3,
        batches=1,
        input_shapes="data=1x3x8x8",
        calibrator="percentile",
    )
    assert first == again and len(bench.load_results()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on", "field", "factor", "text"),
    [
        ("throughput", "timing__throughput", 0.8, "throughput is 20.0% lower"),
        ("energy", "telemetry__energy_mj", 1.2, "20.0% more energy"),
        ("memory", "telemetry__memory_used_bytes", 1.2, "20.0% more memory"),
    ],
)
def test_the_gate_judges_the_figure_that_is_asked_for(on, field, factor, text):
    base = real("resnet50")
    part, name = field.split("__")
    worse = changed(
        base, **{field: round(getattr(getattr(base, part), name) * factor, 0 if on == "memory" else 9)}
    )
    done = compared([base], [worse], "--on", on, "--fail-on-regression", "--json")
    assert (done.returncode, json.loads(done.stdout)["on"]) == (1, on) and text in done.stderr
    assert (
        not bench.compare(base, worse).has_regressed and not bench.compare(worse, base, on=on).has_regressed
    )
    repeats = [result for result in stored("h100/repeats") if result.workload.name == "resnet50"]
    assert not any(bench.compare(*pair, on=on).has_regressed for pair in permutations(repeats, 2))


def test_a_gate_on_a_figure_that_nothing_has_is_refused():
    result = real("alexnet", "cpu", "fp32")
    for on, cause in (
        ("energy", "No pair of cells has a figure for energy"),
        ("price", "Choose from latency"),
    ):
        with pytest.raises(bench.BenchError, match=cause):
            bench.compare(result, result, on=on)


def test_a_stored_median_of_0_is_refused():
    with pytest.raises(bench.BenchError, match="median_ms"):
        bench.load_results(save_result(changed(real("alexnet"), timing__median_ms=0), Path("zero")))


@pytest.mark.slow
@pytest.mark.parametrize("on", ["latency", "throughput"])
def test_a_neighbour_that_doubles_the_median_neither_raises_an_alarm_nor_hides_one(on):
    def timed(*medians):
        samples = [ms * (1 + step / 2000) for ms in medians for step in range(40)]
        middle = sorted(medians)[3]
        timing = Timing(middle, 1000 / middle, samples_ms=samples, process_medians_ms=list(medians))
        return changed(real("alexnet", "cpu", "fp32"), timing=timing)

    quiet, heavier = timed(*[12.5] * 7), timed(*[16.2] * 7)
    disturbed = timed(23.4, 23.4, 23.4, 13.0, 23.2, 13.8, 23.5)
    assert not bench.compare(quiet, disturbed, on=on).has_regressed
    assert bench.compare(disturbed, heavier, on=on).has_regressed
    assert "quickest 1% of samples" in compared([quiet], [heavier]).stdout
