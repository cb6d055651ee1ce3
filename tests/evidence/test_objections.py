"""What `pick`, `tune`, `engine`, `export` and the report make of all the results for an engine."""

import json
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.results.schema import DataScores, Metric, Quantization
from bench.tasks.base import Sheet
from bench.tasks.table import plan_task
from tests.support.classifiers import colour_net
from tests.support.helpers import TINY, cli, write
from tests.support.lossy import MILD, RUINED, SLIGHT, SOUND, lossy, run
from tests.support.made_up import made_up, scored
from tests.support.results import changed, failed, real, stored
from tests.support.tiny_onnx import noise, saved

slow = pytest.mark.slow


@slow
def test_seeded_weights_are_marked_and_ranked_but_handed_over_only_on_request():
    done = cli("run", "squeezenet1.1", "--device", "cpu")
    assert "Weights" in done.stdout and "seeded" in done.stdout.split("Weights")[1].splitlines()[2]
    picked = cli("pick").stdout
    assert "with seeded weights" in picked.splitlines()[1]
    assert "bench fetch squeezenet1.1; bench run squeezenet1.1 " in picked and "--weights trained" in picked
    for command in (
        "engine results -o ship",
        "export squeezenet1.1 -o a.onnx",
        "export squeezenet1.1 --int8 -o a.onnx",
    ):
        done = cli(*command.split())
        assert done.returncode == 2 and "--weights seeded" in done.stderr and "--force" in done.stderr
    assert not Path("ship").exists() and not Path("a.onnx").exists()
    assert (
        "seeded"
        in json.loads(cli("engine", "results", "-o", "ship", "--force", "--json").stdout)["objections"][0]
    )
    asked = run("squeezenet1.1", "fp32", weights="SEEDED", resume=True)
    assert bench.engine(asked, "ship").manifest["objections"] == []
    assert bench.export("squeezenet1.1", "a.onnx", weights="seeded").path.exists()


@slow
def test_weights_seeded_replaces_a_package_s_own_and_is_refused_for_a_file_that_holds_them():
    net = colour_net(8, 8)
    package = bench.new(bench.load_workload(net["workloads"], net["weights"]), "mine")
    results = bench.run([package, write(TINY)], weights="seeded", devices="cpu")
    assert [result.workload.weights for result in results] == ["seeded", "seeded"]
    with pytest.raises(bench.BenchError, match="holds its own weights"):
        bench.load_workload(lossy(SOUND), "seeded")


@slow
def test_every_table_and_figure_marks_seeded_weights():
    results = [one for one in stored() if one.workload.name in ("alexnet", "vgg16", "resnet50")]
    tables = [line for line in bench.report(results, "a.md").read_text().splitlines() if "vgg16" in line]
    assert tables and all("seeded" in line for line in tables if line.startswith("|"))
    for kind in ("latency", "distribution", "tradeoff", "history"):
        bench.plot(results, kind, "a.svg")
        assert "seeded" in Path("a.svg").read_text(), kind
    bench.report(results, "all.json")
    for command in ("history all.json", "compare all.json all.json", "compare all.json all.json --markdown"):
        assert all("seeded" in line for line in cli(*command.split()).stdout.splitlines() if "vgg16" in line)


def fails_on_its_data_alone():
    """The data is far louder than the calibration items, so only the data shows the fault."""
    net = lossy(SOUND)
    with np.load("net.npz") as stored:
        np.savez("loud.npz", x=stored["x"] * np.float32([40] * 32 + [1] * 32))
    return net


@slow
def test_a_failure_on_data_stands_however_the_engine_is_run_again():
    net = fails_on_its_data_alone()
    assert run(net, calibration="others.npy", data="loud.npz").outcome == "fail"
    refused = partial(pytest.raises, bench.BenchError, match=r"failed on 300 items of loud\.npz")
    for again in ({}, {"batches": 4}, {"threads": 1}, {"name": "other"}, {"data": "net.npz"}):
        second = run(net, calibration="others.npy", **again)
        assert second.outcome == "pass" and bench.pick(max_drop=50).best is None, again
        for result in (second, second.file):
            with refused():
                bench.engine(result, "ship", max_drop=50)
        with refused():
            bench.export(net, "a.onnx", precision="int8", calibration="others.npy")
        second.file.unlink()


@slow
def test_the_other_results_are_found_beside_a_result_and_where_the_user_says():
    net = fails_on_its_data_alone()
    run(net, calibration="others.npy", data="loud.npz", out="first")
    assert cli("engine", run(net, calibration="others.npy", out="first").file, "-o", "a").returncode == 2
    apart = run(net, calibration="others.npy", out="second").file
    assert cli("engine", apart, "-o", "a", "--results", "first").returncode == 2
    assert cli("engine", apart, "-o", "a").returncode == 0


def test_a_failure_ends_only_when_that_engine_passes_on_that_data():
    def at(day, data=None, **fields):
        return made_up("net", 1, day=day, accuracy__data=data and scored(70, data), **fields)

    failure = changed(at(1, "val"), status="failed", accuracy__verdict="fail", accuracy__tolerance=1)
    assert not bench.pick([at(0, "val"), failure, at(2)]).best
    assert not bench.pick([failure, at(2, "cats"), at(3)]).best
    assert bench.pick([failure, at(2, "val"), at(3)]).best
    # Another engine's pass clears only that engine, and a float engine's fault stays with its runtime.
    assert bench.pick([failure, at(2, "val", batch=8), at(3)]).best.batch == 8
    assert not bench.pick([failure, at(2, "val", batch=8), at(3)]).ties
    assert bench.pick([failure, at(2, backend__name="other", device__name="cpu")]).best


@slow
def test_a_file_that_differs_from_its_reference_is_not_cleared_by_a_check_against_itself():
    net = lossy(SOUND)
    np.savez("in.npz", x=noise(1, 64))
    np.savez("out.npz", y=noise(1, 20))
    assert run(net, "fp32", inputs="in.npz", reference="out.npz").outcome == "fail"
    assert {r.outcome for r in (run(net, "fp32", inputs="in.npz"), run(net, calibration="others.npy"))} == {
        "pass"
    }
    assert bench.pick().best is None


@slow
def test_max_drop_is_kept_or_the_cell_fails():
    net = lossy(SLIGHT)
    strict, loose = (run(net, data="net.npz", max_drop=limit, out=str(limit)) for limit in (1, 5))
    assert strict.outcome == "fail" and "--max-drop allows 1%" in strict.reason
    assert "--max-drop 1" not in " ".join([strict.reason, *strict.warnings])
    assert loose.outcome == "pass" and 1 < loose.accuracy.data.drop < 5
    assert bench.pick("5", max_drop=5).best and not bench.pick("5", max_drop=1).best
    with pytest.raises(bench.BenchError, match="allows 1%"):
        bench.export(net, "a.onnx", precision="int8", data="net.npz", max_drop=1)


@slow
def test_max_drop_holds_in_fp16_too_and_is_not_resumed_past(fake_gpu):
    options = {"devices": fake_gpu(fault="rounds"), "data": "net.npz"}
    net = lossy(RUINED)
    assert run(net, "fp16", **options).outcome == "pass"
    limited = run(net, "fp16", max_drop=0.5, resume=True, **options)
    assert limited.outcome == "fail" and cli(*shlex.split(limited.command)[1:]).returncode == 1


@slow
@pytest.mark.parametrize("task", ["embedding", "agreement"])
def test_max_drop_finds_the_fragile_layer_for_any_task(task):
    graph = """g (float[n,8] x) => (float[n,8] embedding) {
        a = MatMul(x, same) b = MatMul(a, loud) c = MatMul(b, deaf) embedding = MatMul(c, same) }"""
    kernels = {"same": np.eye(8), "loud": np.diag([1] * 7 + [300]), "deaf": np.diag([1] * 7 + [0])}
    net = saved(graph, **{name: np.float32(kernel) for name, kernel in kernels.items()})
    np.savez("set.npz", x=np.random.default_rng(0).uniform(-2, 2, (400, 8)).astype("f4"))
    result = run(net, data="set.npz", task=task, max_drop=2, without=["smoothing", "dynamic"])
    assert result.outcome == "pass" and result.quantization.kept_layers and result.accuracy.data.drop <= 2


@slow
def test_an_engine_that_loses_too_much_is_left_out_unless_the_user_accepts_that():
    net = lossy(MILD)
    wide, narrow = run(net, "fp32", data="net.npz"), run(net, data="net.npz")
    assert narrow.outcome == "pass" and 10 < narrow.accuracy.data.drop < 20
    quick = [wide, changed(narrow, timing__median_ms=wide.timing.median_ms / 10, timing__interval_ms=None)]
    found = bench.pick(quick, by="latency")
    assert found.best == wide and "over the limit of 1%" in found.rejected[0].reason
    assert any("leaves out 1 engine" in note for note in found.notes)
    assert (
        bench.pick(quick, by="latency", max_drop=20).best == bench.pick(quick, min_score=80).best == quick[1]
    )
    assert json.loads(bench.report(quick, "a.json").read_text())["best"][0]["latency"] == 0
    for handing in (
        lambda: bench.engine(narrow, "ship"),
        lambda: bench.export(net, "a.onnx", precision="int8", data="net.npz"),
    ):
        with pytest.raises(bench.BenchError, match="It loses"):
            handing()
    manifest = bench.engine(narrow, "ship", force=True).manifest
    assert "loses" in manifest["objections"][0]
    assert manifest["scores"][0]["metrics"]["top1"]["value"] == narrow.accuracy.top1
    assert bench.engine(narrow, "ship", max_drop=20).manifest["objections"] == []


@slow
def test_tune_leaves_it_out_too():
    options = {"device": "cpu", "precisions": "int8", "data": "net.npz", "budget": 2}
    found = bench.tune(net := lossy(MILD), **options)
    assert found.best is None and "loses" in found.objections[0]
    assert bench.tune(net, **options, min_score=80).best
    assert bench.engine(bench.tune(net, **options, max_drop=20).best, "ship").manifest["objections"] == []


@slow
def test_a_failed_engine_is_handed_over_only_by_force():
    result = run(lossy(RUINED), data="net.npz")
    manifest = bench.engine(result, "ship", force=True).manifest
    assert (manifest["verdict"], len(manifest["objections"])) == ("fail", 1) and manifest["scores"]


@pytest.mark.parametrize(("interval", "is_picked"), [([-4, -0.5], True), ([-4, -0.9], False)])
def test_by_default_only_a_loss_that_is_surely_over_1_percent_counts(interval, is_picked):
    metric = Metric(78, [76, 80], reference=80, change=-2, change_interval=interval)
    result = made_up("net", 1, accuracy__data=replace(scored(0), metrics={"map": metric}))
    assert bool(bench.pick([result]).best) == is_picked and not bench.pick([result], max_drop=2).best


def test_an_engine_that_scores_near_chance_is_not_picked():
    result = real("squeezenet-trained", "cpu", "fp32")
    blind = changed(
        result, accuracy__data__engine__top1=1.6, accuracy__data__engine__top1_interval=[0.8, 3.1]
    )
    assert bench.pick([result]).best and "near chance" in bench.pick([blind]).rejected[0].reason


@pytest.mark.parametrize("preprocessing", [None, {"channels": "RGB"}])
def test_ranges_from_real_items_are_not_trusted_until_they_have_been_tried(preprocessing):
    scales = Quantization("percentile", "calibration", "pictures", 100, "0" * 64, 9, [])
    result = made_up("net", 1, precision="int8", quantization=scales, workload__preprocessing=preprocessing)
    assert "no real data" in bench.pick([result]).rejected[0].reason
    assert bench.pick([changed(result, quantization__was_tried=True)]).best


def judged(engine, reference, precision="fp32"):
    """Gives the agreement task's metrics and fault for these outputs."""
    from bench.data.sets import Batch

    width = reference.shape[1]
    np.savez("set.npz", x=reference)
    net = bench.load_workload(saved(f"g (float[n,{width}] x) => (float[n,{width}] y) {{ y = Identity(x) }}"))
    task, batch = plan_task(net, "set.npz"), Batch(list(range(len(engine))), {"x": reference})
    sheet = Sheet(
        np.arange(len(engine)), *(task.answers_to(batch, {"y": side}) for side in (engine, reference))
    )
    scores = DataScores("set", len(engine), 0, [], "", metrics=task.metrics(sheet))
    return scores.metrics, task.worst_fault(scores, sheet, precision)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("large", [[-1e9, -1e9], [640, 480], [1e7, 0]])
def test_on_data_too_large_values_hide_no_others(large, precision):
    boxes = np.float32(large) * (1 + abs(noise(100, 2, seed=2)))
    right, wrong = (np.hstack([boxes, 1 / (1 + np.exp(noise(100, 8, seed=seed)))]) for seed in (0, 1))
    metrics, fault = judged(wrong, right, precision)
    assert metrics["agreement"].value < 5 and fault.is_sure
    assert judged(right * np.float32(1.001), right, precision)[1] is None


def test_low_agreement_is_never_beside_a_pass():
    right = noise(100, 300)
    metrics, fault = judged(right * np.float32(1.1), right, "int8")
    assert metrics["agreement"].value == 0 and fault.is_sure


def test_a_ruined_score_on_too_few_items_is_a_doubt():
    right = noise(2, 10)
    assert not judged(np.vstack([right[0], right[1] * np.float32(1.1)]), right, "int8")[1].is_sure


@pytest.mark.parametrize("width", [10, 40_000])
def test_a_nan_counts_wherever_the_reference_has_none(width):
    right = noise(20, width)
    right[:, 1], right[:, 2] = -np.inf, np.nan
    assert judged(right, right)[1] is None
    for column in (0, 1) if width == 10 else (0, 3, 4, 5):
        wrong = right.copy()
        wrong[7, column] = np.nan
        assert judged(wrong, right)[1].place == 7


@slow
def test_only_the_newest_version_of_a_net_competes():
    old = run(lossy(SOUND), "fp32", name="net")
    new = run(lossy(MILD), "fp32", name="net", batches=2)
    slower = changed(new, timing__median_ms=100 * old.timing.median_ms)
    found = bench.pick([old, slower])
    assert found.best is slower and "newer version" in found.rejected[0].reason
    assert bench.pick([old, failed(slower)]).best is None
    assert bench.pick([old, changed(slower, workload__weights="other.caffemodel")]).best is old


def sized(name, size, ms, score=None, **fields):
    shapes = {"workload__dims": {"sequence": size}, "workload__inputs": {"x": [1, size]}}
    return made_up(name, ms, score, **shapes, **fields)


def test_each_size_has_its_own_answer_and_dim_chooses():
    results = [sized("a", 8, 1), sized("b", 8, 2), sized("a", 128, 30), sized("b", 128, 20)]
    found = bench.pick(results)
    assert found.best is results[3] and "at sequence=128" in found.question and len(found.rejected) == 3
    assert found.to_dict()["sizes"] == {
        "sequence=128": results[3].to_dict(),
        "sequence=8": results[0].to_dict(),
    }
    assert (
        bench.pick(results, dims="SEQUENCE=8").best is bench.pick(results, max_latency=5).best is results[0]
    )
    with pytest.raises(
        bench.BenchError, match=r"Choose from sequence=8, sequence=128|sequence=128, sequence=8"
    ):
        bench.pick(results, dims={"sequence": 64})
    shaped = [made_up("c", size, workload__inputs={"x": [1, 3, size, size]}) for size in (64, 256)]
    assert bench.pick(shaped).best is shaped[1]


def test_sizes_compete_by_score_but_not_by_agreement_with_their_own_reference():
    results = [sized("a", 8, 1, 80), sized("a", 128, 30, 70)]
    assert bench.pick(results).best is bench.pick(results, min_score=60).best is results[0]
    assert bench.pick(results, by="latency").best is results[1]
    agreeing = [changed(result, accuracy__data=scored(100, metric="agreement")) for result in results]
    assert bench.pick(agreeing).best is agreeing[1]


@slow
def test_runs_on_the_same_data_are_ranked_together_however_they_were_made():
    net = lossy(SLIGHT)
    # The items that calibration takes get wrong labels, which flatters INT8.
    with np.load("net.npz") as stored:
        np.savez(
            "net.npz",
            x=stored["x"],
            labels=np.where(np.arange(300) % 10 == 5, 19 - stored["labels"], stored["labels"]),
        )
    wide, narrow = run(net, "fp32", data="net.npz"), run(net, data="net.npz")
    assert wide.accuracy.top1 == 90 < narrow.accuracy.top1 < 100
    of_an_earlier_release = changed(narrow, accuracy__data__offered_sha256=None)
    for one in (narrow, of_an_earlier_release):
        found = bench.pick([wide, one])
        assert (found.by, found.best, found.to_dict()["figures"]["score"]) == ("score", wide, 100)
        other = changed(wide, workload__name="other", workload__net_sha256="1")
        assert bench.pick([other, one]).to_dict()["score"]["data"] == "270 to 300 items of net.npz"


@slow
@pytest.mark.parametrize("out", ["results", "elsewhere"])
def test_a_result_that_cannot_be_read_may_be_a_failure_so_nothing_is_handed_over(out):
    net = fails_on_its_data_alone()
    failure = run(net, calibration="others.npy", data="loud.npz", out=out)
    second = run(net, calibration="others.npy", out=out)
    write(failure.file.read_text()[:99], failure.file)
    write('{"notes": "of another program"}', f"{out}/notes.json")
    with pytest.raises(bench.BenchError, match=failure.file.name):
        bench.engine(second, "ship")
    with pytest.raises(bench.BenchError, match=failure.file.name):
        bench.export(net, "a.onnx", precision="int8", calibration="others.npy", results=out)
    assert len(bench.engine(second, "ship", force=True).manifest["objections"]) == 1
    failure.file.unlink()
    assert bench.engine(second, "ship").manifest["objections"] == []
