"""How pipelines and ranges are weighed and shown, on made-up results."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from bench.cli.results import print_results
from bench.core.errors import BenchError
from bench.reporting.svg import scatters
from bench.results.cells import cells_of
from bench.results.evidence import Records, evidence_for
from bench.results.objections import FailsAtAnotherSize, LosesAccuracy, StandingFailure
from bench.results.store import save_result
from tests.support.made_up import in_a_pipeline, made_up, over_a_range, scored
from tests.support.results import changed, failed

QUICK, SLOW, PLAIN = made_up("quick", 1), made_up("slow", 4), made_up("plain", 0.5)
RESULTS = [
    QUICK,
    SLOW,
    PLAIN,
    in_a_pipeline(QUICK, 40, created="2027"),
    in_a_pipeline(SLOW, 3, created="2027"),
]
WHOLE = in_a_pipeline(made_up("app", 0.1), 1, workload__format="application", accuracy__task="classification")


def objections(result, *others):
    return [type(one) for one in evidence_for(result, Records([result, *others])).objections()]


@pytest.mark.parametrize(
    "question",
    [
        {"pipeline": True},
        {"by": "pipeline"},
        {"by": "overlapped"},
        {"max_pipeline": 33},
        {"pipeline": True, "max_latency": 33},
        {"pipeline": True, "by": "throughput", "min_throughput": 30},
    ],
)
def test_a_pick_of_pipelines_leaves_out_engines_with_a_command(question):
    found = bench.pick(RESULTS, **question)
    assert (found.best.workload.name, found.best.is_pipeline) == ("slow", True)
    reasons = {one.result.workload.name: one.reason for one in found.rejected if not one.result.pipeline}
    assert reasons["plain"].endswith("bench run plain --data DIR --pipeline")
    assert not found.ties


def test_a_limit_on_a_pipeline_is_never_met_by_its_engine_alone():
    assert bench.pick(RESULTS, pipeline=True, max_latency=5).best is None
    assert bench.pick([QUICK], pipeline=True).best is None
    with pytest.raises(BenchError, match="limit the same figure"):
        bench.pick(RESULTS, pipeline=True, max_latency=5, max_pipeline=9)


def test_a_pick_of_engines_counts_each_once_and_no_application():
    found = bench.pick([*RESULTS[:2], *RESULTS[3:], WHOLE])
    assert (found.best, found.ties) == (QUICK, [])
    assert bench.pick([*RESULTS, WHOLE], pipeline=True).best is WHOLE
    # Where only pipelines were run, they are ranked, unless an engine's figure is named.
    assert bench.pick(RESULTS[3:]).best.workload.name == "slow"
    assert bench.pick(RESULTS[3:], by="latency").best.workload.name == "quick"


@pytest.mark.parametrize("day", [-1, 1])
def test_steps_that_cost_accuracy_count_against_the_pipeline_and_the_folder_alone(day):
    sound, lossy = (
        scored(top1, reference=80, change_interval=[top1 - 80.1, top1 - 79.9]) for top1 in (80, 70)
    )
    plain = made_up("net", 1, accuracy__data=sound)
    piped = in_a_pipeline(made_up("net", 1, day=day, accuracy__data=lossy), 1)
    assert (objections(plain, piped), objections(piped, plain)) == ([], [LosesAccuracy])
    assert bench.pick([plain, piped], pipeline=True).best is None
    (objection,) = evidence_for(plain, Records([plain, piped])).objections_to_shipping()
    assert "in its pipeline it loses 12.5%" in objection.reason
    assert objections(made_up("net", 1), piped) == [LosesAccuracy]  # nothing clears the engine here


def test_a_failed_pipeline_is_its_own_cell_and_no_plain_pass_makes_up_for_it():
    plain = made_up("net", 1, 80, day=5, accuracy__tolerance=0.01)
    piped = in_a_pipeline(changed(plain, created="2026-01-02"), 1)
    wrong = changed(piped, status="failed", pipeline=None, accuracy__verdict="fail", created="2026-01-03")
    assert sorted(cell.result.status for cell in cells_of([plain, changed(wrong, created="2999")])) == [
        "failed",
        "ok",
    ]
    assert objections(plain, changed(wrong, created="2999")) == []
    assert objections(piped, wrong, plain) == [StandingFailure]


def test_the_gate_follows_a_pipeline_and_names_the_stage():
    before, after = in_a_pipeline(QUICK, 5), in_a_pipeline(QUICK, 10, created="2027")
    found = bench.compare([QUICK, before], [QUICK, after])
    (regression,) = (text for change in found.changes for text in change.regressions)
    assert (
        regression
        == 'its pipeline takes 70.4% longer, and the stage "decode" grew most, from 5.00 to 10.0 ms'
    )
    assert [cell.result for cell in bench.compare([QUICK, SLOW], [SLOW, after]).missing] == [QUICK]
    assert {own.figure.name: own.values for own in bench.history([QUICK, before, after])} == {
        "latency": [1],
        "pipeline": pytest.approx([7.1, 12.1]),
    }


@pytest.mark.parametrize("verdict", ["fail", "unchecked"])
def test_a_failure_at_one_size_stands_against_the_whole_range(verdict):
    least, best, most = over_a_range("net", {1: 1, 8: 2, 32: 7})
    wrong = failed(most, accuracy__verdict=verdict)
    later = changed(least, created="3000")
    assert objections(best, least, wrong, later) == [FailsAtAnotherSize]
    assert objections(best, least, wrong, changed(most, created="3000")) == []
    assert objections(made_up("net", 1, batch=8), wrong) == []


def at_length(length, ms, data, **fields):
    shape = {"workload__dims": {"length": length}, "workload__inputs": {"data": [1, length]}}
    return made_up("net", ms, accuracy__data=data, **shape | fields)


RANGED = {"engine__ranges": {"length": [16, 128, 512]}, "workload__graph_sha256": "open"}


def test_a_score_on_long_items_is_not_weighed_against_the_latency_of_short_ones():
    shared = replace(scored(90), largest_sizes={"length": 100})
    least, best, most = (at_length(size, size / 16, shared, **RANGED) for size in (16, 128, 512))
    results = [least, best, most, cut := at_length(16, 1.1, scored(70))]
    assert bench.pick(results, max_latency=2).best is cut
    found = bench.pick(results, min_score=85)
    assert found.best is best
    assert "items up to length=100" in next(one.reason for one in found.rejected if one.result is least)
    assert bench.pick(results, by="latency", dims="length=16").best is least
    piped = in_a_pipeline(least, 1)
    assert bench.pick([piped], pipeline=True, min_score=85).best is piped
    (plot,) = scatters(cells_of(results))
    assert [mark.entry.cell.result for mark in plot.points] == [cut, best, most]
    assert scatters(cells_of([least])) == []


@pytest.mark.parametrize(("error", "expected"), [(1e-7, []), (0.5, [StandingFailure])])
def test_a_file_that_is_right_only_at_its_traced_size_can_be_picked_at_that_size(error, expected):
    file = {"workload__format": "onnx", "precision": "fp32", "accuracy__tolerance": 1e-4}
    fixed = at_length(128, 1, None, accuracy__reference="onnxruntime", accuracy__error=0.0, **file)
    ranged = at_length(128, 1, None, accuracy__reference="pytorch", accuracy__error=error, **file | RANGED)
    assert objections(fixed, changed(ranged, status="failed", accuracy__verdict="fail")) == expected


def test_a_run_shows_stages_and_what_a_range_costs(capsys):
    save_result(made_up("net", 1.6, batch=8), Path("out"))
    ranged = over_a_range("net", {1: 1, 8: 2, 32: 7}, created="2027")
    print_results([*ranged, RESULTS[3], WHOLE], [Path("out")], stderr=False)
    said = " ".join(capsys.readouterr().out.split())
    assert "decode 40.0 80.0 95.0 Pillow 11.0" in said
    assert (
        '23.8 items/s in sequence, and 25.0 with the stages overlapped. The stage "decode" sets the pace'
        in said
    )
    assert "for batch 1..8..32" in said
    assert "net 8 2.00 0.250 1.60 +25.0%" in said


@pytest.mark.slow
def test_every_report_and_the_plot_show_pipelines_and_ranges():
    results = [*RESULTS, WHOLE, made_up("net", 1.6, batch=8), *over_a_range("net", {1: 1, 8: 2, 32: 7})]
    for name in ("report.html", "report.md"):
        text = Path(bench.report(results, name)).read_text()
        assert "+25.0%" in text
        assert "42.1" in text
    assert Path("report.html").read_text().count("<title>decode: ") == 3
    rows = list(csv.DictReader(Path(bench.report(results, "report.csv")).read_text().splitlines()))
    assert {row["pipeline_slowest_stage"] for row in rows} == {"", "decode", "engine"}
    assert sum(row["switch_ms"] == "0.25" for row in rows) == 3
    (axes, *_) = bench.plot(results, "stages").axes
    widths = [sum(p.get_extents().width for p in bars.get_paths()) for bars in axes.collections[::2]]
    assert sorted(widths) == pytest.approx([2.2, 8.1, 42.1])
    with pytest.raises(BenchError, match="Add --pipeline"):
        bench.plot([QUICK], "stages")


def test_a_network_of_an_application_is_not_told_to_add_the_flag():
    command = "bench run app.py:build --int8"
    results = [changed(WHOLE, command=command), changed(PLAIN, command=f"{command} --batch 1")]
    found = bench.pick(results, pipeline=True, task="classification")
    (reason,) = (one.reason for one in found.rejected if not one.result.pipeline)
    assert reason == "it is one network of app, whose whole is ranked with --task application"
