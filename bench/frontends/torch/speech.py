"""Wraps a model that transcribes. Its library makes the features of a sound, and the text of its tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from bench.agent.steps.sounds import Piece, pad_sounds, sound_pieces
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.frontends.base import words
from bench.frontends.tokenizing import LOCK, read_tokenizer
from bench.frontends.torch.generator import Generator
from bench.frontends.torch.network import evaluating, explained

# It is given the features and all the tokens so far of some rows, and returns the logits of their next
# tokens.
NextLogits = Callable[[Array, Array], Array]
_MOST_SAMPLES = 2**20  # that one frame may need
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "max_new_tokens": None,
    "return_dict_in_generate": False,
    "cache_implementation": None,
    # With these, Whisper would prompt itself with its last window, or try again by sampling.
    "condition_on_prev_tokens": False,
    "compression_ratio_threshold": None,
    "logprob_threshold": None,
    "no_speech_threshold": None,
}
# The settings that a device's loop follows, or that change nothing in a greedy transcript.
_FOLLOWED = words(
    "alignment_heads begin_suppress_tokens bos_token_id decoder_start_token_id eos_token_id is_multilingual "
    "forced_decoder_ids lang_to_id language max_initial_timestamp_index max_length no_timestamps_token_id "
    "output_attentions output_hidden_states pad_token_id prev_sot_token_id return_timestamps suppress_tokens "
    "task task_to_id transformers_version use_cache temperature top_k top_p length_penalty early_stopping "
    "_from_model_config"
)


@dataclass(frozen=True, eq=False)
class Speech:
    model: Any
    place: str  # names the model in messages
    find_folder: Callable[[], Path]  # the one that has its feature extractor and its tokenizer

    @cached_property
    def extractor(self) -> Any:
        remedy = "Save its processor beside the model, with save_pretrained."
        with explained(f"{self.place}: its feature extractor cannot be loaded", remedy):
            return transformers.AutoFeatureExtractor.from_pretrained(
                self.find_folder(), trust_remote_code=False, local_files_only=True
            )

    @cached_property
    def tokenizer(self) -> Any:
        return read_tokenizer(self.find_folder()).library

    @property
    def is_ctc(self) -> bool:
        return not self.model.config.is_encoder_decoder

    @property
    def rate(self) -> int:
        return int(self.extractor.sampling_rate)

    @property
    def window(self) -> int | None:
        """The number of samples that an encoder always reads, if it has one."""
        return getattr(self.extractor, "n_samples", None)

    @property
    def spellings(self) -> dict[str, str]:
        """The American spellings of British words, which Whisper's tokenizer has for its normaliser."""
        return getattr(self.tokenizer, "english_spelling_normalizer", None) or {}

    @cached_property
    def framing(self) -> tuple[int, int]:
        """The samples that a CTC model needs for its first frame, and for each one after that."""

        def frames_of(count: int) -> int:
            return int(self.model._get_feat_extract_output_lengths(torch.tensor(count)))

        first, second = (bisect_left(range(_MOST_SAMPLES), frames, key=frames_of) for frames in (1, 2))
        return first, second - first

    def pieces(self, count: int, length: int) -> list[Piece]:
        return sound_pieces(count, length, *self.framing)

    def rows(self, sound: Array, length: int, inputs: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Yields a CTC engine's inputs for each piece of a sound."""
        for samples, _ in self.pieces(len(sound), length):
            found = self.extractor(sound[samples], sampling_rate=self.rate, return_tensors="np")
            padded = pad_sounds(
                found[self.model.main_input_name], [(n, "float32") for n in inputs[:2]], length
            )
            yield {name: rows[0] for name, rows in padded.items()}

    def text_of_frames(self, rows: Array, count: int, length: int) -> str:
        """Returns the transcript of `count` samples, from the best token in each frame of each piece."""
        parts = [row[frames] for row, (_, frames) in zip(rows, self.pieces(count, length), strict=True)]
        return self.text_of(np.concatenate(parts).tolist())

    def text_of(self, frames: list[int]) -> str:
        with LOCK:
            return str(self.tokenizer.decode(frames, skip_special_tokens=False))


class Transcriber:
    """Has the library's own `generate` transcribe greedily, with the model's logits or with a device's.

    So the library detects the language, suppresses tokens, and moves through a long sound by its timestamps.
    """

    def __init__(self, speech: Speech, generator: Generator, next_logits: NextLogits | None = None) -> None:
        self._speech, self._is_reference = speech, not next_logits
        self._problem = f"{generator.place}: its library cannot transcribe with it"
        with evaluating(generator.model):
            self._model = generator.copy()
        settings = _GREEDY | {"max_length": generator.context, "use_cache": not next_logits}
        vars(self._model.generation_config).update(settings)
        if next_logits:
            _hollow_out(self._model, next_logits)

    def texts(self, sounds: Sequence[Array]) -> list[str]:
        """Transcribes some sounds that each fit the encoder's window, or one that is longer."""
        speech, inputs, more = self._speech, {}, {}
        if len(sounds[0]) > (speech.window or 0):
            inputs, more = {"truncation": False, "padding": "longest"}, {"return_timestamps": True}
        features = speech.extractor(
            list(sounds), sampling_rate=speech.rate, return_tensors="pt", return_attention_mask=True, **inputs
        )
        if self._is_reference:
            with explained(self._problem, "Check that its generation_config.json is beside it."):
                tokens = self._model.generate(**features, **more)
        else:  # a device's failure must reach the cell as it is
            tokens = self._model.generate(**features, **more)
        plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        with LOCK:
            return [str(speech.tokenizer.decode(row, **plainly)) for row in tokens.tolist()]


def whisper_rules(speech: Speech, generator: Generator) -> dict[str, Any]:
    """Returns the `Rules` with which a device transcribes as `Transcriber` does."""
    own, place = generator.model.generation_config, generator.place
    if not hasattr(own, "no_timestamps_token_id") or not hasattr(speech.extractor, "mel_filters"):
        raise BenchError(
            f"{place}: of the models that generate transcripts, a device has steps only for Whisper."
        )
    usual = transformers.GenerationConfig._get_default_generation_params()
    for name, value in own.to_diff_dict().items():
        if name not in _FOLLOWED and name not in _GREEDY and value != usual.get(name):
            raise BenchError(
                f'{place}: the steps cannot follow "{name}" in its generation_config.json. Remove it.'
            )
    end, prompts = int(generator.end_tokens[0]), list[list[int]]()

    def end_at_once(features: Array, tokens: Array) -> Array:
        prompts.append(tokens[0].tolist())
        return np.where(np.arange(generator.vocabulary) == end, 100.0, 0.0)[None]

    # The library makes its prompt of many settings, so it is asked. It detects a language after one token.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its notices are about the model's own settings
    try:
        Transcriber(speech, generator, end_at_once).texts([np.zeros(speech.rate, np.float32)])
    finally:
        transformers.logging.set_verbosity(verbosity)
    languages = sorted(getattr(own, "lang_to_id", {}).values()) if len(prompts[0]) == 1 else []

    def known(tokens: Sequence[int] | None) -> list[int]:
        return [token for token in tokens or () if token < generator.vocabulary]

    return {
        "prompt": prompts[1 if languages else 0],
        "languages": languages,
        "suppressed": known(own.suppress_tokens),
        "suppressed_first": known(own.begin_suppress_tokens),
        "end": end,
        "context": generator.context,
        "no_times": own.no_timestamps_token_id,
        "latest_start": getattr(own, "max_initial_timestamp_index", None),
    }


def _hollow_out(model: Any, next_logits: NextLogits) -> None:
    """Makes a model compute nothing itself. Its encoder passes the features on, and they go to the device."""
    encoder, name = model.get_encoder(), model.main_input_name

    # `generate` reads the signatures, to see which arguments to pass.
    @wraps(encoder.forward)
    def encode(**inputs: Any) -> Any:
        return BaseModelOutput(inputs[name])

    @wraps(model.forward)
    def decode(**inputs: Any) -> Any:
        features = inputs["encoder_outputs"][0] if "encoder_outputs" in inputs else inputs[name]
        logits = next_logits(features.numpy(), inputs["decoder_input_ids"].numpy())
        return Seq2SeqLMOutput(logits=torch.tensor(logits[:, None], dtype=torch.float32))

    encoder.forward, model.forward = encode, decode


class PlainMasking(torch.overrides.TorchFunctionMode):
    """Turns `values[mask] = number` into masked_fill_, with the same result.

    The first exports as NonZero, whose size depends on the data, and the check would have to stop before it.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__setitem__:
            values, mask, number = args
            is_a_mask = isinstance(mask, torch.Tensor) and mask.dtype == torch.bool
            if is_a_mask and mask.dim() == values.dim() and isinstance(number, int | float):
                return values.masked_fill_(mask, number)
        return function(*args, **kwargs or {})


def speech_of(model: Any, place: str, find_folder: Callable[[], Path]) -> Speech | None:
    """Returns None unless the model writes text for a sound."""
    hears = model.main_input_name in ("input_values", "input_features")
    writes = type(model).__name__.endswith("ForCTC") or (
        model.config.is_encoder_decoder and model.can_generate()
    )
    return Speech(model, place, find_folder) if hears and writes else None


def read_generation_settings(model: Any, folder: Path) -> None:
    """Whisper's own prompt, its languages and its suppressed tokens are in this file alone."""
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
