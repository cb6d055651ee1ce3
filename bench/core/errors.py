"""The error that bad input raises, and wording that many messages share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class BenchError(Exception):
    """Bad usage or input. The message names the place and the remedy."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence suggesting the closest known name, or an empty string if none is close."""
    nearest = get_close_matches(name, list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def spell_shape(shape: Sequence[int | str]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
