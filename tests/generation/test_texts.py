"""Scoring a model that generates, on a running text or on prompts."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.core.errors import BenchError
from bench.core.notices import Warn
from bench.data.prose import read_prompts, read_prose
from bench.inputs import CALIBRATION_TEXT, OWN_TEXT
from bench.running.plan import load_workloads
from bench.study.files import save_study, studies_of
from bench.tasks.next_tokens import logit_error
from tests.support.generators import generated, planned, saved_generator
from tests.support.helpers import write

TEXT = "Le café est prêt. It is ready, and so are we; come and sit down."


def test_the_scores_are_those_of_the_library_s_own_loss(torch):
    import transformers

    folder = saved_generator(with_weights=True)
    result = generated(folder, data=write(TEXT, "text.txt"), batches=3, pipeline=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens, nats = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]), 0
    for start in range(1, len(tokens), 8):
        window = tokens[None, max(0, start - 9) : start + 8]
        labels = window.clone()
        labels[:, : min(start, 9)] = -100
        nats += model(window, labels=labels).loss.item() * int((labels >= 0).sum())
    metrics, count = result.accuracy.metrics, len(TEXT.encode()) - 1
    assert result.outcome == "pass" and result.accuracy.data.items == count
    assert list(metrics) == ["bits_per_byte", "perplexity", "same_token", "kl"]
    for side in ("value", "reference"):
        assert getattr(metrics["perplexity"], side) == pytest.approx(math.exp(nats / count), rel=1e-4)
        assert getattr(metrics["bits_per_byte"], side) == pytest.approx(nats / count / math.log(2), rel=1e-4)
    assert metrics["kl"].value < 1e-9 and "--data text.txt" in result.command and result.pipeline


def test_prompts_are_followed_through_the_reference_s_answers(torch):
    table = write(f"id,prompt\n1,Hi\n2,{'long ' * 9}\n", "prompts.csv")
    result = generated(
        saved_generator("t5", with_weights=True), data=table, pipeline=True, rate=5, duration=0.4
    )
    assert result.outcome == "pass" and result.accuracy.task == "prompts"
    assert result.accuracy.data.main[0] == "same_token" and 2 <= result.accuracy.data.items <= 16
    assert Warn.PROMPTS_CUT(count=1, length=9, longest=44) in result.warnings
    assert [stage.name for stage in result.pipeline.stages] == ["tokenize", "generate", "detokenize"]
    assert result.generation and result.scenarios[0].is_pipeline


def test_a_trained_model_gets_our_own_text_unless_it_has_no_tokenizer(torch):
    folder = saved_generator(with_weights=True)
    (cell,) = planned(folder)
    assert cell.generation_task.path is None and "--data" not in cell.command
    for file in Path(folder).glob("tokenizer*"):
        file.unlink()
    (cell,) = planned(folder)
    assert not cell.generation_task and cell.warnings[0].kind is Warn.NO_TOKENIZER
    with pytest.raises(BenchError, match="tokenizer"):
        planned(folder, data=write(TEXT, "text.txt"))


def test_weights_are_never_fitted_to_the_text_that_scores_them():
    scored, fitted = (set(read_prose(path).split("\n\n")) for path in (OWN_TEXT, CALIBRATION_TEXT))
    assert len(scored) > 20 and scored.isdisjoint(fitted)


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    Path("a.TXT").write_bytes("\ufeffone\r\ntwo\r\n\r\n".encode())
    Path("b.md").write_text("three")
    assert read_prose(Path("a.TXT")) == "one\ntwo"
    assert read_prose(tmp_path) == "one\ntwo\n\nthree"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "no text"), ("café".encode("latin-1"), "UTF-8"), ("text".encode("utf-16"), "UTF-16")],
)
def test_a_file_that_is_no_text_is_refused(content, message):
    Path("a.txt").write_bytes(content)
    with pytest.raises(BenchError, match=message):
        read_prose(Path("a.txt"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffID;Prompt\r\n1;Hi, you\r\n\r\n2;Why?\r\n"),
        ("a.csv", 'My prompts\nprompt,topic\n"Hi, you",a\nWhy?,b\n'),
        ("a.jsonl", '{"question": "Hi, you", "answer": "Hello"}\n{"question": "Why?", "answer": "So"}\n'),
    ],
)
def test_a_table_of_prompts_reads_the_same_however_it_was_saved(name, content):
    assert read_prompts(Path(write(content, name))) == ["Hi, you", "Why?"]


@given(st.integers(0, 1000), st.floats(-100, 100), st.floats(0, 1))
def test_the_error_of_logits_ignores_a_shift_but_not_a_scale(seed, shift, gain):
    logits = np.random.default_rng(seed).normal(size=50)
    assert logit_error(logits * (1 + gain) + shift, logits) == pytest.approx(gain, abs=1e-9)
    assert logit_error(np.where(logits == logits.max(), np.nan, logits), logits) == np.inf


def test_naming_its_task_does_not_ask_for_one_pass(torch):
    (cell,) = planned(
        saved_generator(with_weights=True), task="Text-Generation", data=write(TEXT, "text.txt")
    )
    assert cell.workload.generates and cell.generation_task.name == "text-generation"


def test_a_saved_study_plans_the_same_generations(torch):
    folder, text = saved_generator(with_weights=True), write(TEXT, "text.txt")
    (study,) = studies_of(
        [folder], {"prompt_tokens": "4,8", "new_tokens": 4, "data": text, "devices": "torch"}
    )
    save_study("study.toml", [(study, *load_workloads([study]))])
    ours = planned(folder, prompt_tokens="4,8", new_tokens=4, data=text)
    assert [cell.sha256 for cell in planned("study.toml")] == [cell.sha256 for cell in ours]
