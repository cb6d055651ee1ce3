import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import bench
from bench.results.store import save_result
from benchmarks.steps import trial
from tests.support.helpers import ROOT, cli
from tests.support.made_up import made_up
from tests.support.results import AWKWARD_NAMES, changed, failed, stored


def runs(values, start=0, **fields):
    return [made_up("net", ms, day=start + day, **fields) for day, ms in enumerate(values)]


def steps(values):
    (series,) = bench.history(runs(values))
    return [step.index for step in series.steps]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_a_step_of_5_percent_is_found_in_noise_of_1_percent(kind):
    found, false = trial(made_up("net", 1, device__kind=kind), 200)
    assert found >= 190 and false <= 10


def test_several_steps_are_found_and_a_single_disturbed_run_is_not_one():
    level = [1, 1.004, 0.997, 1.002, 0.999]
    assert steps([*level, *(1.2 * ms for ms in level), *level]) == [5, 10]
    assert steps([*level, 1.5, *level]) == []
    assert steps([1]) == steps([1, 1.03]) == steps([1] * 9 + [1.01] * 9) == []


def test_a_short_noisy_series_is_not_all_steps():
    assert steps([4.2, 5.9, 6.8, 12.7, 12.9, 10.7]) in ([], [3])
    assert steps([5, 6.1, 4.9, 5.8, 7]) == []
    assert (steps([1, 1.1]), steps([1, 1, 1.1]), steps([1, 1, 1.1, 1.1])) == ([1], [2], [2])


def test_a_step_in_the_last_run_is_not_confirmed():
    (step,) = bench.history(runs([1, 1.004, 0.997, 1.3]))[0].steps
    assert (step.index, step.verdict, step.is_confirmed) == (3, "slower", False)


def test_real_repeats_have_no_step():
    found = bench.history(stored("h100/repeats"))
    assert [(len(series.runs), series.steps) for series in found] == [(10, []), (10, [])]


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"device__details": {"cuda_driver": "13.0"}}, {"CUDA driver": ["12.4", "13.0"]}),
        ({"backend__version": "10.3"}, {"Runtime": ["tensorrt 8.6", "tensorrt 10.3"]}),
        (
            {"workload__graph_sha256": "g2", "workload__net_sha256": "n2"},
            {"Graph": ["g", "g2"], "Net": ["n", "n2"]},
        ),
        ({"commit": "c2", "label": "new"}, {"Commit": ["c", "c2"], "Label": ["none", "new"]}),
        ({}, {}),
    ],
)
def test_a_step_says_what_changed(fields, changes):
    usual = {"workload__graph_sha256": "g", "workload__net_sha256": "n", "commit": "c"}
    (series,) = bench.history([*runs([1] * 5, **usual), *runs([0.8] * 5, 5, **usual | fields)])
    (step,) = series.steps
    assert (step.changes, step.verdict, step.change) == (changes, "faster", pytest.approx(-20))


def test_runs_that_alternate_between_power_modes_are_two_series():
    modes = {"MAXN": 1, "MAXQ": 2}
    found = bench.history(
        run for mode, ms in modes.items() for run in runs([ms] * 5, ms / 10, telemetry__power_mode=mode)
    )
    assert [(series.title[-6:], series.steps) for series in found] == [("(MAXN)", []), ("(MAXQ)", [])]


def test_other_measures_and_other_configurations():
    results = [*runs([1] * 4, energy=5), *runs([1] * 4, 4, energy=7), *runs([9] * 3, batch=8)]
    first, second = bench.history(results, on="energy")
    assert ([step.verdict for step in first.steps], second.values) == (["worse"], [])
    assert not any(series.steps for series in bench.history(results))
    with pytest.raises(bench.BenchError, match="no figures for memory"):
        bench.history(results, on="memory")


@pytest.mark.slow
def test_the_command_shows_steps_and_failures():
    results = [*runs([1] * 5), *runs([1.1] * 5, 5, backend__version="10.3")]
    for result in [*results, failed(results[-1], "its logits are off")]:
        save_result(result, Path("results"))
    done = cli("history", "--json")
    assert [step["index"] for step in json.loads(done.stdout)[0]["steps"]] == [5]
    for said in ("2026-01-06", "+10.0%", "tensorrt 8.6 -> tensorrt 10.3", "its logits are off"):
        assert said in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("ms", "status", "verdict"), [(1, 0, "passed"), (2, 1, "failed, with 1 regression")])
def test_the_manual_s_recipe_writes_the_verdict_as_markdown(ms, status, verdict):
    name = " ".join([*AWKWARD_NAMES, "a|b"])
    save_result(made_up(name, 1), Path("baseline"))
    save_result(changed(made_up(name, ms), created="2027"), Path("results"))
    line = re.search(r"run: (bench compare .*)", (ROOT / "docs/regressions.md").read_text())[1]
    env = os.environ | {"GITHUB_STEP_SUMMARY": "summary.md"}
    assert subprocess.run(f"{sys.executable} -m {line}", shell=True, env=env).returncode == status
    text = Path("summary.md").read_text()
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [child for block in blocks for child in block.children or ()]
    assert text.startswith(f"## bench: {verdict}") and {child.type for child in inline} == {"text"}
    assert f"{name} · fp16 · batch 1 on gpu" in [child.content for child in inline]
