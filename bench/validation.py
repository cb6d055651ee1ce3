"""Turns parsed TOML or JSON into a dataclass, or says which key is wrong."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from bench.errors import BenchError

T = TypeVar("T")

_PLAIN_WORDS = {
    "missing": "is missing",
    "unexpected_keyword_argument": "is not a known key",
    "dataclass_type": "should be a table",
}
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validate(kind: type[T], data: Any, place: str, remedy: str) -> T:
    try:
        value: T = _adapter(kind).validate_python(data)
    except ValidationError as error:
        problems = [
            f'"{".".join(map(str, found["loc"])) or "the entry"}" '
            + _PLAIN_WORDS.get(found["type"], found["msg"].removeprefix("Input "))
            for found in error.errors()[:5]
        ]
        raise BenchError(f"{place}: {'; '.join(problems)}. {remedy}") from None
    return value
