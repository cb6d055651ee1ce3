"""Has a decoder's modules for a runtime whose sizes are all fixed, and which writes nothing in place.

The prompt and the step each return the logits, the chosen tokens and the whole cache, with zeros in its
unused positions. An encoder's tokens are padded to one length. `padding` is then added to the scores of
every attention to them.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from bench.frontends.torch.generator import Generator
from bench.frontends.torch.steps import Encoder, Step, cache_shapes


class _PromptLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Keeps the prompt's keys and values, without joining them to an empty tensor as the library does."""

    is_compileable = True  # tells the library that it must always make a mask

    def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, 0


class _StepLayer(_PromptLayer):
    def __init__(self, keys: Tensor, values: Tensor, position: Tensor, slot: Tensor) -> None:
        """`slot` is 1 at the position, and 0 at the others."""
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.position, self.slot = position, slot

    def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        # The position holds zeros, so the sum is exact. It fuses with its neighbours, unlike a scatter.
        return super().update(self.keys + self.slot * keys, self.values + self.slot * values)

    def get_seq_length(self) -> Any:
        return self.position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


def _mask(model: Any, padding: Tensor | None) -> dict[str, Tensor]:
    """The library passes a mask of four axes on as it is."""
    return {} if padding is None else {"attention_mask": padding.to(model.dtype).reshape(1, 1, 1, -1)}


class PaddedEncoder(Encoder):
    def forward(self, encoder_input: Tensor, padding: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.crossed(encoder_input, **_mask(self.model, padding))


class _Choosing(Step):
    def chosen(
        self, tokens: Tensor, layers: list[_PromptLayer], crossed: list[Tensor], padding: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        cache = cache_utils.DynamicCache()
        cache.layers = layers
        logits = self.last_logits(tokens, cache, crossed, **_mask(self.model, padding))
        # In fp16 a runtime may choose by rounded logits, and its choice must be the best of those it shows.
        logits = logits.half() if self.model.dtype == torch.float16 else logits
        tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        return logits, logits.argmax(1, keepdim=True).int(), tensors


class WholePrompt(_Choosing):
    def __init__(self, generator: Generator, model: Any, capacity: int) -> None:
        super().__init__(generator, model)
        self._layers, self._capacity = len(cache_shapes(generator)) // 2, capacity

    def forward(  # type: ignore[override]
        self, prompt: Tensor, crossed: list[Tensor], padding: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        layers = [_PromptLayer() for _ in range(self._layers)]
        logits, tokens, cache = self.chosen(prompt, layers, crossed, padding)
        return logits, tokens, *map(self._filled, cache)

    def _filled(self, tensor: Tensor) -> Tensor:
        rows, heads, used, width = tensor.shape
        return torch.cat([tensor, tensor.new_zeros(rows, heads, self._capacity - used, width)], dim=2)


class OneToken(_Choosing):
    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position: Tensor,
        past: list[Tensor],
        crossed: list[Tensor],
        padding: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """`position` has one value, the count of tokens in the cache. The next one is the last output."""
        place = position[0].long()
        # TensorRT-RTX 1.7 crashes if both this and the mask are computed from `place`.
        places = torch.arange(past[0].shape[2], dtype=position.dtype).reshape(1, 1, -1, 1)
        slot = (places == position).to(past[0].dtype)
        layers: list[_PromptLayer] = [
            _StepLayer(keys, values, place, slot) for keys, values in zip(past[::2], past[1::2], strict=True)
        ]
        logits, tokens, cache = self.chosen(input_ids, layers, crossed, padding)
        return logits, tokens, *cache, position + 1
