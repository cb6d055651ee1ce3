import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.check import answers
from bench.devices.config import add_device
from bench.tasks.classification import best_classes
from bench.tasks.metrics import percent
from tests.support.classifiers import colour_net, colour_set, picture
from tests.support.helpers import cli, data, layer, write


def score(**options):
    (result,) = bench.run(**colour_net() | {"data": "set"} | options)
    return result


def test_intervals_are_wilson_s():
    assert percent(np.arange(263) < 81) == (30.798, [25.53, 36.62])  # Newcombe's worked example, 1998
    assert percent(np.zeros(20, bool)) == (0, [0, 16.11])


def test_ties_go_to_the_lower_class_and_nan_is_no_answer():
    scores = np.array([[0, 0, 0], [1, np.nan, 0], [-np.inf, 2, 1], [np.inf, 0, 0]])
    assert best_classes(scores).tolist() == [[0, 1, 2], [-1] * 3, [1, 2, 0], [-1] * 3]


def test_a_short_last_batch_and_bad_files_leave_the_score_exact(caffe_device):
    colour_set(count=10)
    write("<html>", "set/my 3.png")
    write(Path("set/my 4.png").read_bytes()[:60], "set/my 4.png")
    picture("set/my 9.png", "red")  # labelled blue
    result = score(batches=3)
    found = result.accuracy.data
    assert (result.accuracy.top1, result.accuracy.top5, found.items, found.unreadable) == (87.5, 100, 8, 2)
    assert (found.reference, found.reference_source, found.agreement) == (found.engine, "caffe", 100)
    assert "2 of 10 items cannot be read, and are left out: item 3 (not a picture); item 4" in str(
        result.warnings
    )
    assert result.workload.preprocessing["channels"] == "BGR" and bench.load_results() == [result]
    assert "top-1 87.5 (52.9–97.8)" in bench.report().read_text()


@pytest.mark.slow
def test_the_reference_reads_the_same_tensors_once(caffe_device, monkeypatch):
    passes, answer_all = [], answers.answer_all
    monkeypatch.setattr(answers, "answer_all", lambda *a, **k: passes.append(1) or answer_all(*a, **k))
    colour_set()
    bench.run(**colour_net(), data="set", batches=[1, 4])
    score()
    assert len(passes) == 1
    next(Path(".cache/bench/answers").iterdir()).write_text("damaged")
    assert (score().accuracy.data.agreement, len(passes)) == (100, 2)
    swapped = score(preprocessing={"channels": "RGB"}).accuracy.data
    assert (round(swapped.reference.top1), len(passes)) == (29, 3)


@pytest.mark.slow
def test_chance_is_warned_of_with_its_likely_causes():
    items = colour_set(count=30)
    assert "chance" not in str(score().warnings)
    write("".join(f"{name} {min(label + 1, 2)}\n" for name, label in items), "set/val.txt")
    assert "near chance (33%). Likely causes: labels one too high, as 67% are; labels in" in str(
        score().warnings
    )


def test_seeded_weights_get_no_score():
    colour_set()
    result = score(weights=None)
    assert result.accuracy.top1 is None and "--weights trained" in str(result.warnings)


@pytest.mark.slow
def test_overflow_on_real_pictures_fails_an_engine_that_passed_on_seeded_inputs(fake_gpu):
    colour_set()
    options = colour_net(gain=400) | {"devices": fake_gpu(fault="rounds"), "precisions": "fp16"}
    (broken,), (mended,) = (bench.run(**options, data="set", keep_fp32=keep) for keep in ([], ["fc"]))
    assert (broken.outcome, broken.timing.median_ms) == ("fail", None) and "--item 0" in broken.reason
    assert (mended.outcome, mended.accuracy.top1, mended.keep_fp32) == ("pass", 100, ["fc"])
    workload = bench.load_workload(options["workloads"], options["weights"], preprocess="raw")
    assert bench.diagnose(workload, device="gpu", precision="fp16", data="set", item=0).overflows == ["fc"]


@pytest.mark.slow
def test_the_recorded_command_and_resume_know_the_data_and_recipe():
    colour_set()
    first = score(preprocessing={"mean": (-1, 2, 3)})
    (again,) = json.loads(cli(*shlex.split(first.command)[1:], "--resume", "--json").stdout)
    assert again == first.to_dict()
    assert score(preprocessing={"mean": "0"}, resume=True).created != first.created


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (layer("ReLU", name="last"), 'layer "last" gives "out" as 1×3×8×8'),
        (layer("ArgMax", "argmax_param { top_k: 3 }", name="pick"), 'layer "pick" gives .* of indices'),
        (layer("Flatten", top="a") + layer("Flatten", top="b"), "a, b could each be"),
    ],
)
def test_an_output_that_is_not_a_score_a_class_is_refused(ending, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.run(write(data(1, 3, 8, 8) + ending), data="set", devices="cpu")


@pytest.mark.slow
def test_the_trained_squeezenet_scores_as_real_caffe_does(shared, caffe_python):
    net = shared / "data/squeezenet-trained"
    common = (
        "--weights",
        net / "weights.caffemodel",
        "--data",
        shared / "data/imagenet-500",
        "--device",
        "cpu",
    )
    command = ("run", net / "deploy.prototxt", *common, "--mean", "104,117,123", "--json")
    found = json.loads(cli(*command).stdout)[0]["accuracy"]
    # These are the scores that real Caffe gives. It is slow, so it runs here on a tenth of the pictures.
    assert found["top1"] == pytest.approx(65.8, abs=0.6) and found["top5"] == pytest.approx(84.8, abs=0.6)
    assert found["data"]["items"] == 500
    add_device("caffe", {"python": caffe_python})
    found = json.loads(cli(*command, "--limit", 50).stdout)[0]["accuracy"]
    assert (found["data"]["items"], found["data"]["agreement"], found["reference"]) == (50, 100, "caffe")

    text = (net / "deploy.prototxt").read_text().replace("global_pooling: true", "kernel_size: 13")
    done = cli("run", write(text), *common)
    assert done.returncode == 2 and 'layer "pool_final"' in done.stderr and "kernel_size: 15" in done.stderr
