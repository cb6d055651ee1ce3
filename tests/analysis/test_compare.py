import json
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.results.schema import BuildFigures, Builds
from bench.results.store import save_result
from tests.support.helpers import cli
from tests.support.results import AWKWARD_NAMES, changed, failed, real, slowed, stored


def change(base, new, **options):
    (found,) = bench.compare(base, new, **options).changes
    return found


def saved(**folders):
    for folder, results in folders.items():
        for result in results:
            save_result(result, Path(folder))
    return list(folders)


def rebuilt(result, *factors):
    engines = [BuildFigures(None, None, result.timing.median_ms * factor, 1, None) for factor in factors]
    builds = Builds(engines, max(factors) - min(factors)) if factors else None
    return changed(result, engine__sha256="another", builds=builds)


@pytest.mark.parametrize("threshold", [2, 0])
@pytest.mark.parametrize("name", ["squeezenet1.1", "resnet50"])
def test_real_repeats_raise_no_alarm_and_5_percent_always_does(name, threshold):
    repeats = [result for result in stored("h100/repeats") if result.workload.name == name]
    assert len(repeats) == 10 and len({result.engine.sha256 for result in repeats}) == 1
    for base, new in permutations(repeats, 2):
        found = bench.compare(base, new, threshold=threshold)
        assert not found.has_regressed and found.changes[0].verdict == (
            "same" if threshold else "cannot tell"
        )
        assert bench.compare(base, slowed(new, 1.05), threshold=threshold).has_regressed


def test_real_slowdowns_are_caught_and_their_causes_shown():
    default = real("squeezenet1.1")
    quick = change(default, real("squeezenet1.1", "h100/checks", "fp16"))
    assert quick.verdict == "slower" and quick.differences["Effort"] == ["default", "quick"]
    by_pycuda = change(default, stored("h100"), new_device="H100-pycuda")
    assert by_pycuda.verdict == "slower" and by_pycuda.differences["Timing"][1] == "cuda-events"


@given(st.floats(0.5, 2), st.booleans())
def test_swapping_the_sides_swaps_the_verdict(factor, is_rebuilt):
    base = real("resnet50")
    new = slowed(rebuilt(base) if is_rebuilt else base, factor)
    opposite = {"faster": "slower", "slower": "faster"}
    verdict = change(base, new).verdict
    assert change(new, base).verdict == opposite.get(verdict, verdict)


def test_another_engine_must_differ_by_more_than_builds_do():
    base = real("resnet50")
    assert change(base, slowed(base, 1.03)).verdict == "slower"
    assert change(base, slowed(base, 1.03), threshold=5).verdict == "same"
    assert change(base, rebuilt(slowed(base, 1.03))).verdict == "cannot tell"
    assert change(base, rebuilt(slowed(base, 1.03), 1, 1.002, 1.004)).verdict == "slower"
    assert change(base, rebuilt(slowed(base, 1.1), 1, 0.9, 1.05)).verdict == "cannot tell"
    assert change(base, rebuilt(base, 1, 0.9, 1.05)).verdict == "cannot tell"


def test_real_rebuilds_raise_no_alarm_even_without_their_spread():
    measured = [result for result in stored() if result.builds]
    assert {result.device.name for result in measured} == {"h100", "h200"}
    for result in measured:
        alone = [
            changed(
                slowed(result, build.median_ms / result.timing.median_ms),
                engine__sha256=build.sha256,
                builds=None,
            )
            for build in result.builds.engines
        ]
        assert not any(bench.compare(base, new).has_regressed for base, new in permutations(alone, 2))


def test_noisy_samples_or_repeats_cannot_tell():
    base = real("resnet50")
    new = changed(slowed(base, 1.08), created="2999")
    assert change(base, changed(new, timing__interval_ms=[0.29, 0.37])).verdict == "cannot tell"
    assert change([changed(slowed(base, 1.2), created="2000"), base], new).verdict == "cannot tell"
    assert change(base, [base, new]).verdict == "slower"


def test_a_cell_that_stops_passing_is_a_regression():
    base = real("alexnet")
    unchecked = changed(base, accuracy__verdict="unchecked")
    assert change(base, failed(base)).regressions == ["pass became fail: it is wrong"]
    assert change(base, failed(base, status="unsupported")).regressions
    assert change(base, unchecked).regressions and change(unchecked, failed(base)).regressions
    assert not change(failed(base), base).regressions and not change(failed(base), failed(base)).regressions


def test_top1_must_fall_by_more_than_chance():
    base = real("resnet50-timm", "cpu", "int8")
    for top1, regressions in ((91.0, []), (88.0, ["top-1 fell from 92.0 to 88.0"]), (95.0, [])):
        assert change(base, changed(base, accuracy__data__engine__top1=top1)).regressions == regressions
    other = changed(base, accuracy__data__name="other", accuracy__data__items_sha256="0" * 64)
    assert change(base, changed(other, accuracy__data__engine__top1=1)).metrics == {}


def test_cells_match_across_versions_and_names_but_not_across_a_fleet():
    base = [changed(real("alexnet"), device__name=name, device__hardware=name) for name in "abc"]
    new = [changed(base[0], backend__version="10.3"), changed(base[1], device__name="renamed")]
    found = bench.compare(base, [*new, changed(base[2], device__name="d", device__hardware="d")])
    assert [(c.base.device, c.new.device) for c in found.changes] == [("a", "a"), ("b", "renamed")]
    assert found.changes[0].differences == {"Runtime": ["tensorrt 8.6.0", "tensorrt 10.3"]}
    assert [cell.device for cell in (*found.missing, *found.added)] == ["c", "d"]


@pytest.mark.slow
def test_the_gate_s_exit_status():
    nets = stored("h100/warm")
    base, slow, fewer = saved(base=nets, slow=[slowed(nets[0], 1.05), *nets[1:]], fewer=nets[1:])
    for arguments, status, text in (
        ([slow], 0, "regression: alexnet · fp16 · batch 1 on h100: it takes 5.0% longer."),
        ([slow, "--fail-on-regression"], 1, "5 same, 1 slower"),
        ([slow, "--fail-on-regression", "--threshold", "10%"], 0, "0 regressions"),
        ([fewer, "--fail-on-regression"], 0, "missing from NEW: alexnet"),
        ([fewer, "--fail-on-missing"], 1, "missing from NEW: alexnet"),
    ):
        done = cli("compare", base, *arguments)
        assert done.returncode == status and text in done.stdout
    assert json.loads(cli("compare", base, slow, "--json").stdout)["has_regressed"] is True


def test_a_verdict_from_one_run_on_a_cpu_comes_with_its_doubt():
    result = real("alexnet", "cpu", "fp32")
    done = cli("compare", *saved(base=[result], new=[slowed(result, 1.5)]))
    assert "1 slower" in done.stdout and "several runs in BASE" in done.stdout


def test_names_stay_text_in_the_terminal():
    nets = [changed(real("alexnet"), workload__name=name) for name in [*AWKWARD_NAMES, "\x1b[2J"]]
    done = cli("compare", *saved(base=nets, new=[slowed(net, 2) for net in nets]))
    assert all(done.stdout.count(name) == 2 for name in AWKWARD_NAMES) and "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("new", "options", "cause"),
    [
        ("vgg16", {}, "No cell of BASE"),
        ("alexnet", {"new_device": "tx2"}, "--new-device.*Choose from h100"),
        ("alexnet", {"threshold": float("nan")}, "--threshold"),
        (None, {}, "no results"),
    ],
)
def test_a_gate_with_nothing_to_judge_is_refused(new, options, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.compare(real("alexnet"), [real(new)] if new else [], **options)
