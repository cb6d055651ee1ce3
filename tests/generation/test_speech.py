"""Speech recognition, held to the pipeline of transformers."""

import os

import numpy as np
import pytest

import bench
from bench.core.errors import BenchError
from bench.core.notices import Warn
from bench.devices.connection import Connection
from bench.tasks.speech import DeviceLogits, SpeechRecognition
from tests.support.generators import planned
from tests.support.speech import CONTEXT, RATE, WINDOW_SECONDS, babble, saved_ctc, saved_sounds, saved_whisper

pytestmark = pytest.mark.usefixtures("torch")


def piped(folder, sound, **keywords):
    import transformers

    return transformers.pipeline("automatic-speech-recognition", folder)(sound, **keywords)["text"].strip()


def run(folder, **keywords):
    (result,) = bench.run(folder, **{"devices": ["cpu"], "threads": 1} | keywords)
    return result


@pytest.fixture(scope="module")
def whisper(torch, tmp_path_factory):
    """The model, and sounds whose transcripts are the pipeline's. One is longer than two windows."""
    folder = tmp_path_factory.mktemp("speech")
    model, sounds = saved_whisper(folder / "model"), [babble(s, n) for n, s in enumerate((1, 2, 4.5, 0.4))]
    greedy = {"num_beams": 1, "max_new_tokens": None}
    texts = [
        piped(model, sound, return_timestamps=len(sound) > WINDOW_SECONDS * RATE or None, **greedy)
        for sound in sounds
    ]
    assert len(set(texts)) == 4 and len(texts[2].split()) > CONTEXT, texts
    return model, saved_sounds(folder / "sounds", sounds, [*texts, "of a file that is missing"])


def test_whisper_writes_the_pipeline_s_transcripts_however_few_tokens_are_timed(whisper):
    model, data = whisper
    result = run(model, data=data, new_tokens=3, batches=[2], devices=["torch"])  # its cache has a fixed size
    assert (result.outcome, result.accuracy.task) == ("pass", "speech-recognition"), result.reason
    wer, scores = result.accuracy.metrics["wer"], result.accuracy.data
    assert (wer.value, wer.reference, wer.is_higher_better) == (0, 0, False)
    assert (scores.items, scores.unreadable_items) == (4, ["item 4 (no such file)"])
    assert Warn.UNREADABLE_ITEMS(count=1, total=5, named="item 4 (no such file)", more="") in result.warnings
    assert list(result.workload.inputs["input_ids"]) == [2, 4]  # start, language, task, no timestamps


def test_whisper_s_real_time_factor_is_of_the_work_that_the_device_did(whisper, monkeypatch):
    model, data = whisper
    counts, decode, call = [], Connection.decode, DeviceLogits.__call__

    def counting(self, forced, rows, is_first):
        counts.append((is_first, forced.shape[1]))
        return decode(self, forced, rows, is_first)

    def scoring(self, features, tokens):
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(Connection, "decode", counting)
            return call(self, features, tokens)

    monkeypatch.setattr(DeviceLogits, "__call__", scoring)
    result = run(model, data=data, new_tokens=3, limit=1)  # the long sound
    (prefills, steps), timed = np.sum(counts, axis=0), result.generation
    seconds = prefills * timed.first_token_ms / 1000 + steps / timed.tokens_per_second
    assert (result.accuracy.data.items, result.accuracy.metrics["wer"].value) == (1, 0) and prefills >= 3
    assert result.timing.realtime_factor == pytest.approx(4.5 / seconds, rel=1e-3)


def test_whisper_without_data_counts_a_window_for_each_generation(whisper):
    result = run(whisper[0], new_tokens=3, batches=[2])
    timed = result.generation
    seconds = timed.first_token_ms / 1000 + 2 * 2 / timed.tokens_per_second
    assert result.outcome == "pass"
    assert result.timing.realtime_factor == pytest.approx(2 * WINDOW_SECONDS / seconds, rel=1e-3)


def test_a_decoder_that_is_wrong_only_for_real_sounds_fails(whisper, monkeypatch):
    call = DeviceLogits.__call__
    monkeypatch.setattr(DeviceLogits, "__call__", lambda self, sound, tokens: call(self, -sound, tokens))
    result = run(whisper[0], data=whisper[1], new_tokens=3)
    assert result.accuracy.verdict == "fail" and "its word error rate is" in result.reason
    assert result.accuracy.metrics["wer"].reference == 0


def test_one_pass_of_whisper_refuses_sounds(whisper):
    with pytest.raises(BenchError, match="transcribes by generating"):
        planned(whisper[0], data=whisper[1], task="speech-recognition", dims={"sequence": 8})


@pytest.fixture(scope="module")
def ctc(torch, tmp_path_factory):
    """The model takes a mask, so filling a row changes nothing. The engine will hold 20 s."""
    folder = tmp_path_factory.mktemp("speech")
    model = saved_ctc(folder / "model", has_a_mask=True)
    sounds = [babble(seconds, seed) for seed, seconds in enumerate((0.73, 41.3, 20, 3))]
    texts = [piped(model, sound, chunk_length_s=20) for sound in sounds]
    assert len(texts[1].split()) > 50, texts
    return model, saved_sounds(folder / "sounds", sounds, texts)


def test_a_ctc_model_writes_the_pipeline_s_transcripts(ctc):
    result = run(ctc[0], data=ctc[1], batches=[2])
    assert (result.outcome, result.accuracy.task) == ("pass", "speech-recognition"), result.reason
    wer = result.accuracy.metrics["wer"]
    assert (wer.value, wer.reference, result.accuracy.data.items) == (0, 0, 4)
    assert list(result.accuracy.outputs) == ["logits"]  # the mask does not cut the check short
    assert list(result.workload.inputs["input_values"]) == [2, 20 * RATE]
    seconds, rows = 0.73 + 41.3 + 20 + 3, 6
    assert result.timing.realtime_factor == pytest.approx(seconds / rows * result.timing.throughput, rel=1e-3)


def test_a_ctc_engine_that_ruins_the_transcripts_fails(ctc, monkeypatch):
    infer, has_answered = Connection.infer, []

    def reversed_while_scoring(self, *arguments):
        outputs = infer(self, *arguments)
        return outputs | {"logits": outputs["logits"][:, ::-1]} if has_answered else outputs

    def answers(self, outputs, real=SpeechRecognition.answers):
        has_answered.append(True)
        return real(self, outputs)

    monkeypatch.setattr(SpeechRecognition, "answers", answers)
    monkeypatch.setattr(Connection, "infer", reversed_while_scoring)
    result = run(ctc[0], data=ctc[1], batches=[2])
    assert result.accuracy.verdict == "fail" and "its word error rate is" in result.reason


def test_a_ctc_model_with_no_mask_hears_a_short_sound_repeated_and_a_long_one_in_pieces():
    model, short, long = saved_ctc(), babble(0.3), babble(1 + 4 * 0.68, 1)
    (row,) = bench.load_workload(model).card.speech.rows(short, RATE, ["input_values"])
    assert abs(row["input_values"].std() - 1) < 0.05  # as the model would hear the sound alone
    data = saved_sounds("sounds", [long], [piped(model, long, chunk_length_s=1)])
    wer = run(model, data=data, dims={"samples": RATE}).accuracy.metrics["wer"]
    assert (wer.value, wer.reference) == (0, 0)
    result = run(model, data=saved_sounds("short", [short], ["a word"]))
    assert Warn.SOUNDS_REPEATED(count=1, seconds=1) in result.warnings
    result = run(model, dims={"samples": RATE})
    assert result.timing.realtime_factor == pytest.approx(result.timing.throughput, rel=1e-3)


@pytest.mark.skipif("BENCH_SPEECH" not in os.environ, reason="takes minutes: set BENCH_SPEECH=1")
def test_the_real_models_have_the_word_error_rates_of_their_pipelines(hub, shared):
    models = ["hf:openai/whisper-tiny", "hf:facebook/wav2vec2-base-960h"]
    results = bench.run(models, weights="trained", data=shared / "data/speech", devices=["cpu"])
    rates = [result.accuracy.metrics["wer"] for result in results]
    assert [result.outcome for result in results] == ["pass", "pass"]
    assert [(round(wer.value, 2), round(wer.reference, 2)) for wer in rates] == [(2.82, 2.82), (1.41, 1.41)]
