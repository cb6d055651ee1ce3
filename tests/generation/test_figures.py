"""The commands that read results, on made-up results of models that generate."""

import csv
import json
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import bench
from bench.cli import terminal
from bench.cli.analyses import print_comparison, print_history, print_pick
from bench.cli.results import print_device
from bench.core.errors import BenchError
from bench.reporting import gate
from bench.results.cells import cells_of
from bench.results.schema import Accuracy, Metric
from tests.reporting.test_browser import MISPLACED
from tests.support.made_up import generating, made_up, scored
from tests.support.results import changed, failed

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def field():
    return [
        result
        for prompt, first in ((128, 200), (512, 800))
        for result in (
            generating(SMOL, 20, prompt, first_ms=first),
            generating(SMOL, 50, prompt, first_ms=0.8 * first, loss=0.2, same=97, precision="int8"),
            generating(SMOL, 80, prompt, first_ms=1.1 * first, loss=6, same=80, precision="int4"),
            generating("gpt2", 30, prompt, first_ms=first / 4 + 400, loss=0.1, tokens=3400),
        )
    ]


def one_pass(name=SMOL, ms=1):
    net = generating(name, 1).workload
    return made_up(
        name, ms, precision="fp32", day=1, workload=changed(net, dims=None, outputs={"logits": [1, 128, 99]})
    )


def speech():
    def transcribing(result, wer, factor):
        data = scored(wer, "speech", 5, metric="wer", is_higher_better=False)
        accuracy = Accuracy("pass", "pytorch", 1e-6, task="speech-recognition", data=data)
        return changed(result, accuracy=accuracy, timing__realtime_factor=factor)

    whisper = generating("whisper", 90, workload__dims={"new_tokens": 64})
    return [transcribing(whisper, 2.8, 30), transcribing(made_up("wav2vec2", 5), 1.4, 9)]


def named(result):
    return result.workload.name, result.precision, result.generation.prompt_tokens


def objections(result, *others):
    (cell,) = cells_of([result], among=[*others, result])
    return " ".join(map(str, cell.evidence.objections()))


def test_the_terminal_s_tables_fit_80_columns_and_have_no_items(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_WIDTH_IN_A_PIPE", 80)
    print_device([*field(), failed(generating(SMOL, 1, precision="bf16"), status="unsupported")])
    said = capsys.readouterr().out
    rows = [" ".join(line.split()) for line in said.splitlines()]
    assert max(map(len, said.splitlines())) <= 80 and "…" not in said and "item" not in said.lower()
    assert "512+64 int4 80.0 880 300 MB 0.200 80.0 pass" in rows
    assert "128+64 int4 79.9–80.1 1,008 7.81 582 18.8 62.0" in rows
    assert "512+64 int4 1.060 (1.000) 21.2 (20.0) 6.00 (5.90)" in rows


def test_pick_ranks_by_tokens_at_each_size_and_guards_the_quality():
    found = bench.pick(field())
    assert found.by == "tokens"
    assert [named(one.best.cell.result) for one in found.answers] == [
        (SMOL, "int8", 512),
        (SMOL, "int8", 128),
    ]
    assert all(one.best.figures["score"].text == "1.002" for one in found.answers)
    assert named(bench.pick(field(), max_drop=10).best) == (SMOL, "int4", 512)
    assert named(bench.pick(field(), by="first-token", dims="prompt_tokens=128").best) == (SMOL, "int8", 128)
    assert named(bench.pick(field(), by="first-token", min_tokens="25/s").best) == ("gpt2", "fp32", 512)


def test_a_limit_that_only_the_short_prompt_meets_gives_that_one(capsys):
    print_pick(bench.pick([one_pass(), *field()], by="tokens", max_first_token=500))
    said = capsys.readouterr().out
    assert said.startswith("Best for text-generation at 128+64 tokens, by generation speed, with time to the")
    assert "Nothing fits for text-generation at 512+64 tokens" in said
    assert (
        "chooses 97.0% of its reference's next tokens" in said
        and "items/s" not in said
        and said.count("is 6% worse") == 2
    )


def test_a_longer_answer_is_another_size():
    found = bench.pick([generating("a", 10, new=256), generating("b", 99, new=16)])
    assert [one.size for one in found.answers] == ["128+256 tokens", "128+16 tokens"]


def test_vocabularies_are_ranked_together_only_by_bits_per_byte():
    found = bench.pick(field(), by="score")
    assert found.contest.scores.title == "measured bits per byte on 3,000 to 3,400 tokens of prose"
    assert [one.size for one in found.answers] == ["512+64 tokens", "128+64 tokens"]
    assert all("gpt2" in one.ties[0].name for one in found.answers)
    (change,) = bench.compare([generating("a", 9)], [generating("a", 9, tokens=1000)]).changes
    assert list(change.metrics) == ["bits_per_byte"] and not change.regressions


def test_one_pass_of_the_same_model_is_kept_apart():
    results = [generating(SMOL, 20), one_pass()]
    assert [cell.is_ranked for cell in cells_of(results)] == [True, True]
    assert bench.pick(results, task="text-generation", by="latency").best is results[0]
    with pytest.raises(BenchError, match="No cell of BASE"):
        bench.compare(results[:1], results[1:])


def test_transcripts_compete_by_errors_and_real_time_but_not_by_latency():
    assert bench.pick(speech()).best.workload.name == "wav2vec2"
    found = bench.pick(speech(), min_score=5)
    assert (found.by, found.best.workload.name, len(found.answers)) == ("realtime", "whisper", 1)
    assert [one.size for one in bench.pick(speech(), by="latency").answers] == ["64 tokens", "one pass"]


def test_real_time_factors_without_sounds_are_of_the_timed_sizes():
    assert (
        len(bench.pick([changed(one, accuracy__data=None) for one in speech()], by="realtime").answers) == 2
    )


@pytest.mark.parametrize(("errors", "is_picked"), [(0, True), (3, False)])
def test_a_reference_with_no_word_errors_still_limits_the_loss(errors, is_picked):
    metric = Metric(errors, [0, 5], "%", False, 0, [0, 1], errors, [errors - 1, errors + 1])
    result = changed(speech()[0], precision="int8", accuracy__data__metrics={"wer": metric})
    assert [bool(bench.pick([result], max_drop=limit).best) for limit in (None, 2)] == [is_picked] * 2


def test_a_figure_of_items_names_the_one_to_use():
    assert "Use --by tokens." in " ".join(bench.pick(field(), by="throughput").notes)
    with pytest.raises(BenchError, match="Use --on token-energy"):
        bench.history(field(), on="energy")


def test_objections_have_remedies_that_work_for_a_decoder():
    lossy = objections(generating("a", 9, loss=6, precision="int4"))
    assert (
        "6% worse than the reference in bits per byte on 3,000 tokens of prose (1.060 against 1.000)" in lossy
    )
    assert "bench tune" in lossy and "layers" not in lossy
    changing = objections(generating("a", 9, same=70, precision="int4"))
    assert "70.0% of its next tokens" in changing and "labelled" not in changing
    unscored = generating("a", 9, precision="int8", accuracy__data=None)
    assert "Save its tokenizer" in objections(unscored)
    assert not objections(changed(unscored, workload__weights="seeded"))


@pytest.mark.parametrize("other", [{"options": {"scheme": "coarse"}}, {"backend__name": "openvino"}])
def test_a_failure_of_another_scheme_or_runtime_says_nothing_of_this_one(other):
    good = generating("a", 9, precision="int4")
    bad = changed(generating("a", 9, new=32, precision="int4"), status="failed", accuracy__verdict="fail")
    assert "in another run it failed" in objections(good, bad).lower()
    assert not objections(good, changed(bad, **other))


def test_a_pass_on_a_short_prompt_does_not_clear_a_failure_on_a_long_one():
    long = changed(failed(generating("a", 9, 512)), created="2020")
    assert "--prompt-tokens 512" in objections(generating("a", 9), long)
    assert not objections(generating("a", 9), long, generating("a", 9, 512))


def test_the_gate_compares_tokens_at_the_same_size_and_latency_for_the_rest(capsys):
    base = [generating("a", 100), generating("a", 10, new=16), made_up("net", 2)]
    new = [generating("a", 80, day=1), generating("a", 10, new=32), made_up("net", 2)]
    found = bench.compare(base, new)
    assert [c.regressions for c in found.changes if c.regressions] == [
        ["it generates 20.0% fewer tokens a second"]
    ]
    assert (len(found.missing), len(found.added)) == (1, 1)
    print_comparison(found)
    for text in (capsys.readouterr().out, gate.summary(found)):
        assert "Base tokens/s" in text and "Base ms" in text
    later = bench.compare(base[:1], [generating("a", 100, first_ms=200)], on="first-token")
    assert later.changes[0].regressions == ["its first token takes 100.0% longer"]


def test_the_gate_fails_on_a_real_rise_in_kl_but_not_on_rounding():
    base = [generating("a", 9)]
    assert not bench.compare(base, [generating("a", 9, loss=1e-8)]).has_regressed
    assert (
        "KL rose from 1.0e-12 to 0.100"
        in bench.compare(base, [generating("a", 9, loss=3)]).changes[0].regressions
    )


def test_history_follows_tokens(capsys):
    runs = [generating("a", 100 if day < 3 else 70, day=day) for day in range(6)]
    print_history(bench.history([*runs, made_up("net", 2)]))
    said = capsys.readouterr().out
    assert "100 -> 70.0 tokens/s (-30.0%, slower)" in said and "First ms" in said


def test_exports_have_every_figure():
    results = [generating("a", 40, workload__weights="seeded", accuracy__data=None, loss=3)]
    (row,) = csv.DictReader(bench.report(results, "report.csv").read_text().splitlines())
    expected = {
        "tokens_per_second": 40,
        "tokens_per_second_low": 39.96,
        "p99_token_ms": 37.5,
        "bandwidth_share": 0.62,
    }
    assert {key: float(row[f"generation_{key}"]) for key in expected} == pytest.approx(expected)
    assert (row["throughput"], row["new_tokens"], row["metric_kl"]) == ("", "64", "0.1")
    document = json.loads(bench.report(field(), "report.json").read_text())
    assert [duel["gains"]["speed"] for duel in document["precisions"]] == [2.5, 4, 2.5, 4]
    assert all(duel["gains"]["speed"] in (1.5, 2 / 3) for duel in document["workloads"])


def test_the_markdown_report_has_tokens_and_the_quality_that_they_cost():
    text = bench.report(field(), "report.md").read_text()
    assert "| Tokens/s | First token ms |" in text and "| KL | Same token % |" in text
    assert "items/s" not in text.lower() and "Top-1" not in text
    for table in (block.splitlines() for block in text.split("\n\n") if block.startswith("|")):
        assert len({line.count("|") for line in table}) == 1


def test_plots_draw_tokens():
    def texts(kind, **keywords):
        canvas = bench.plot(field(), kind, **keywords)
        return " ".join(
            [canvas.axes[0].get_xlabel(), *(t.get_text() for t in canvas.texts + canvas.axes[0].texts)]
        )

    assert "(tokens/s)" in texts("latency") and "first token (ms)" in texts("latency", on="first-token")
    assert "Generation speed (tokens/s) by prompt tokens" in texts("scaling")
    tradeoff = texts("tradeoff", dims="prompt_tokens=128")
    assert "Bits per byte against generation speed: 128+64 tokens" in tradeoff and "512" not in tradeoff


@pytest.mark.slow
def test_the_page_picks_as_the_command_does(chromium_path):
    results, errors = [*field(), *speech(), made_up("net", 2)], []
    questions = [
        {},
        {"by": "tokens", "max_first_token": 500},
        {"by": "first-token", "min_tokens": 25},
        {"by": "score"},
        {"min_score": 1.1},
        {"max_drop": 10},
        {"min_tokens": 999},
        *({"task": "speech-recognition"} | more for more in ({}, {"min_score": 5}, {"by": "latency"})),
    ]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path).new_page(offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(Path(bench.report(results, "report.html")).resolve().as_uri())
        for question in questions:
            found = bench.pick(results, **question).decision
            page.locator("#pick form button").click()
            for name, value in question.items():
                if name == "task":
                    page.locator("#pick [name=contest]").select_option("1")
                elif name == "by":
                    page.locator("#pick [name=by]").select_option(value)
                else:
                    page.locator(f"#pick [name={name[4:].replace('_', '-')}]").fill(str(value))
            assert page.locator("#pick h3").inner_text() == (
                found.best.name if found.best else "Nothing fits"
            )
            losers = page.locator("#pick .losers li").all_text_contents()
            assert losers == [f"{loser.name}: {why}" for loser, why in found.losers], question
            assert page.locator("#pick .size").count() == len(found.other_sizes)
        assert not page.evaluate(MISPLACED) and page.locator("#generating [data-h='Items/s']").count() == 0
    assert not errors
