"""Reads named sizes, such as a sequence length or a resolution, as --dim gives them."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import product
from typing import NamedTuple

from bench.core.errors import BenchError
from bench.core.keywords import distinct

SEQUENCE, RESOLUTION, HEIGHT, WIDTH = "sequence", "resolution", "height", "width"
PROMPT_TOKENS, NEW_TOKENS = "prompt_tokens", "new_tokens"  # a model that is given these generates
BATCH = "batch"  # the name of the batch size among an engine's ranges
MAX_COMBINATIONS = 256
MAX_SIZE = 10**7
# Each string is NAME=A,B. A mapping's values are a size or several.
NamedSizes = str | Iterable[str] | Mapping[str, int | Iterable[int]]
_FORM = "Write it as in --dim sequence=32,128."


class Range(NamedTuple):
    """The sizes that one engine takes. A runtime that tunes its kernels does so for `best`."""

    least: int
    best: int
    most: int

    def __str__(self) -> str:
        return "..".join(map(str, self))


def combinations_of(given: NamedSizes) -> list[dict[str, int]]:
    """Returns each combination of the sizes. With no size given, that is one empty combination."""
    sizes: dict[str, tuple[int, ...]] = {}
    for name, numbers in map(_parsed, distinct(given)):
        if max(numbers) > MAX_SIZE:
            raise BenchError(f'--dim "{name}" is past the limit of {MAX_SIZE:,}. Give a smaller size.')
        sizes[name] = distinct((*sizes.get(name, ()), *numbers))
    if (count := math.prod(map(len, sizes.values()))) > MAX_COMBINATIONS:
        raise BenchError(
            f"--dim gives {count:,} combinations, past the limit of {MAX_COMBINATIONS}. Give fewer."
        )
    return [dict(zip(sizes, values, strict=True)) for values in product(*sizes.values())]


def one_combination(given: NamedSizes) -> dict[str, int]:
    first, *others = combinations_of(given)
    if others:
        raise BenchError("Only `bench run` takes several sizes for one --dim. Give one.")
    return first


def spell_sizes(sizes: Mapping[str, int] | None) -> tuple[str, ...]:
    return tuple(f"{name}={size}" for name, size in (sizes or {}).items())


def with_sizes(name: str, sizes: Mapping[str, int] | None) -> str:
    others = dict(sizes or {})
    tokens = "+".join(str(others.pop(key)) for key in (PROMPT_TOKENS, NEW_TOKENS) if key in others)
    parts = [*spell_sizes(others), *([f"{tokens} tokens"] if tokens else [])]
    return f"{name} ({', '.join(parts)})" if parts else name


def _parsed(text: str) -> tuple[str, list[int]]:
    name, sign, values = str(text).partition("=")
    if not (sign and name.strip()):
        raise BenchError(f'--dim "{text}" has no name. {_FORM}')
    if not re.fullmatch(r"\s*0*[1-9]\d{0,17}([\s,;]+0*[1-9]\d{0,17})*[\s,]*", values):
        raise BenchError(f'--dim "{text}" needs whole numbers, 1 or more. {_FORM}')
    return name.strip().lower(), [int(number) for number in re.findall(r"\d+", values)]
