"""Feeds the same tokens to a device's decoder and to the reference, and compares their logits.

The logits go by in pieces, and only a few numbers are kept of each position.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bench.agent.backends.decoding import TOKENS
from bench.core.errors import BenchError
from bench.core.files import MIB
from bench.core.graph import Array
from bench.devices.connection import Connection
from bench.devices.pipelines import DevicePipeline
from bench.results.schema import Metric
from bench.tasks.metrics import average, bounded, share

if TYPE_CHECKING:
    from bench.frontends.torch.generator import Generator

Prompt = Mapping[str, Array]
_PIECE_BYTES = 16 * MIB
# What is kept of a position. The losses are of the token that follows it, in nats.
POSITION = np.dtype(
    [
        ("error", "f8"),
        ("kl", "f8"),
        ("loss", "f8"),
        ("reference_loss", "f8"),
        ("is_same", "?"),
        ("is_best", "?"),
    ]
)


@dataclass(frozen=True)
class DeviceDecoder:
    """The decoder that is open on a device. Given fewer rows than its batch, it repeats them."""

    connection: Connection
    generator: "Generator"
    batch: int
    pipeline: DevicePipeline | None = None  # set if the answers to score are a pipeline's

    def filled(self, rows: Array) -> Array:
        return rows[np.arange(self.batch) % len(rows)]

    def set_prompt(self, prompt: Prompt) -> None:
        self.connection.set_prompt({name: self.filled(rows) for name, rows in prompt.items()})

    def chosen(self, prompt: Prompt, forced: Array) -> Array:
        """Returns the tokens that every row chooses after the prompt and after each forced token."""
        self.set_prompt(prompt)
        return self.connection.decode(self.filled(forced), (), is_first=True)[1]

    def logits(
        self, prompt: Prompt, forced: Array, rows: Sequence[int], piece: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yields the logits of these rows at the same positions, with their chosen tokens, piece by piece."""
        self.set_prompt(prompt)
        forced = self.filled(forced)
        for start in range(0, forced.shape[1] + 1, piece):
            part = forced[:, max(0, start - 1) : start + piece - 1]
            logits, tokens = self.connection.decode(part, rows, is_first=not start)
            yield logits, tokens[rows, -logits.shape[1] :]

    def follow(self, prompt: Prompt, tokens: Array, rows: Sequence[int] = ()) -> Array:
        """Makes both sides write `tokens` after the prompt. Returns a POSITION for each row and token.

        `rows` are those of the batch to compare. By default they are those that the prompt fills.
        """
        count = len(prompt[TOKENS])
        rows = list(rows or range(count))
        piece = max(1, _PIECE_BYTES // (4 * self.generator.vocabulary * len(rows)))
        ours = self.logits(prompt, tokens[:, :-1], rows, piece)
        theirs = self.generator.logits(prompt, tokens[:, :-1], piece)
        found = np.zeros((len(rows), tokens.shape[1]), POSITION)
        for start, (logits, chosen), expected in zip(
            range(0, tokens.shape[1], piece), ours, theirs, strict=True
        ):
            if logits.shape[2] != expected.shape[2]:
                raise BenchError(
                    f"the engine scores {logits.shape[2]:,} tokens, but the reference's vocabulary has "
                    f"{expected.shape[2]:,}. Check that they are one model."
                )
            for index, column in np.ndindex(logits.shape[:2]):
                row, place = rows[index] % count, start + column
                choice, token = int(chosen[index, column]), int(tokens[row, place])
                found[index, place] = _compared(logits[index, column], expected[row, column], choice, token)
        return found


def logit_error(ours: Array, theirs: Array) -> float:
    """Returns the relative error of one position's logits, ignoring a shift, which changes nothing."""
    is_possible = np.isfinite(theirs)
    ours, theirs = (side[is_possible].astype(np.float64) for side in (ours, theirs))
    if not np.isfinite(ours).all():
        return np.inf
    return float((ours - theirs).std() / (theirs.std() or 1))


def _compared(ours: Array, theirs: Array, chosen: int, token: int) -> tuple[float | bool, ...]:
    error = logit_error(ours, theirs)
    if not np.isfinite(error):
        return error, 0, 0, 0, False, False
    our_logs, their_logs = _log_softmax(ours), _log_softmax(theirs)
    kl = max(0, float(np.exp(their_logs) @ np.nan_to_num(their_logs - our_logs)))
    is_best = 0 <= chosen < len(ours) and ours[chosen] == ours.max()
    return error, kl, -our_logs[token], -their_logs[token], chosen == theirs.argmax(), is_best


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def agreement_metrics(found: Array) -> dict[str, Metric]:
    """Returns the metrics that need no real text."""
    kl = average(found["kl"], np.zeros(len(found)), is_higher_better=False)
    return {"same_token": share(found["is_same"], np.ones(len(found), bool)), "kl": bounded(kl, 0, np.inf)}


def loss_metric(found: Array, scale: float = 1) -> Metric:
    return average(found["loss"] * scale, found["reference_loss"] * scale, is_higher_better=False)


def perplexity(found: Array) -> Metric:
    loss = loss_metric(found)
    assert loss.reference is not None and loss.reference_interval and loss.change_interval

    def raised(*values: float) -> list[float]:
        return [float(np.exp(min(value, 700))) for value in values]

    ours, theirs = raised(loss.value, loss.reference)
    return replace(
        loss,
        value=ours,
        interval=raised(*loss.interval),
        reference=theirs,
        reference_interval=raised(*loss.reference_interval),
        change=ours - theirs,
        change_interval=[raised(loss.reference + end)[0] - theirs for end in loss.change_interval],
    )
