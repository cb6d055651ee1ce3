"""Generates with OpenVINO. The cache is the state of the decoder's request, and never leaves the runtime."""

from typing import Any, Mapping

import numpy as np

from ..wire import MAIN, Arrays
from .decoding import CROSSED, ENCODER, ENCODER_INPUT, LOGITS, TOKENS, HostDecoder, Sizes
from .openvino_stateful import ROWS


class OpenVinoDecoder(HostDecoder):
    def __init__(self, requests: Mapping[str, Any], sizes: Sizes) -> None:
        super().__init__(sizes)
        self._step, self._encoder = requests[MAIN], requests.get(ENCODER)
        ports = self._step.model_inputs
        self._crossed = [name for port in ports for name in port.get_names() if name.startswith(CROSSED)]
        self._tokens = self._step.get_tensor(TOKENS)
        write(self._step.get_tensor(ROWS), np.arange(sizes.batch))

    def feed_prompt(self, prompt: Arrays) -> Any:
        self._step.reset_state()
        if self._encoder:
            write(self._encoder.get_tensor(ENCODER_INPUT), prompt[ENCODER_INPUT])
            self._encoder.infer(share_outputs=True)
            for name in self._crossed:  # every step reads them where the encoder wrote them
                self._step.set_tensor(name, self._encoder.get_tensor(name))
        return self._feed(prompt[TOKENS])

    def feed_token(self, tokens: Any, position: int) -> Any:
        return self._feed(tokens[:, None])

    def _feed(self, tokens: Any) -> Any:
        write(self._tokens, tokens)
        return self._step.infer(share_outputs=True)[LOGITS]

    def close(self) -> None:
        vars(self).clear()


def write(tensor: Any, values: Any) -> None:
    tensor.shape = values.shape
    tensor.data[...] = values
