"""Defines a decoder: engines that generate tokens greedily, with a cache of keys and values on the device."""

from typing import Any, List, NamedTuple

import numpy as np

from ..wire import Arrays
from .base import Engine

DECODER, ENCODER = "decoder", "encoder"  # the names of engines, beside the main one
# A prompt has TOKENS. That of an encoder-decoder also has ENCODER_INPUT, which may be tokens or a sound.
TOKENS, ENCODER_INPUT = "input_ids", "encoder_input"
# The other ports of an exported step. All but the first are prefixes, which a number follows.
LOGITS, PAST, PRESENT, CROSSED = "logits", "past.", "present.", "crossed."
POSITION = "position"  # counts the tokens that are already in a cache of a fixed size
# Engines of fixed sizes also have these. PROMPT names both the engine for the prompt and its input. An output
# whose name starts with NEXT is the next step's input.
PROMPT, PADDING, NEXT = "prompt", "padding", "next."


class Sizes(NamedTuple):
    batch: int
    prompt_tokens: int  # the length of the decoder's own prompt when it is timed
    new_tokens: int
    least_capacity: int = 0  # a transcript may be longer than what is timed

    @property
    def capacity(self) -> int:
        """The most positions that the cache must hold."""
        return max(self.prompt_tokens + self.new_tokens, self.least_capacity)


class Decoder(Engine):
    """The timed loop and the check both use these methods, so the check sees what is timed.

    Every row of a prompt has the same length, so there is no padding. The check and the scoring also give
    prompts of other lengths than the timed one: up to the capacity for a decoder, and shorter for an encoder.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.facts = sizes, {"bytes": 0}

    def set_inputs(self, inputs: Arrays) -> None:
        """Sets the prompt for every later `prefill`."""
        raise NotImplementedError

    def prefill(self) -> None:
        """Empties the cache, runs any encoder and the prompt, and chooses each row's first token."""
        raise NotImplementedError

    def step(self) -> None:
        """Feeds each row's last token, and chooses the next."""
        raise NotImplementedError

    def force(self, tokens: Any) -> None:
        """Makes the next step feed these tokens, one for each row, in place of the chosen ones."""
        raise NotImplementedError

    def logits(self) -> Any:
        """Returns the scores that the last tokens were chosen by, as rows × vocabulary in float32."""
        raise NotImplementedError

    def tokens(self) -> Any:
        """Returns the tokens chosen since `prefill`, as rows × count. Forcing does not change them."""
        raise NotImplementedError

    def enqueue(self) -> None:
        self.prefill()
        for _ in range(self.sizes.new_tokens - 1):
            self.step()

    def outputs(self) -> Arrays:
        return {"tokens": self.tokens()}

    def forget_outputs(self) -> None:
        """`prefill` does this."""


class HostDecoder(Decoder):
    """A decoder whose logits are in the agent's own memory. A subclass implements the two `feed` methods."""

    _prompt: Arrays
    _logits: Any
    _next: Any
    _chosen: List[Any]

    def feed_prompt(self, prompt: Arrays) -> Any:
        """Empties the cache, runs the prompt, and returns the logits of its last position."""
        raise NotImplementedError

    def feed_token(self, tokens: Any, position: int) -> Any:
        """Runs a token for each row, with `position` tokens in the cache before it. Returns the logits."""
        raise NotImplementedError

    def set_inputs(self, inputs: Arrays) -> None:
        self._prompt = inputs

    def prefill(self) -> None:
        self._chosen = []
        self._choose(self.feed_prompt(self._prompt))

    def step(self) -> None:
        self._choose(self.feed_token(self._next, self._prompt[TOKENS].shape[1] + len(self._chosen) - 1))

    def force(self, tokens: Any) -> None:
        self._next = tokens

    def logits(self) -> Any:
        return np.array(self._logits, np.float32)

    def tokens(self) -> Any:
        return np.stack(self._chosen, axis=1)

    def _choose(self, logits: Any) -> None:
        self._logits, self._next = logits, logits.argmax(axis=1)
        self._chosen.append(self._next)
