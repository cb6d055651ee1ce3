import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.calibration import scales
from bench.calibration.mixed import fewest
from bench.calibration.planning import plan_calibration
from bench.core.options import QuantizationOptions
from bench.tasks.metrics import paired_change
from tests.support import onnx_nets
from tests.support.classifiers import colour_net, picture, shades
from tests.support.helpers import TINY, cli, data, layer, write
from tests.support.quantizing import BLOCKS

pytestmark = pytest.mark.slow


def int8(**options):
    (result,) = bench.run(**{"devices": "cpu", "precisions": "int8"} | options)
    return result


def test_a_tenth_of_the_data_calibrates_and_is_not_scored():
    result = int8(**colour_net(), data=shades("set", 30))
    found = result.quantization
    assert (found.source, found.name, found.items, found.method) == ("data", "set", 3, "percentile")
    assert (result.accuracy.data.items, result.accuracy.top1, result.accuracy.data.top1_change) == (
        27,
        100,
        0,
    )
    assert bench.load_results() == [result] and "seeded" not in str(result.warnings)


def test_calibration_needs_no_labels_and_copies_of_it_are_not_scored():
    Path(shades("other", 6, start=8), "val.txt").unlink()
    Path("other/8.png").rename(write("", "other/deeper/renamed.png"))
    result = int8(**colour_net(), data=shades("set", 10), calibration="other")
    assert (result.quantization.items, result.accuracy.data.items) == (6, 8)
    assert "none is left to score" in int8(**colour_net(), data="set", calibration="set").reason


def test_a_budget_on_top_1_needs_no_labels_either():
    Path(shades("set", 6), "val.txt").unlink()
    assert int8(**colour_net(), calibration="set", max_drop=0).quantization.reached_drop == 0


@pytest.mark.parametrize("given", ["all.npy", "rows"])
def test_tensors_calibrate_too(given):
    rows = onnx_nets.weights(5, 3, 8, 8) * 4
    np.save("all.npy", rows)
    for index, row in enumerate(rows):
        np.save(write("", f"rows/{index}.npy"), row)
    found, _ = bench.calibrate(
        onnx_nets.save(onnx_nets.classifier()), "a.scales", calibration=given, calibrator="max"
    )
    assert found.items == 5 and found.ranges["x"] == pytest.approx(abs(rows).max(), rel=1e-3)


@pytest.mark.parametrize("size", [1e-3, 500])
def test_the_check_s_inputs_follow_the_size_of_the_calibration_s(size):
    np.save("rows.npy", onnx_nets.weights(50, 3, 8, 8) * size)
    net = onnx_nets.save(onnx_nets.classifier())
    full, whole = bench.run(net, devices="cpu", precisions=["fp32", "int8"], calibration="rows.npy")
    assert (full.outcome, whole.outcome) == ("pass", "pass") and whole.accuracy.tolerance < 0.15


def test_seeded_inputs_are_owned_up_to():
    seeded = int8(workloads=write(TINY), calibration=shades("set", 3), preprocess="raw")
    assert seeded.quantization.source == "seeded" and "inputs and not on --calibration" in str(
        seeded.warnings
    )
    assert "Add --calibration" in str(int8(**colour_net()).warnings)


def test_scales_are_cached_by_content(monkeypatch):
    passes, measure = [], scales.channel_groups
    monkeypatch.setattr(scales, "channel_groups", lambda *given: passes.append(1) or measure(*given))

    def calibrate(gain=1, method=None):
        net = colour_net(gain=gain)
        workload = bench.load_workload(net["workloads"], net["weights"], preprocess="raw")
        planned = plan_calibration(workload, QuantizationOptions(calibration=Path("set"), method=method))
        return planned.scales("int8", lambda done, total: None).sha256

    shades("set", 4)
    first = calibrate()
    result = int8(**colour_net(), calibration="set", batches=2)
    assert (result.quantization.scales_sha256, len(passes)) == (first, 1)
    calibrate(method="entropy")
    assert len(passes) == 1
    for file in Path(".cache/bench/scales").iterdir():
        file.write_text("{")
    assert (calibrate(), len(passes)) == (first, 2)
    calibrate(gain=2)
    assert len(passes) == 3
    picture("set/0.png", "white")
    calibrate()
    assert len(passes) == 4


def test_a_file_of_scales_gives_the_same_engine_and_fits_no_other_net():
    net = colour_net()
    source = (net["workloads"], "--weights", net["weights"], "--preprocess", "raw")
    assert cli("calibrate", *source, "--calibration", shades("set", 4), "-o", "net.scales").returncode == 0
    direct = int8(**net, calibration="set", data=shades("more", 10))
    shutil.rmtree(".cache")
    write("\ufeff" + Path("net.scales").read_text().replace("\n", "\r\n"), "net.scales")
    saved = int8(**net, calibration="net.scales", data="more")
    assert (saved.workload.graph_sha256, saved.accuracy.data.items) == (direct.workload.graph_sha256, 6)
    with pytest.raises(bench.BenchError, match="made for other weights"):
        int8(**colour_net(gain=2), calibration="net.scales")
    with pytest.raises(bench.BenchError, match="made for colours, and do not fit alexnet"):
        int8(workloads="alexnet", calibration="net.scales")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--calibration set", "--calibration applies only to INT8"),
        ("--int8 --calibration missing", "missing: no such file or folder. --calibration"),
        ("--int8 --calibration empty", "nothing to calibrate on"),
        ("--int8 --calibration bad.scales", "not a file of scales"),
        ("--int8 --calibration new.scales", "Upgrade bench"),
        ("--int8 --calibration new.scales --max-error 1", "need the items themselves"),
        ("--int8 --calibrator mean", "Choose from max, percentile, entropy"),
        ("--int8 --keep-fp16 cnov", '--keep-fp16 "cnov" is not one of its layers'),
        ("--int8 --max-drop 1%", "needs trained weights"),
        ("--int8 --max-drop lots", "Give a percentage"),
        ("--int8 --max-error nan", "above 0"),
    ],
)
def test_bad_requests_are_refused_before_anything_runs(arguments, cause):
    Path("empty").mkdir()
    write("[" * 10**5, "bad.scales")
    write('{"format": 2}', "new.scales")
    done = cli("run", write(TINY), "--device", "cpu", *arguments.split())
    assert done.returncode == 2 and cause in done.stderr and not Path("results").exists()


def test_a_net_with_nothing_to_quantise_has_no_int8_figure():
    plain = int8(workloads=write(data(1, 3, 4, 4) + layer("ReLU")))
    assert (plain.status, plain.timing.median_ms) == (
        "unsupported",
        None,
    ) and "no convolution" in plain.reason
    assert int8(workloads=write(TINY), keep_fp16="*").reason == "--keep-fp16 leaves no layer in int8"


@given(st.permutations("abcdefgh"), st.sets(st.sampled_from("abcdefgh")))
def test_the_search_keeps_exactly_what_is_needed_however_they_are_ranked(ranked, needed):
    assert fewest(ranked, lambda kept: needed <= kept) == needed


def fragile_net(loudness=300):
    """The third of its layers reads one loud channel, which it ignores, beside the quiet ones that matter."""
    loud = np.diag(np.float32([1] * 7 + [loudness]))
    kernels = [np.eye(8), loud, np.diag([1] * 7 + [0]), np.eye(8), np.eye(8)]
    names = ["x", "a", "b", "c", "d", "y"]
    nodes = [onnx_nets.node("MatMul", [names[i], f"w{i}"], [names[i + 1]], f"layer{i}") for i in range(5)]
    weights = {f"w{i}": np.float32(kernel) for i, kernel in enumerate(kernels)}
    rows = np.random.default_rng(0).uniform(-2, 2, (200, 8)).astype(np.float32)
    np.savez("rows.npz", rows=rows, labels=rows[:, :7].argmax(1))
    return onnx_nets.save(onnx_nets.model(nodes, {"x": ["N", 8]}, weights))


def test_a_broken_engine_of_a_fragile_net_is_not_blamed_on_its_calibration(fake_gpu):
    device = fake_gpu(env="FAKE_CAPABILITY=8.7", fault="scale:layer4::50")
    result = int8(workloads=fragile_net(100), devices=device, calibration="rows.npz")
    assert result.quantization.rounding_error > result.accuracy.tolerance
    assert "Rounding explains only" in result.reason and "--calibrator" not in result.reason


def test_a_budget_finds_the_one_fragile_layer(fake_gpu):
    options = {
        "workloads": fragile_net(),
        "devices": fake_gpu(env="FAKE_CAPABILITY=8.7"),
        "calibration": "rows.npz",
    }
    assert "Rounding alone is off by" in int8(**options).reason
    by_hand = int8(**options, keep_fp16="layer2").workload.graph_sha256
    for budget in ({"max_error": 0.05}, {"max_drop": 5}):
        result = int8(**options, **budget)
        found = result.quantization
        assert (result.outcome, found.kept_layers, found.quantized_layers) == ("pass", ["layer2"], 4)
        assert (found.reached_error or found.reached_drop or 0) <= sum(budget.values())
        (again,) = json.loads(cli(*shlex.split(result.command)[1:], "--json").stdout)
        assert again["workload"]["graph_sha256"] == by_hand == result.workload.graph_sha256


def test_a_budget_that_holds_keeps_nothing_and_one_that_cannot_says_so():
    assert int8(workloads=write(BLOCKS), max_error=0.2).quantization.kept_layers == []
    assert int8(workloads=write(BLOCKS), max_error=1e-5).reason == "the budget leaves no layer in int8"


def test_the_paired_interval_is_agresti_and_min_s():
    counts = [794, 150, 86, 570]  # Agresti's survey of one group, asked twice
    theirs, ours = (np.repeat(pattern, counts).astype(bool) for pattern in ([1, 1, 0, 0], [1, 0, 1, 0]))
    assert paired_change(ours, theirs) == (-4, [-5.87, -2.12])
