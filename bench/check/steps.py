"""Judges a decoder by its logits, on the tokens that it is forced through."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from bench.agent.backends.decoding import TOKENS
from bench.core.graph import Array
from bench.tasks.next_tokens import DeviceDecoder, Prompt, logit_error


@dataclass(frozen=True)
class Limits:
    """The relative errors that a precision's logits may have. docs/generation.md has their basis."""

    worst: float  # at any position
    mean: float
    between_routes: float | None = None  # see `route_error`


LIMITS = {
    "fp32": Limits(1e-3, 1e-4),
    "tf32": Limits(0.05, 0.01),
    "fp16": Limits(0.1, 0.02),
    "bf16": Limits(0.6, 0.12, 0.12),
    "int8": Limits(1.0, 0.2, 0.15),
    "int4": Limits(2.0, 0.6, 0.15),
}
_ROUTE_STEPS = (1, 2, 3, 4)


def why_wrong(positions: Array, precision: str) -> str | None:
    """`positions` are what `DeviceDecoder.follow` returns."""
    limits, errors = LIMITS[precision], positions["error"]
    token = np.unravel_index(errors.argmax(), errors.shape)[-1] + 1
    if not np.isfinite(errors).all():
        return f"the logits for token {token} have NaN or infinity"
    if errors.max() > limits.worst:
        allowed = f"{precision} allows {limits.worst:g}"
        return f"the logits for token {token} are off by {errors.max():.2g}, and {allowed}"
    if errors.mean() > limits.mean:
        return f"the logits are off by {errors.mean():.2g} on average, and {precision} allows {limits.mean:g}"
    if not positions["is_best"].all():
        return "it chose a token that is not the best by its own logits"
    return None


def why_not_as_rounded(positions: Array) -> str | None:
    """Judges a 4-bit engine against a reference that has the same rounded weights.

    All that may then differ is what the runtime itself rounds to 8 bits, so a fault has far less room to
    hide.
    """
    error, limit = positions["error"].mean(), LIMITS["int8"].mean
    if error <= limit:
        return None
    return f"its logits are {error:.2g} from those that its rounded weights give, and {limit:g} is allowed"


def why_routes_differ(decoder: DeviceDecoder, prompt: Prompt, tokens: Array, precision: str) -> str | None:
    limit = LIMITS[precision].between_routes
    if limit is None or (error := route_error(decoder, prompt, tokens)) <= limit:
        return None
    return (
        f"its logits differ by {error:.2g} between feeding tokens one by one and as a prompt, and "
        f"{precision} allows {limit:g}. Its cache, positions or mask are wrong"
    )


def route_error(decoder: DeviceDecoder, prompt: Prompt, tokens: Array) -> float:
    """Returns how far the engine's steps are from its own run of the same tokens as a longer prompt.

    Coarse weights move the logits so far from the reference's that a wrong cache could hide there. Both
    routes have the same weights, so between them it cannot.
    """
    steps = [step for step in _ROUTE_STEPS if step < tokens.shape[1]]
    stepped, _ = next(decoder.logits(prompt, tokens[:, : steps[-1]], [0], steps[-1] + 1))
    errors = []
    for step in steps:
        longer = {**prompt, TOKENS: np.concatenate([prompt[TOKENS], tokens[:, :step]], axis=1)}
        at_once, _ = next(decoder.logits(longer, tokens[:, :0], [0], 1))
        errors.append(logit_error(stepped[0, step], at_once[0, 0]))
    return median(errors)
