"""Wraps a model of transformers that generates: its prompts, and the reference's tokens and logits."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode

from bench.agent.backends.decoding import ENCODER_INPUT, TOKENS
from bench.core.graph import Array
from bench.core.net import Input
from bench.core.sizes import NEW_TOKENS, PROMPT_TOKENS
from bench.frontends.torch.network import evaluating, explained

Prompt = Mapping[str, Array]
_USUAL_TOKENS = 128
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


@dataclass(frozen=True, eq=False)
class Generator:
    model: Any
    place: str  # names the model in messages
    read_tokenizer: Callable[[], Any]  # gives the library's tokenizer, or raises BenchError
    encoder_input: Input | None = None  # one row, if the encoder reads something other than tokens

    def __post_init__(self) -> None:
        # Decoders are exported in a device's thread. Without a GPU, PyTorch 2.11 crashes once the thread that
        # first entered this mode has ended, so the thread that loads the model enters it first.
        with FakeTensorMode():
            pass

    @property
    def has_encoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    @cached_property
    def decoder_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    @property
    def vocabulary(self) -> int:
        return int(self.model.get_output_embeddings().weight.shape[0])

    @property
    def context(self) -> int | None:
        """The most positions that the model was made for, if its configuration has a limit."""
        limits = (getattr(self.decoder_config, key, None) for key in _CONTEXT_KEYS)
        return next((limit for limit in limits if limit and limit > 0), None)

    @property
    def sizes(self) -> dict[str, int]:
        """The named sizes, with their defaults."""
        usual = min(_USUAL_TOKENS, (self.context or 2 * _USUAL_TOKENS) // 2)
        return {NEW_TOKENS: usual} if self.encoder_input else {PROMPT_TOKENS: usual, NEW_TOKENS: usual}

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @cached_property
    def first_tokens(self) -> list[int]:
        """The tokens that the decoder starts from, after an encoder."""
        places = (self.model.generation_config, self.model.config, self.decoder_config)
        keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        tokens = (getattr(settings, key, None) for key in keys for settings in places)
        start, own = next((token for token in tokens if token is not None), 0), self.model.generation_config
        # Whisper is then told the language, the task, and to write no timestamps.
        marks = [getattr(own, "no_timestamps_token_id", None)]
        if getattr(own, "is_multilingual", False) and hasattr(own, "lang_to_id"):
            marks = [own.lang_to_id.get("<|en|>"), getattr(own, "task_to_id", {}).get("transcribe"), *marks]
        return [start, *(token for token in marks if token is not None)]

    @property
    def end_tokens(self) -> list[int]:
        return [token for token in np.ravel(self.model.generation_config.eos_token_id) if token is not None]

    def prompt(self, rows: Array) -> dict[str, Array]:
        """Returns the prompt for rows of tokens, or of whatever else the encoder reads."""
        if not self.has_encoder:
            return {TOKENS: rows}
        return {ENCODER_INPUT: rows, TOKENS: np.tile(np.array(self.first_tokens, np.int64), (len(rows), 1))}

    def greedy(self, prompt: Prompt, count: int) -> Array:
        """Returns the library's own greedy tokens. Like the timed loop, it goes on past the end of a text."""
        settings = transformers.GenerationConfig(
            do_sample=False, use_cache=True, max_new_tokens=count, pad_token_id=0
        )
        model, inputs = self.copy(), self._inputs(prompt)
        model.generation_config = settings  # the model's own may sample, penalise or search in beams
        if self.has_encoder:
            settings.decoder_start_token_id = self.first_tokens[0]
        if not self.encoder_input:
            inputs["attention_mask"] = torch.ones_like(inputs[TOKENS])
        with self._running(model):
            tokens = transformers.GenerationMixin.generate(model, generation_config=settings, **inputs)
        return np.array(tokens[:, -count:].numpy())

    def logits(self, prompt: Prompt, forced: Array, chunk: int) -> Iterator[Array]:
        """Yields the logits after the prompt and after each forced token, for `chunk` positions at a time."""
        inputs, cache = self._inputs(prompt), None
        name = "decoder_input_ids" if self.has_encoder else TOKENS
        tokens = torch.cat([inputs.pop(name), torch.from_numpy(np.array(forced))], dim=1)
        done = 0
        for start in range(prompt[TOKENS].shape[1] - 1, tokens.shape[1], chunk):
            end = min(start + chunk, tokens.shape[1])
            more = {"logits_to_keep": end - start} if self.model._supports_logits_to_keep() else {}
            with self._running(self.model):
                part = {name: tokens[:, done:end], "past_key_values": cache, "use_cache": True}
                found = self.model(**inputs, **part, **more)
            if self.has_encoder:
                states = transformers.modeling_outputs.BaseModelOutput(found.encoder_last_hidden_state)
                inputs = {"encoder_outputs": states}
            cache, done = found.past_key_values, end
            yield found.logits[:, start - end :].numpy()

    def copy(self, dtype: torch.dtype = torch.float32) -> Any:
        """Returns a copy of the model whose layers may be changed. In fp32 it shares the weights' memory."""
        model = self.model
        wide = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
        copies: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
        for name, own in model.named_parameters():
            values = own.detach().to(dtype if wide.isdisjoint(name.split(".")) else own.dtype)
            copies[id(own)] = nn.Parameter(values, requires_grad=False)
        return copy.deepcopy(model, copies).eval()

    @cached_property
    def cache(self) -> Any:
        """The library's cache after one row's prompt of one token, which shows the cache's form."""
        spec = self.encoder_input
        rows = np.zeros(spec.shape, spec.dtype) if spec else np.zeros((1, 1), np.int64)
        prompt = self.prompt(rows) | {TOKENS: np.zeros((1, 1), np.int64)}
        with self._running(self.model):
            return self.model(**self._inputs(prompt), use_cache=True).get("past_key_values")

    @property
    def cache_layers(self) -> list[Any]:
        """The layers of the decoder's own cache, without those that hold an encoder's keys and values."""
        return list(getattr(getattr(self.cache, "self_attention_cache", self.cache), "layers", ()))

    @property
    def cached_values(self) -> int:
        """How many values the cache holds for each position of a row."""
        tensors = (getattr(layer, name, None) for layer in self.cache_layers for name in ("keys", "values"))
        return sum(tensor.numel() for tensor in tensors if tensor is not None)

    @cached_property
    def step_parameters(self) -> int:
        """How many weights one step reads. That leaves out the encoder and the tables of embeddings."""
        model, used = self.copy(), dict[int, int]()

        def note(module: nn.Module, inputs: object) -> None:
            if not isinstance(module, nn.Embedding):
                used.update({id(own): own.numel() for own in module.parameters(recurse=False)})

        for module in model.modules():
            module.register_forward_pre_hook(note)
        token, more = torch.zeros((1, 1), dtype=torch.int64), dict[str, Any]()
        if self.has_encoder:
            keys = self.cache.cross_attention_cache.layers[0].keys
            more["encoder_outputs"] = (torch.zeros(1, keys.shape[2], self.encoder_width),)
        more["decoder_input_ids" if self.has_encoder else TOKENS] = token
        with self._running(model):
            model(**more, past_key_values=copy.deepcopy(self.cache), use_cache=True)
        return sum(used.values())

    @property
    def encoder_width(self) -> int:
        return int(self.model.get_encoder().config.hidden_size)

    def _inputs(self, prompt: Prompt) -> dict[str, torch.Tensor]:
        """Returns a prompt under the names that the model takes."""
        tensors = {name: torch.from_numpy(np.array(values)) for name, values in prompt.items()}
        if not self.has_encoder:
            return tensors
        return {self.model.main_input_name: tensors[ENCODER_INPUT], "decoder_input_ids": tensors[TOKENS]}

    @contextmanager
    def _running(self, model: nn.Module) -> Iterator[None]:
        remedy = "Give --dim sequence=N to time one pass instead."
        with explained(f"{self.place}: PyTorch cannot generate with it", remedy), evaluating(model):
            yield
