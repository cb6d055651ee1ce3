"""Gives a model that generates the form that exporters take: modules whose cache is plain tensors.

The model's own code does all the work, through the library's interface for caches. So any architecture whose
cache is keys and values needs nothing of ours.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils, modeling_outputs

from bench.agent.backends.decoding import TOKENS
from bench.frontends.base import NoProgram
from bench.frontends.torch.generator import Generator

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def cache_shapes(generator: Generator) -> list[tuple[int, int]]:
    """Returns the heads and the width of each tensor in the decoder's own cache: keys, values, keys..."""
    layers = generator.cache_layers
    if not layers or any(type(layer) not in _PLAIN_LAYERS or layer.keys is None for layer in layers):
        raise NoProgram(
            "its state is not plain keys and values, which is all that this runtime's loop can hold. Give "
            "--dim sequence=N to time one pass"
        )
    return [(own.shape[1], own.shape[3]) for layer in layers for own in (layer.keys, layer.values)]


class _GrowingLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Keeps every position, even for a sliding window, which the library's mask then applies."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device = keys.dtype, keys.device

    def get_seq_length(self) -> Any:
        return self.keys.shape[2]


class _FixedLayer(_GrowingLayer):
    is_compileable = True  # tells the library that it must always make a mask

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__(keys, values)
        self.position = position

    def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        places = self.position + torch.arange(keys.shape[2], device=keys.device)
        return self.keys.index_copy_(2, places, keys), self.values.index_copy_(2, places, values)

    def get_seq_length(self) -> Any:
        return self.position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def _cache_of(layers: Sequence[Any]) -> Any:
    cache = cache_utils.DynamicCache()
    cache.layers = list(layers)
    return cache


def _pairs(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Encoder(nn.Module):
    """Runs an encoder, and returns the keys and values that the decoder's layers attend to."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, encoder_input: Tensor) -> tuple[Tensor, ...]:
        return self.crossed(encoder_input)

    def crossed(self, encoder_input: Tensor, **more: Tensor) -> tuple[Tensor, ...]:
        if encoder_input.is_floating_point():
            encoder_input = encoder_input.to(self.model.dtype)
        # The decoder computes them on its first call. An exporter drops the rest of that call.
        tokens = encoder_input.new_zeros((encoder_input.shape[0], 1), dtype=torch.int64)
        cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        inputs = {self.model.main_input_name: encoder_input, "decoder_input_ids": tokens}
        self.model(**inputs, **more, past_key_values=cache, use_cache=True)
        return tuple(_tensors_of(cache.cross_attention_cache))


class Step(nn.Module):
    """Feeds tokens to a decoder whose cache grows. It serves both the prompt and the later steps.

    Each tensor of a cache is rows × heads × positions × width, in the order of `cache_shapes`. `crossed` is
    what `Encoder` returns, if there is one.
    """

    def __init__(self, generator: Generator, model: Any) -> None:
        """`model` is a copy from `Generator.copy`, which a converter may have changed."""
        super().__init__()
        self.model, self.training = model, False
        self._width = generator.encoder_width if generator.has_encoder else 0

    def forward(self, input_ids: Tensor, past: list[Tensor], crossed: list[Tensor]) -> tuple[Tensor, ...]:
        """Returns the last position's logits in fp32, and then the longer cache."""
        cache = _cache_of([_GrowingLayer(*pair) for pair in _pairs(past)])
        return self.last_logits(input_ids, cache, crossed), *_tensors_of(cache)

    def last_logits(self, tokens: Tensor, cache: Any, crossed: list[Tensor], **more: Tensor) -> Tensor:
        inputs: dict[str, Any] = {TOKENS: tokens}
        if crossed:
            cache = cache_utils.EncoderDecoderCache(cache, _cache_of([]))
            cache.cross_attention_cache = _cache_of([_GrowingLayer(*pair) for pair in _pairs(crossed)])
            cache.is_updated = dict.fromkeys(range(len(crossed) // 2), True)
            # With the keys and values at hand, the decoder reads only the shape of the encoder's output.
            states = crossed[0].new_zeros((tokens.shape[0], crossed[0].shape[2], self._width))
            inputs = {
                "decoder_input_ids": tokens,
                "encoder_outputs": modeling_outputs.BaseModelOutput(states),
            }
        if self.model._supports_logits_to_keep():
            inputs["logits_to_keep"] = 1
        logits: Tensor = self.model(**inputs, **more, past_key_values=cache, use_cache=True).logits
        return logits[:, -1].float()


class FixedStep(Step):
    """Feeds tokens to a decoder whose cache has a fixed size, and is written in place."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, position: Tensor, past: list[Tensor], crossed: list[Tensor]
    ) -> Tensor:
        """Returns the last position's logits in fp32. `position` counts the tokens already in the cache."""
        cache = _cache_of([_FixedLayer(*pair, position) for pair in _pairs(past)])
        return self.last_logits(input_ids, cache, crossed)
