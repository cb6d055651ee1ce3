"""Plans the steps around a CTC model, and holds them to its own feature extractor and tokenizer."""

from typing import Any

import numpy as np

from bench.agent.steps import sounds
from bench.core.errors import BenchError
from bench.data.passes import for_each_item, in_passes, lengths_of
from bench.data.sets import WorkloadLike
from bench.data.steps import Step, StepPlan, on_batch, on_each
from bench.frontends.tokenizing import LOCK

PREPARE = "prepare"
# A tokenizer that cleans up its text removes the space before each of these, and that after a lone quote.
_JOINED = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")


def decoding_step(rate: int) -> Step:
    return on_each("decode", sounds.decode_sound, rate=rate).needing("soundfile", "soxr")


def ctc_input_steps(workload: WorkloadLike) -> StepPlan:
    speech, inputs = workload.card.speech, workload.summary().inputs
    assert speech
    fed, (field, hop) = list(inputs)[:2], speech.framing
    least, most = lengths_of(workload, inputs[fed[0]].shape[-1])
    normalizes = bool(getattr(speech.extractor, "do_normalize", False))
    settings: dict[str, Any] = {"length": most, "field": field, "hop": hop, "normalizes": normalizes}
    probe = np.linspace(-0.1, 0.5, most, dtype=np.float32)
    (ours,), (theirs,) = sounds.split_sound(probe, {}, **settings), speech.rows(probe, most, fed[:1])
    if not np.allclose(ours, theirs[fed[0]], atol=1e-5):
        raise BenchError(
            f"{workload.name}: its {type(speech.extractor).__name__} does more than normalise a sound, "
            "which a device's steps cannot follow."
        )
    pad = on_batch(PREPARE, sounds.pad_sound_passes, inputs=[(n, inputs[n].dtype) for n in fed], least=least)
    plan = StepPlan("sound", [decoding_step(speech.rate), on_each(PREPARE, sounds.split_sound, **settings)])
    return in_passes(plan, pad, workload, fed)


def ctc_text_steps(workload: WorkloadLike) -> StepPlan:
    speech, outputs = workload.card.speech, workload.summary().outputs
    assert speech
    tokenizer, count = speech.tokenizer, speech.model.config.vocab_size
    with LOCK:
        tokens = tokenizer.convert_ids_to_tokens(list(range(count)))
    space = getattr(tokenizer, "replace_word_delimiter_char", " ")
    marks = {getattr(tokenizer, "word_delimiter_token", None): space, tokenizer.pad_token: ""}
    is_lowered = getattr(tokenizer, "do_lower_case", False)
    names = [marks.get(token, token.lower() if is_lowered else token) for token in tokens]
    joined = _JOINED if tokenizer.clean_up_tokenization_spaces else ()
    probe = [token for token in range(count) for _ in range(1 + token % 2)]
    if sounds.frames_as_text(np.array(probe), names, joined) != speech.text_of(probe):
        raise BenchError(
            f"{workload.name}: its {type(tokenizer).__name__} does more than join its tokens, "
            "which a device's steps cannot follow."
        )
    output = "logits" if "logits" in outputs else next(iter(outputs))
    return for_each_item([output], sounds.collapse_frames, names=names, joined=joined)
