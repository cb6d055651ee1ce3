"""Generates with ONNX Runtime, over a cache that grows or one that its attention writes in place."""

from typing import Any, Dict, Optional

import numpy as np

from ..wire import Arrays
from .decoding import CROSSED, ENCODER_INPUT, PAST, TOKENS, HostDecoder, Sizes


class GrowingDecoder(HostDecoder):
    """Runs a graph of standard operators, which returns a longer cache at each step."""

    def __init__(self, step: Any, encoder: Optional[Any], sizes: Sizes) -> None:
        super().__init__(sizes)
        self._step, self._encoder = step, encoder
        self._past = {port.name: port.shape for port in step.get_inputs() if port.name.startswith(PAST)}
        self._inputs: Dict[str, Any] = {}

    def feed_prompt(self, prompt: Arrays) -> Any:
        self._inputs = _crossed(self._encoder, prompt)
        for name, (_, heads, _, width) in self._past.items():
            self._inputs[name] = np.zeros((self.sizes.batch, heads, 0, width), np.float32)
        return self._feed(prompt[TOKENS])

    def feed_token(self, tokens: Any, position: int) -> Any:
        return self._feed(tokens[:, None])

    def close(self) -> None:
        vars(self).clear()

    def _feed(self, tokens: Any) -> Any:
        self._inputs[TOKENS] = tokens
        logits, *present = self._step.run(None, self._inputs)
        self._inputs.update(zip(self._past, present))
        return logits


def _crossed(encoder: Optional[Any], prompt: Arrays) -> Dict[str, Any]:
    """Returns the keys and values of the encoder's output, if there is an encoder."""
    tensors = encoder.run(None, {ENCODER_INPUT: prompt[ENCODER_INPUT]}) if encoder else ()
    return {f"{CROSSED}{index}": tensor for index, tensor in enumerate(tensors)}
