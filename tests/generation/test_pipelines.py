"""--pipeline for models that generate, whose steps are held to transformers' own `generate`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.agent.backends.decoding import HostDecoder, Sizes
from bench.agent.scenarios.pipeline import answer
from bench.agent.scenarios.planned import PlannedPipeline
from bench.data.texts import as_item
from bench.tasks.plans import plan_steps
from bench.workloads.generating import generating
from tests.support.generators import saved_generator
from tests.support.speech import babble, saved_sounds, saved_whisper

pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.slow]
PROMPTS = ["One", "Two", "A prompt that is too long", "é", "Five"]


class Reference(HostDecoder):
    """Has the model itself for its engines."""

    def __init__(self, generator):
        super().__init__(Sizes(0, 0, 0))
        self._generator = generator

    def feed_prompt(self, prompt):
        self._fed = np.zeros((len(prompt["input_ids"]), 0), np.int64)
        return self._last_logits()

    def feed_token(self, tokens, position):
        self._fed = np.column_stack([self._fed, tokens])
        return self._last_logits()

    def _last_logits(self):
        return next(self._generator.logits(self._prompt, self._fed, 1000))[:, -1]


def loaded(folder, prompt_tokens=(), new_tokens=()):
    return generating([bench.load_workload(folder)], prompt_tokens, new_tokens)[0]


def answers(workload, items):
    plan = plan_steps(workload)
    pipeline = PlannedPipeline(plan.to_json(), plan.files)
    return answer(pipeline.stages(pipeline.decoder_stages(Reference(workload.generator))), items)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_prompts_of_any_lengths_get_the_library_s_answers(kind):
    workload = loaded(saved_generator(kind, with_weights=True), [9], [6])
    model, tokenizer = workload.generator.model, workload.generator.read_tokenizer()

    def theirs(text):
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, -9:]
        return model.generate(tokens, max_new_tokens=6)[0, 1 if kind == "t5" else tokens.shape[1] :].tolist()

    model.generation_config.eos_token_id = theirs(PROMPTS[0])[:3][-1]
    found, expected = answers(workload, [as_item([text]) for text in PROMPTS]), list(map(theirs, PROMPTS))
    assert [one["tokens"].tolist() for one in found] == expected and len(expected[0]) <= 3
    assert [one["text"] for one in found] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("settings", [{}, {"language": "de", "max_initial_timestamp_index": 5}])
def test_whisper_s_loop_writes_the_library_s_transcripts(settings):
    from bench.frontends.torch.speech import Transcriber

    workload = loaded(saved_whisper())
    vars(workload.generator.model.generation_config).update(settings)
    sounds = [babble(seconds, seed) for seed, seconds in enumerate([0.3, 2, 4.5, 1.2, 2.004, 7])]
    saved_sounds("sounds", sounds, [])
    found = answers(workload, [Path(f"sounds/{number}.wav").read_bytes() for number in range(len(sounds))])
    theirs = Transcriber(workload.card.speech, workload.generator)
    assert [one["text"] for one in found] == [theirs.texts([sound])[0] for sound in sounds]
    assert len({one["text"] for one in found}) == len(sounds) and found[-1]["windows"] > 3

    workload.generator.model.generation_config.repetition_penalty = 1.5
    with pytest.raises(bench.BenchError, match='cannot follow "repetition_penalty"'):
        plan_steps(replace(workload))


def test_whisper_is_scored_on_its_pipeline_s_transcripts():
    from bench.frontends.torch.speech import Transcriber

    workload, sounds = loaded(saved_whisper()), [babble(seconds, 1) for seconds in (1, 3, 0.5)]
    theirs = Transcriber(workload.card.speech, workload.generator)
    data = saved_sounds("sounds", [*sounds, sounds[0]], [*(theirs.texts([one])[0] for one in sounds), "bad"])
    Path("sounds/3.wav").write_text("no sound")
    (result,) = bench.run("whisper", devices="torch", threads=1, data=data, pipeline=True, batches=2)
    assert result.outcome == "pass", result.reason
    assert [stage.name for stage in result.pipeline.stages] == ["decode", "prepare", "generate", "detokenize"]
    assert (result.metrics["wer"].value, result.accuracy.data.unreadable) == (0, 1)
    assert result.timing.realtime_factor > 0
