"""Wraps a model that transcribes. Its library makes the features of a sound, and the text of its tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from bench.core.graph import Array
from bench.frontends.tokenizing import LOCK, read_tokenizer
from bench.frontends.torch.generator import Generator
from bench.frontends.torch.network import evaluating, explained

# It is given the features and all the tokens so far of some rows, and returns the logits of their next
# tokens.
NextLogits = Callable[[Array, Array], Array]
_OVERLAP = 1 / 6  # of a piece, at each end, as in the library's pipeline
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


class Piece(NamedTuple):
    samples: slice
    frames: slice  # those of its output that count, since the others are in a neighbour too, or are filling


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

    def pieces(self, count: int, length: int) -> list[Piece]:
        """Returns how `count` samples are split for a CTC engine that takes `length`."""
        if count <= length:
            return [Piece(slice(0, count), slice(0, self._frames_of(count)))]
        hop = self.model.config.inputs_to_logits_ratio
        frames = length // hop
        overlap = round(frames * _OVERLAP)
        found, end = list[Piece](), 0
        while end < count:
            start = end - 2 * overlap * hop if found else 0
            end = min(count, start + frames * hop)
            last = frames - overlap if end < count else self._frames_of(end - start)
            found.append(Piece(slice(start, end), slice(overlap if found else 0, last)))
        return found

    def _frames_of(self, count: int) -> int:
        return max(0, int(self.model._get_feat_extract_output_lengths(torch.tensor(count))))

    def rows(self, sound: Array, length: int, inputs: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Yields a CTC engine's inputs for each piece of a sound."""
        for piece in self.pieces(len(sound), length):
            found = self.extractor(sound[piece.samples], sampling_rate=self.rate, return_tensors="np")
            values = found[self.model.main_input_name][0]
            if len(inputs) == 1:
                # With no mask, the model normalises over the whole row. Silence would change the sound's
                # level there, and repeating the sound does not.
                yield {inputs[0]: np.resize(values, length)}
            else:
                padded = np.pad(values, (0, length - len(values)))
                yield {inputs[0]: padded, inputs[1]: np.arange(length) < len(values)}

    def text_of_frames(self, rows: Array, count: int, length: int) -> str:
        """Returns the transcript of `count` samples, from the best token in each frame of each piece."""
        parts = [row[piece.frames] for row, piece in zip(rows, self.pieces(count, length), strict=True)]
        with LOCK:
            return str(self.tokenizer.decode(np.concatenate(parts).tolist(), skip_special_tokens=False))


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
