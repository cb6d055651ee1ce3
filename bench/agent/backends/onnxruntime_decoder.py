"""Generates with ONNX Runtime, over a cache that grows or one that its attention writes in place."""

from typing import Any, Dict, Optional

import numpy as np

from ..wire import Arrays
from .decoding import CROSSED, ENCODER_INPUT, LOGITS, PAST, POSITION, PRESENT, TOKENS, HostDecoder, Sizes


def open_decoder(runtime: Any, step: Any, encoder: Optional[Any], sizes: Sizes) -> HostDecoder:
    """`step` and `encoder` are sessions."""
    if any(port.name == POSITION for port in step.get_inputs()):
        return InPlaceDecoder(runtime, step, encoder, sizes)
    return GrowingDecoder(step, encoder, sizes)


class InPlaceDecoder(HostDecoder):
    """Runs a fused graph. Every port is bound to an array once, so a step only writes into two of them."""

    def __init__(self, runtime: Any, step: Any, encoder: Optional[Any], sizes: Sizes) -> None:
        super().__init__(sizes)
        self._runtime, self._step, self._encoder, self._binding = runtime, step, encoder, step.io_binding()
        self._bound: Dict[str, Any] = {}  # keeps the arrays alive
        for name, (_, heads, _, width) in _past_shapes(step).items():
            cache = self._bind(name, np.zeros((sizes.batch, heads, sizes.capacity, width), np.float32))
            self._binding.bind_ortvalue_output(name.replace(PAST, PRESENT), cache)
        self._scores = np.zeros((sizes.batch, step.get_outputs()[0].shape[1]), np.float32)
        self._binding.bind_ortvalue_output(LOGITS, runtime.OrtValue.ortvalue_from_numpy(self._scores))
        self._tokens, self._position = np.zeros((sizes.batch, 1), np.int64), np.zeros((), np.int64)
        self._bind(POSITION, self._position)

    def feed_prompt(self, prompt: Arrays) -> Any:
        for name, tensor in _crossed(self._encoder, prompt).items():
            self._bind(name, tensor)
        self._bind(TOKENS, np.array(prompt[TOKENS], np.int64, order="C"))
        self._position[...] = 0
        self._step.run_with_iobinding(self._binding)
        self._bind(TOKENS, self._tokens)
        return self._scores

    def feed_token(self, tokens: Any, position: int) -> Any:
        self._tokens[:, 0], self._position[...] = tokens, position
        self._step.run_with_iobinding(self._binding)
        return self._scores

    def close(self) -> None:
        vars(self).clear()

    def _bind(self, name: str, array: Any) -> Any:
        value = self._runtime.OrtValue.ortvalue_from_numpy(array)
        self._binding.bind_ortvalue_input(name, value)
        self._bound[name] = array
        return value


class GrowingDecoder(HostDecoder):
    """Runs a graph of standard operators, which returns a longer cache at each step."""

    def __init__(self, step: Any, encoder: Optional[Any], sizes: Sizes) -> None:
        super().__init__(sizes)
        self._step, self._encoder = step, encoder
        self._past = _past_shapes(step)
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


def _past_shapes(step: Any) -> Dict[str, Any]:
    return {port.name: port.shape for port in step.get_inputs() if port.name.startswith(PAST)}


def _crossed(encoder: Optional[Any], prompt: Arrays) -> Dict[str, Any]:
    """Returns the keys and values of the encoder's output, if there is an encoder."""
    tensors = encoder.run(None, {ENCODER_INPUT: prompt[ENCODER_INPUT]}) if encoder else ()
    return {f"{CROSSED}{index}": tensor for index, tensor in enumerate(tensors)}
