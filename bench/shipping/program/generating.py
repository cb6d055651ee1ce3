"""Gives a runtime's decoder the methods that the steps of generation call."""

from typing import Any, Dict, List

import numpy as np

from bench.agent.steps.items import Unreadable

from .settings import CAPACITY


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
