"""Generates greedily on a runtime's decoder, for the steps of a plan or from plain tokens."""

from typing import Any, Dict, List

import numpy as np

from bench.agent.steps.items import Unreadable, read_arrays

from .onnxruntime_engine import Decoder
from .settings import CAPACITY, FIRST_TOKENS, INPUTS, NEW_TOKENS


class Greedy:
    """Chooses the token with the largest logit, for one prompt. `room` is the most that will follow it."""

    def __init__(self, decoder: Any, room: int) -> None:
        self.decoder, self.room = decoder, room

    def set_inputs(self, inputs: Dict[str, Any]) -> None:
        self.inputs = inputs

    def prefill(self) -> None:
        prompt = self.inputs["input_ids"][0].tolist()
        self.chosen: List[int] = []
        self.position = 0
        self.decoder.start(len(prompt) + self.room, self.inputs.get("encoder_input"))
        self.feed(prompt)

    def force(self, tokens: Any) -> None:
        self.next = int(tokens[0])

    def step(self) -> None:
        self.feed([self.next])

    def feed(self, tokens: List[int]) -> None:
        if CAPACITY:  # noqa: SIM102
            if self.position + len(tokens) > CAPACITY:
                raise Unreadable(f"with its answer it passes the model's {CAPACITY} tokens")
        self.scores = self.decoder.feed(tokens, self.position)
        self.position, self.next = self.position + len(tokens), int(self.scores.argmax())
        self.chosen.append(self.next)

    def logits(self) -> Any:
        return np.array([self.scores])

    def tokens(self) -> Any:
        return np.array([self.chosen])


class Model:
    def __init__(self) -> None:
        self.decoder, self.new_tokens = Decoder(), NEW_TOKENS

    def predict(self, items: List[bytes]) -> List[Dict[str, Any]]:
        """Takes the bytes of an .npy file with one prompt, and writes on past the end of a text."""
        ((name, port),) = INPUTS.items()
        values = next(iter(read_arrays(items[0], name).values()))
        values = values[None] if values.ndim < len(port["least"]) else values
        is_a_row = values.size and values.shape[0] == 1 and values.ndim == len(port["least"])
        if not is_a_row or values.dtype.kind not in ("iu" if values.ndim == 2 else "f"):
            raise Unreadable(f'it is not one row of "{name}"')
        inputs = {name: values.astype(np.int64 if values.ndim == 2 else np.float32)}
        if FIRST_TOKENS:
            inputs["input_ids"] = np.array([FIRST_TOKENS])
        greedy = Greedy(self.decoder, self.new_tokens)
        greedy.set_inputs(inputs)
        greedy.prefill()
        for _ in range(self.new_tokens - 1):
            greedy.step()
        return [{"tokens": greedy.tokens()[0]}]
