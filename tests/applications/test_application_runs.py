"""`bench run` on the user's own pipeline of networks and functions."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.devices.config import add_device
from tests.support.applications import SIDE, TILE, app, crop, labelled_set, networks
from tests.support.classifiers import picture
from tests.support.helpers import ROOT, cli, write
from tests.support.tiny_onnx import saved

pytestmark = pytest.mark.slow


def run(*stages, input=None, **options):
    return bench.run(bench.Pipeline(*stages, input=input), **{"devices": "cpu", "threads": 1} | options)


def best(scores):
    return scores.argmax(axis=1)


def test_each_network_and_the_whole_get_a_result_that_the_recorded_command_resumes():
    source = app('print("cropping", end="")\nreturn picture[:, :, :8, :8]')
    options = {"devices": "cpu", "rate": 100, "duration": 0.1, "resume": True}
    finder, classifier, whole = results = bench.run(source, **options)
    assert [one.workload.name for one in results] == ["finder", "classifier", source]
    assert [one.outcome for one in results] == ["pass"] * 3
    assert finder.timing.median_ms and not (classifier.pipeline or classifier.scenarios)
    assert [stage.name for stage in whole.pipeline.stages] == ["finder", "crop", "classifier"]
    assert whole.scenarios[0].is_pipeline and whole.scenarios[0].inferences
    assert "Resuming: 3 finished" in cli(*shlex.split(whole.command)[1:], "--resume").stderr

    commented = app('print("cropping", end="")  # no change\n\nreturn picture[:, :, :8, :8]')
    assert bench.run(commented, **options)[-1].created == whole.created
    kept, _, changed = bench.run(app("return picture[:, :, 8:, 8:]"), **options)
    assert kept.created == finder.created and changed.cell_sha256 != whole.cell_sha256

    assert "function(heat, picture)" in cli("show", source).stdout
    with pytest.raises(bench.BenchError, match="Give the result of each of its networks"):
        bench.engine(whole, "ship")
    assert bench.engine(classifier, "ship").path.is_file()


def test_a_pipeline_of_onnx_files_needs_no_pytorch_and_finds_them_beside_its_file():
    source = app(name="folder/app.py")
    for name in ("finder.onnx", "classifier.onnx"):
        Path(name).rename(f"folder/{name}")
        write("not a network", name)
    code = f"""import sys, bench
assert "numpy" not in sys.modules
print(bench.run({source!r}, devices="cpu")[-1].outcome, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["pass", "False"]


def test_labels_score_the_last_stage_and_int8_is_calibrated_on_what_reaches_each_network():
    finder, classifier = networks()
    stages = finder, crop, lambda tiles: tiles / 255, classifier, best
    *parts, exact, rounded = run(*stages, data=labelled_set(), precisions=["fp32", "int8"])
    assert [one.outcome for one in (*parts, exact, rounded)] == ["pass"] * 6
    assert (exact.accuracy.top1, exact.accuracy.top5, exact.accuracy.data.items) == (100, None, 24)
    assert (rounded.accuracy.top1, rounded.accuracy.data.items) == (100, 12)
    # Scales for the pictures, which are 255 times larger, would round the classifier's inputs to nothing.
    assert rounded.accuracy.outputs["classifier"] < 0.05
    assert all(part.accuracy.held_out for part in parts if part.precision == "int8")
    assert not any(part.accuracy.data for part in parts)
    whole = run(*stages, calibration="set.npz", precisions="int8")[-1]
    assert (whole.outcome, whole.accuracy.held_out.items) == ("pass", 5)


def test_int8_without_real_items_is_unchecked():
    finder, classifier = networks()
    *parts, whole = run(finder, crop, lambda tiles: 100 * tiles, classifier, precisions="int8")
    assert [one.outcome for one in (*parts, whole)] == ["unchecked"] * 3 and whole.pipeline
    assert whole.accuracy.outputs["classifier"] < 0.1


def test_a_first_function_gets_pictures_as_bytes_and_may_write_into_them():
    def prepare(frame):
        frame //= 2
        return frame.transpose(2, 0, 1)[None].astype(np.float32)

    for index, colour in enumerate(["red", "lime", "blue"] * 2):
        picture(f"set/{index % 3}/{index}.png", colour)
    frame, names = np.zeros((TILE, TILE, 3), np.uint8), ["red", "green", "blue"]
    whole = run(prepare, networks()[1], input=frame, data="set")[-1]
    assert (whole.outcome, whole.accuracy.top1) == (
        "pass",
        100,
    ) and whole.pipeline.overlapped_items_per_second
    whole = run(prepare, networks()[1], lambda scores: names[scores.argmax()], input=frame, data="set")[-1]
    assert whole.outcome == "pass" and whole.metrics["same_answer"].value == 100
    assert any("no labels are used" in warning for warning in whole.warnings)


@pytest.mark.parametrize(("threshold", "outcome"), [(0, "pass"), (1e9, "unchecked")])
def test_a_network_takes_any_number_of_rows(threshold, outcome):
    def crops(heat, input):
        corners = [divmod(place, 2) for place in np.flatnonzero(heat[0] > threshold)]
        return [input[0, :, y * TILE :, x * TILE :][:, :TILE, :TILE] for y, x in corners]

    def verify(scores, crops):
        if not np.allclose(scores, np.reshape(crops, (-1, 3, TILE * TILE)).mean(axis=2), atol=1e-4):
            raise ValueError("these are not the scores of those crops")
        return scores

    finder, classifier = networks()
    _, in_threes, whole = run(finder, crops, bench.load_workload(classifier, input_shapes="3x3x8x8"), verify)
    assert (in_threes.batch, whole.outcome) == (3, outcome), whole.reason
    assert ('no item sends a row to the stage "classifier"' in str(whole.warnings)) == (
        outcome == "unchecked"
    )


def test_a_choice_that_rounding_flips_does_not_fail_but_answers_that_it_ruins_do(fake_gpu):
    finder, classifier = networks()
    half = {"devices": fake_gpu(), "precisions": "fp16", "resume": True}
    pictures = np.random.default_rng(0).uniform(1, 2, (20, 3, SIDE, SIDE)).astype(np.float32)
    pictures[:3] = 1  # in these the last tile is the brightest, by less than fp16 can tell
    pictures[:3, 0, :TILE, :TILE], pictures[:3, 1, TILE:, TILE:] = 2, 2.0001
    np.savez("set.npz", image=pictures)
    whole = run(finder, crop, classifier, data="set.npz", **half)[-1]
    assert whole.outcome == "pass" and whole.metrics["same_answer"].value == 85
    assert any("3 of 20 answers" in text and '"crop" differs first' in text for text in whole.warnings)

    def last_digits(heat):
        return heat * 1e5 % 1

    whole = run(finder, last_digits, data="set.npz", **half)[-1]
    assert (whole.outcome, whole.pipeline) == ("fail", None)
    assert 'the stage "last_digits" is the first to differ' in whole.reason
    assert run(finder, last_digits, **half)[-1].outcome == "unchecked"


def test_a_function_that_differs_on_the_device_fails_but_one_with_a_state_passes():
    add_device("board", {"backend": "onnxruntime", "launch": "env GAIN=2", "python": sys.executable})
    source = app('return picture[:, :, :8, :8] * int(os.environ.get("GAIN", 1))')
    whole = bench.run(source, devices="board", resume=True)[-1]
    assert whole.outcome == "fail" and 'the stage "crop" is wrong' in whole.reason
    tracker = app("SEEN.append(1)\nreturn picture[:, :, :8, :8] + len(SEEN) + np.random.rand()", "SEEN = []")
    assert bench.run(tracker, devices="board", resume=True)[-1].outcome == "pass"


def test_engines_are_opened_together_on_tensorrt_and_a_wrong_one_fails_the_whole(fake_gpu):
    finder, classifier = networks()
    whole = run(finder, crop, classifier, devices=fake_gpu(), precisions="fp16", batches=2)[-1]
    assert (whole.outcome, whole.batch) == ("pass", 2) and "tensorrt" in whole.pipeline.stages[0].library
    *_, whole = run(finder, crop, classifier, devices=fake_gpu("broken", fault="idle-when-timed"))
    assert whole.outcome == "fail" and 'the network of the stage "finder"' in whole.reason


def test_an_engine_that_overflows_only_on_what_reaches_it_fails_the_whole(fake_gpu):
    finder, classifier = networks()
    *parts, whole = run(
        finder,
        crop,
        lambda tiles: abs(tiles) * 1e6,
        classifier,
        devices=fake_gpu(fault="rounds"),
        precisions="fp16",
    )
    assert [one.outcome for one in (*parts, whole)] == ["pass", "pass", "fail"]
    assert 'the stage "classifier" is wrong: it gives NaN or infinity' in whole.reason


LATE = "CALLS.append(1)\nif len(CALLS) > 20: {}\nreturn picture[:, :, :8, :8]"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("sys.exit('no box')", ["on the host", "SystemExit: no box, at app.py:6", "heat as 1×4 of float32"]),
        ("os._exit(3)", ["on the host", "did not finish", "status 3"]),
        ("return picture", ['"classifier"', "N×3×8×8", "gives 1×3×16×16"]),
        (LATE.format("os.kill(os.getpid(), 11)"), ["on the device", "did not finish", "signal 11"]),
        (LATE.format("time.sleep(60)"), ["on the device", "did not finish", "raise --timeout"]),
    ],
)
def test_a_failure_names_its_stage_and_keeps_the_networks_results(body, words):
    timeout = 2 if "sleep" in body else None
    whole = bench.run(app(body, "CALLS = []"), devices="cpu", timeout=timeout)[-1]
    assert [one.outcome for one in bench.load_results("results")] == ["pass", "pass", "failed"]
    assert all(word in whole.reason for word in ['the stage "crop"', *words]), whole.reason


def test_the_functions_run_on_python_36_which_has_neither_bench_nor_their_files(python36):
    write(
        "SIDE = 8\ndef corner(picture: 'list[int]'):\n    return picture[:, :, :SIDE, :SIDE]\n", "helpers.py"
    )
    add_device("old", {"backend": "onnxruntime", "python": python36, "launch": "env -u PYTHONPATH"})
    top = "import helpers, dataclasses\n@dataclasses.dataclass\nclass Gain:\n    value: float | None = 2.0"
    whole = bench.run(app("return helpers.corner(picture) * Gain(3).value", top), devices="old")[-1]
    assert whole.outcome == "pass" and whole.device.details["python"].startswith("3.6"), whole.reason
    whole = bench.run(app("return (tile := picture[:, :, :8, :8])"), devices="old", resume=True)[-1]
    assert 'the stage "crop" cannot be loaded: app.py:6 is too new for Python 3.6' in whole.reason


def test_a_module_with_its_example_is_a_stage(torch):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 2))
    pipeline = bench.Pipeline(finder=networks()[0], head=(module, torch.zeros(1, 4)))
    _, head, whole = bench.run(pipeline, devices="cpu")
    assert (head.workload.name, whole.outcome) == ("pipeline/head", "pass")
    assert whole.accuracy.reference == "onnxruntime, pytorch"


def test_several_outputs_reach_a_function_by_name_and_a_network_by_position():
    two = saved(
        "g (float[n, 4] x) => (float[n, 4] low, float[n, 4] high) { low = Neg(x) high = Abs(x) }", "two.onnx"
    )
    both = saved("g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Sub(a, b) }", "both.onnx")

    def verify(y, input):
        if not np.allclose(y, abs(input) + input):
            raise ValueError("they were swapped")
        return y

    assert run(two, lambda low, high: (high, low), both, verify)[-1].outcome == "pass"


def test_what_takes_only_one_network_names_the_remedy():
    source = app()
    for command in (
        lambda: bench.export(source, "x.onnx"),
        lambda: bench.diagnose(source),
        lambda: bench.tune(source),
    ):
        with pytest.raises(bench.BenchError, match=r"Give one of its networks, such as finder\.onnx"):
            command()
    for options in ({"batches": "1..4"}, {"outputs": "heat"}, {"max_latency": 5}):
        with pytest.raises(bench.BenchError, match="one network, and this is a pipeline"):
            bench.run(source, **options)


def test_the_example_runs():
    *_, whole = bench.run(f"{ROOT}/examples/pipeline/app.py:build", devices="cpu", threads=1)
    assert whole.outcome == "pass" and len(whole.pipeline.stages) == 4
