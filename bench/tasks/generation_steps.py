"""Plans the steps around a model that generates, and holds them to its own library."""

import numpy as np

from bench.agent.steps import generating, tokens, whisper
from bench.core.errors import BenchError
from bench.core.sizes import NEW_TOKENS
from bench.data.prose import PromptSet
from bench.data.sets import ItemSet
from bench.data.sound_steps import PREPARE, decoding_step
from bench.data.steps import StepPlan, as_npy, made_once, on_batch, on_each
from bench.data.text_steps import PROBES, TOKENIZE, definition_in, other_tokens
from bench.frontends.tokenizing import DEFINITION, saved_files
from bench.tasks.language import RunningText, Tokenized
from bench.tasks.speech import Transcription
from bench.workloads.workload import Workload

GENERATE, DETOKENIZE = "generate", "detokenize"
_CHECKED_PROMPTS = 256
_FILTERS = "mel_filters.npy"


def generation_steps(workload: Workload, items: ItemSet | None = None) -> StepPlan:
    """The steps are checked on the `items` too, if those are prompts."""
    if workload.card.speech:
        return _for_whisper(workload)
    if workload.generator.encoder_input:
        raise BenchError(f"{workload.name}: it reads neither text nor speech, so no steps are known for it.")
    generator, words = workload.generator, Tokenized(workload)
    file = definition_in(saved_files(words.library), workload.name, words.library)
    loading = {"splits_marks": bool(words.library.split_special_tokens)}
    loaded = tokens.load_tokenizer(file, None, splits_marks=loading["splits_marks"])
    for text in (*PROBES, *(items.texts[:_CHECKED_PROMPTS] if isinstance(items, PromptSet) else ())):
        if loaded.encode(text, add_special_tokens=False).ids != words.tokens(text):
            raise other_tokens(workload.name, words.library)
    tokenizer = made_once(tokens.load_tokenizer, DEFINITION, **loading)
    marks = {"before": words.before, "after": words.after, "length": words.length}
    return StepPlan(
        takes="text",
        task=RunningText.name,
        before=[
            on_each(TOKENIZE, tokens.read_texts, most=1),
            on_each(TOKENIZE, generating.tokenize_prompt, tokenizer=tokenizer, **marks).needing("tokenizers"),
        ],
        generate=on_batch(
            GENERATE,
            generating.generate_tokens,
            first_tokens=generator.first_tokens if generator.has_encoder else [],
            new_tokens=workload.options.dims[NEW_TOKENS],
            ends=list(map(int, generator.end_tokens)),
        ),
        after=[on_each(DETOKENIZE, generating.detokenize, tokenizer=tokenizer).needing("tokenizers")],
        files={DEFINITION: file},
    )


def _for_whisper(workload: Workload) -> StepPlan:
    from bench.frontends.torch.speech import whisper_rules

    speech = workload.card.speech
    assert speech
    rules, extractor = whisper_rules(speech, workload.generator), speech.extractor
    filters = np.ascontiguousarray(extractor.mel_filters.T, np.float32)
    sizes = {"width": extractor.n_fft, "hop": extractor.hop_length, "window": extractor.n_samples}
    probe = np.random.default_rng(0).uniform(-0.5, 0.5, speech.rate).astype(np.float32)
    theirs = extractor(probe, sampling_rate=speech.rate, return_tensors="np")["input_features"][0]
    if not np.allclose(whisper.log_mel(probe, filters, **sizes)["features"], theirs, atol=1e-3):
        raise BenchError(
            f"{workload.name}: its feature extractor has a setting, such as dither, that a device's steps "
            "cannot follow."
        )
    tokenizer = made_once(tokens.load_tokenizer, DEFINITION)
    return StepPlan(
        takes="sound",
        task=Transcription.name,
        before=[
            decoding_step(speech.rate),
            on_each(PREPARE, whisper.log_mel, filters=made_once(whisper.load_filters, _FILTERS), **sizes),
        ],
        generate=on_batch(GENERATE, whisper.transcribe, frames=theirs.shape[1], rules=rules),
        after=[on_each(DETOKENIZE, whisper.spell_transcript, tokenizer=tokenizer).needing("tokenizers")],
        files={
            DEFINITION: definition_in(saved_files(speech.tokenizer), workload.name, speech.tokenizer),
            _FILTERS: as_npy(filters),
        },
    )
