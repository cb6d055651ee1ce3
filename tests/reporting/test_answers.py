import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.reporting.content import Report
from bench.reporting.details import details
from bench.results.schema import DeviceFacts
from bench.results.store import Stored
from tests.support.made_up import made_up, scored
from tests.support.results import changed, failed, real, slowed, stored


def report(results, *baseline):
    return Report(Stored(list(results), [], []), baseline)


def fastest(best):
    return best["latency"]


def test_squeezenet_against_alexnet():
    found = report([*stored("h100/warm"), *stored("cpu")])
    pair = next(d for d in found.workload_duels["h100"] if d.cell.workload == "squeezenet1.1")
    assert pair.phrases == {
        "Speed": "1.52× faster",
        "Engine": "33.1× smaller",
        "Parameters": "49.3× fewer",
        "MACs": "1.87× fewer",
        "Energy": "2.17× less",
        "Top-1": "+1.3 published top-1",
    }
    assert not pair.unlike


@pytest.mark.parametrize("verdict", ["fail", "vacuous", "unchecked"])
def test_only_what_passed_is_ranked(verdict):
    fast = changed(slowed(real("alexnet", "cpu", "fp32"), 0.01), precision="fp16", accuracy__verdict=verdict)
    found = report([*stored("cpu"), fast], "squeezenet1.1")
    pairs = [*found.workload_duels["cpu"], *found.precision_duels]
    ranked = [cell for best in found.best for cell in (best[goal.name] for goal in found.goals) if cell]
    ranked += [side for pair in pairs for side in (pair.cell, pair.base)]
    ranked += [mark.entry.cell for plot in found.plots for mark in plot.points]
    ranked += [row.fastest for row in found.matrices[0].rows if row.fastest]
    assert fast not in [cell.result for cell in ranked]
    assert [cell.result for cell in found.unranked] == [fast]


def test_a_baseline_is_a_workload_a_precision_or_a_device():
    found = report(stored(), "ResNet50", "INT8", "cpu")
    assert {d.base.workload for d in found.workload_duels["h100"]} == {"resnet50"}
    assert {d.base.result.precision for d in found.precision_duels} == {"int8"}
    assert all(d.base.device == "cpu" and "CPU against GPU" in d.unlike for d in found.device_duels["h100"])
    with pytest.raises(bench.BenchError, match='Did you mean "alexnet"'):
        report(stored(), "alexnt")
    with pytest.raises(bench.BenchError, match="two names of one kind"):
        report(stored(), "fp16", "fp32")


def test_measured_and_published_accuracy_are_never_mixed():
    def top1_against(baseline):
        pairs = report(stored("cpu"), baseline).workload_duels["cpu"]
        return {pair.cell.workload: pair.score[1] for pair in pairs if pair.cell.precision == "fp32"}

    top1 = top1_against("resnet50-timm")
    assert top1["squeezenet-trained"] == f"{65.4 - 92.6:+.1f} measured top-1"
    assert top1["alexnet"] == f"{57.1 - 80.38:+.1f} published top-1"
    assert top1_against("squeezenet-trained")["alexnet"] == "–"
    found = report(stored("cpu"), "resnet50-timm")
    measured, published = found.plots
    assert {p.entry.cell.workload for p in measured.points} == {"squeezenet-trained", "resnet50-timm"}
    assert {p.entry.cell.precision for p in published.points} == {"fp32"}
    assert "c3d" not in {p.entry.cell.workload for p in published.points}  # scored on another set


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(50, 59)), min_size=2, max_size=12))
def test_the_front_is_what_nothing_beats(pairs):
    net = real("alexnet", "cpu", "fp32")
    (plot,) = report(
        changed(net, workload__name=f"n{i}", timing__median_ms=ms, workload__published__top1=top1)
        for i, (ms, top1) in enumerate(pairs)
    ).plots
    unbeaten = {a for a in pairs if not any(b != a and b[0] <= a[0] and b[1] >= a[1] for b in pairs)}
    assert {(m.entry.cost, m.entry.value) for m in plot.points if m.entry.is_on_front} == unbeaten


def test_each_power_mode_is_a_cell_and_a_later_failure_hides_them_all():
    modes = [changed(real("alexnet"), telemetry__power_mode=mode) for mode in ("MAXN", "MAXQ")]
    (best,) = report(modes).best
    assert best.passing == 2 and best.odd_ones == [
        "Power mode: MAXQ for alexnet · fp16, MAXQ · batch 1, and MAXN for the rest"
    ]
    (best,) = report([*modes, failed(modes[0])]).best
    assert fastest(best) is None and len(best.cells) == 1


def test_a_later_plain_run_keeps_the_scores():
    first = real("resnet50-timm", "cpu", "fp32")
    plain = changed(first, created="2999", accuracy__data=None)
    assert report([first, plain]).cells[0].scored is first
    assert report([first, changed(plain, workload__graph_sha256="other")]).cells[0].scored is None


def test_a_run_that_never_reached_its_device_belongs_to_the_cell_that_it_asked_for():
    result = real("alexnet", "h100", "int8")
    lost = failed(
        result, device=DeviceFacts("h100", "unknown"), backend__version="unknown", quantization=None
    )
    assert fastest(report([result, lost]).best[0]) is None
    (cell,) = report([changed(lost, created="2000"), result]).cells
    assert cell.is_ranked and cell.device == "h100"


def test_a_segmentation_net_is_not_the_fastest_classifier():
    found = report(stored("h100"))
    assert found.best[0].task == "classification" and fastest(found.best[0]).workload != "fpn-seg"
    assert not {"fpn-seg", "c3d", "bert-base"} & {pair.cell.workload for pair in found.workload_duels["h100"]}


def test_an_int8_engine_never_shows_the_published_score():
    found = report(stored("cpu"))
    pairs = [pair for pair in found.workload_duels["cpu"] if pair.cell.precision == "int8"]
    assert pairs and not any(pair.top1 for pair in pairs)
    shown = {precision: dict(details(real("alexnet", "cpu", precision))) for precision in ("fp32", "int8")}
    assert "Published top-1" in shown["fp32"].keys() - shown["int8"].keys()


def test_int8_s_gain_and_cost_are_in_one_row_and_a_slow_down_is_a_loss():
    nets = [made_up("n", 4, 80, precision="fp32"), made_up("n", 1, 80), made_up("n", 2, 77, precision="int8")]
    found, rows = report(nets), {}
    for trade in found.trades["gpu"]:
        pair, columns = trade.duel, trade.findings
        rows[pair.cell.precision, pair.base.precision] = [
            (columns[c].text, columns[c].tone) for c in ("Speed", "Score")
        ]
    assert rows["int8", "fp32"] == [("2.00× faster", "gain"), ("-3.0 ±0.4 top-1", "loss")]
    assert rows["int8", "fp16"][0] == ("2.00× slower", "loss") and rows["fp16", "fp32"][1][1] == ""


def test_float_and_int8_share_a_plot_with_names_and_error_bars():
    half = made_up("net", 2, 90, accuracy__held_out=scored(70, items=450))
    (plot,) = report([half, made_up("net", 1, precision="int8", accuracy__data=scored(69, items=450))]).plots
    assert [(mark.name, mark.entry.value) for mark in plot.points] == [
        ("net · int8", 69),
        ("net · fp16", 70),
    ]
    assert all(mark.label and mark.lines for mark in plot.points)


def test_the_note_on_unlike_conditions_names_the_row():
    nets = [made_up("a", 1), made_up("b", 1), made_up("c", 1, telemetry__throttling=["thermal"])]
    found = report(nets)
    note = ["Throttling: thermal for c · fp16 · batch 1, and none for the rest"]
    assert found.best[0].odd_ones == found.charts["latency"][0].unlike == note
    assert {cell.workload: own for cell, own in found.matrices[0].odd.items()} == {
        "c": ["Throttling: thermal"]
    }


def test_a_conversion_is_not_shown_under_a_layer_s_name():
    (chart,) = report([real("alexnet", "h200", "fp16")]).charts["layer-time"]
    labels = [bar.label.rpartition(" · ")[0] for bar in chart.bars]
    assert labels.count("fc8") == 1 and {"(reshape_after_fc8)", "(reformat before conv1)"} <= set(labels)
