import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.results.cells import cells_of
from bench.results.comparable import tasks_of
from bench.results.store import save_result
from tests.support.helpers import cli
from tests.support.made_up import made_up, scored
from tests.support.results import changed, failed, real, stored

NETS = [
    made_up("exact", 9, 85, 90, 900),
    made_up("quick", 1, 60, 30, 300),
    made_up("wide", 8, 70, 20, 800, batch=64),
    made_up("frugal", 3, 65, 5, 200),
    made_up("small", 4, 75, 40, 10),
]
# Each would win on every count, if it could be ranked.
_PERFECT = made_up("perfect", 0.001, 99, 0.001, 1)
INELIGIBLE = {
    "failed its check": failed(_PERFECT),
    "does not support": failed(_PERFECT, status="unsupported"),
    "not checked": changed(_PERFECT, accuracy__verdict="unchecked"),
    "proves nothing": changed(_PERFECT, accuracy__verdict="vacuous"),
    "its task is detection": changed(_PERFECT, accuracy__task="detection"),
    "its task is segmentation": changed(_PERFECT, accuracy__data=None, workload__outputs={"y": [1, 4, 8, 8]}),
    "other processes": changed(_PERFECT, telemetry__other_processes=2),
    "throttling (thermal)": changed(_PERFECT, telemetry__throttling=["power cap", "thermal"]),
}
QUESTIONS = [
    ({}, "exact"),
    ({"by": "LATENCY"}, "quick"),
    ({"by": "throughput"}, "wide"),
    ({"by": "energy"}, "frugal"),
    ({"max_latency": 4}, "small"),
    ({"max_latency": 3.9}, "frugal"),
    ({"min_throughput": 500}, "wide"),
    ({"min_score": 70}, "small"),
    ({"min_score": 70, "by": "energy"}, "wide"),
    ({"max_energy": 25}, "wide"),
    ({"max_memory": 250}, "small"),
    ({"max_memory": 250, "max_energy": 10}, "frugal"),
]


def name(result):
    return result and result.workload.name


def reasons(found):
    return {name(one.result): one.reason for one in found.rejected}


@pytest.mark.parametrize(("question", "best"), QUESTIONS)
@pytest.mark.parametrize("cause", INELIGIBLE)
def test_the_known_best_is_found_and_no_ineligible_cell_is(question, best, cause):
    found = bench.pick([*NETS, INELIGIBLE[cause]], **question)
    assert (name(found.best), found.ties, found.nearest_miss) == (best, [], None)
    assert len(found.rejected) == len(NETS) and cause in reasons(found)["perfect"]


@given(
    st.lists(st.tuples(*[st.integers(1, 9)] * 4), min_size=1, max_size=8),
    st.sampled_from(["score", "latency", "throughput", "energy"]),
    st.tuples(*[st.none() | st.integers(1, 9)] * 4),
)
def test_it_agrees_with_trying_every_one(nets, by, limits):
    ms, score, energy, mb = (limit or default for limit, default in zip(limits, (9, 1, 9, 9), strict=True))
    fitting = [n for n in nets if n[0] <= ms and n[1] >= score and n[2] <= energy and n[3] <= mb]
    asked = dict(zip(("max_latency", "min_score", "max_energy", "max_memory"), limits, strict=True))
    found = bench.pick([made_up(str(index), *net) for index, net in enumerate(nets)], by=by, **asked)
    cost = {"score": lambda n: -n[1], "energy": lambda n: n[2]}.get(by, lambda n: n[0])
    winners = [nets[int(name(result))] for result in filter(None, [found.best, *found.ties])]
    assert sorted(winners) == sorted(n for n in fitting if cost(n) == min(map(cost, fitting)))
    assert len(winners) + len(found.rejected) == len(nets)
    assert bool(found.nearest_miss) == (not fitting)


def test_what_cannot_be_told_from_the_best_is_a_tie():
    nets = [made_up("a", 1, 70), made_up("b", 1.03, 70.3), made_up("c", 1.1, 70.5)]
    assert list(map(name, bench.pick(nets, by="latency").ties)) == ["b"]
    found = bench.pick(nets)
    assert (name(found.best), list(map(name, found.ties))) == ("c", ["b"])
    assert reasons(found) == {"a": "its top-1 is 70.0%, against 70.5%"}


def test_two_engines_of_one_net_are_told_apart_by_their_paired_margin():
    half, eighth = (real("resnet50-timm", "h100", precision) for precision in ("fp16", "int8"))
    lower = changed(eighth, accuracy__data__engine__top1=half.accuracy.top1 - 2.5)
    assert not bench.pick([half, lower]).ties
    assert bench.pick([half, changed(lower, workload__name="another")]).ties


def test_scores_on_other_data_are_not_ranked():
    easy = made_up("easy", 1, accuracy__data=scored(99, "cats"))
    found = bench.pick([*NETS, easy, made_up("claimed", 1, published=99)], by="score")
    assert name(found.best) == "exact"
    assert reasons(found)["easy"] == reasons(found)["claimed"]
    assert reasons(found)["easy"] == "it has no measured top-1 on 50,000 items of val"
    assert found.notes[-1].endswith("which --data ranks: cats; published.")
    assert name(bench.pick([*NETS, easy], by="score", data="CATS").best) == "easy"


def test_a_float_engine_meets_an_int8_engine_on_the_items_that_both_were_scored_on():
    half = made_up("net", 2, 90, accuracy__held_out=scored(70, items=450))
    eighth = made_up("net", 1, precision="int8", accuracy__data=scored(75, items=450))
    assert bench.pick([half, eighth]).best is eighth


@pytest.mark.parametrize("precision", ["int8", "fp8", "int4"])
def test_published_accuracy_is_marked_and_never_stands_for_a_quantised_engine(precision):
    nets = [made_up("a", 2, published=80), made_up("b", 3, published=70)]
    found = bench.pick([*nets, made_up("a", 1, published=80, precision=precision)], min_score=75)
    assert found.best is nets[0] and found.to_dict()["score"]["basis"] == "published"
    assert "published top-1" in found.question and "no published top-1" in reasons(found)["a"]


def test_a_score_where_lower_is_better():
    errors = [
        made_up(str(n), 9 - n, accuracy__data=scored(n, metric="wer", is_higher_better=False))
        for n in (1, 3, 5)
    ]
    assert (name(bench.pick(errors).best), name(bench.pick(errors, min_score=4).best)) == ("1", "3")


def test_a_missing_figure_does_not_meet_a_limit_and_a_newer_failure_hides_a_pass():
    assert "energy was not measured" in bench.pick([made_up("a", 1)], max_energy=9).nearest_miss.reason
    assert name(bench.pick([*NETS, failed(NETS[0])]).best) == "small"
    assert bench.pick([failed(NETS[0])]).best is None


def test_another_task_never_stands_in_when_nothing_fits():
    nets = [*NETS, INELIGIBLE["its task is detection"]]
    assert bench.pick(nets, max_latency=0.5).best is None
    assert name(bench.pick(nets, max_latency=0.5, task="Detection").best) == "perfect"


def test_a_device_is_named_exactly():
    nets = [made_up("a", 1, device__name="h100-pycuda"), made_up("b", 2, device__name="h100")]
    assert name(bench.pick(nets, device="H100").best) == "b"


def test_the_stored_nets_have_their_tasks():
    tasks = {cell.net.name: task for cell, task in tasks_of(cells_of(stored())).items()}
    odd = {"c3d": "video-classification", "fpn-seg": "segmentation", "bert-base": "embedding"}
    odd["hf:sentence-transformers/all-MiniLM-L6-v2"] = "embedding"
    assert {net: task for net, task in tasks.items() if task != "classification"} == odd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "size"}, "Choose from score, latency"),
        ({"device": "tx2"}, '--device is "tx2".*Choose from gpu'),
        ({"task": "x"}, "Choose from classification"),
        ({"data": "x"}, "Choose from val"),
        ({"max_latency": -1}, "--max-latency is -1"),
        ({"min_score": float("nan")}, "--min-score is nan"),
    ],
)
def test_a_bad_question_is_explained(options, message):
    with pytest.raises(bench.BenchError, match=message):
        bench.pick(NETS, **options)


@pytest.mark.slow
def test_the_command_answers_or_gives_the_nearest_miss():
    for result in NETS:
        save_result(result, Path("results"))
    done = cli("pick", "--max-latency", "4ms", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["best"], found["ties"]) == (0, NETS[4].to_dict(), [])
    assert "its latency of 9.00 ms is over the limit of 4 ms" in [one["reason"] for one in found["rejected"]]
    done = cli("pick", "--max-latency", "3.5", "--min-score", "74%")
    assert done.returncode == 1 and "The nearest miss is frugal" in done.stdout
    assert cli("pick", "--max-memory", "lots").returncode == 2
