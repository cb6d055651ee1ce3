"""Reads named sizes, such as a sequence length or a resolution, as --dim gives them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from bench.core.declaring import distinct
from bench.core.errors import BenchError
from bench.core.typed import whole_numbers

SEQUENCE, RESOLUTION, HEIGHT, WIDTH = "sequence", "resolution", "height", "width"
MAX_COMBINATIONS = 256
MAX_SIZE = 10**7
# Each string is NAME=A,B. A mapping's values are a size or several.
NamedSizes = str | Iterable[str] | Mapping[str, int | Iterable[int]]
_FORM = "Write it as in --dim sequence=32,128."


def combinations_of(given: NamedSizes) -> list[dict[str, int]]:
    """Returns each combination of the sizes. With no size given, that is one empty combination."""
    sizes: dict[str, tuple[int, ...]] = {}
    for name, values in given.items() if isinstance(given, Mapping) else _parsed(distinct(given)):
        name, numbers = name.strip().lower(), distinct(values)
        if not numbers or not all(isinstance(number, int) and number > 0 for number in numbers):
            raise BenchError(f'--dim "{name}" needs whole numbers, 1 or more. {_FORM}')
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
    return f"{name} ({', '.join(spell_sizes(sizes))})" if sizes else name


def _parsed(texts: Iterable[str]) -> Iterator[tuple[str, list[int]]]:
    for text in texts:
        if not (found := re.fullmatch(r"\s*([^=\s][^=]*)=(.*)", text)):
            raise BenchError(f'--dim "{text}" has no name. {_FORM}')
        try:
            yield found[1], whole_numbers("--dim", [found[2]])
        except BenchError:
            raise BenchError(f'--dim "{text}" needs whole numbers. {_FORM}') from None
