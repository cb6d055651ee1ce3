"""Turns parsed TOML or JSON into a dataclass, or says which key is wrong."""

from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from bench.core.errors import BenchError

T = TypeVar("T")

# Validators that let users type a keyword in any letter case.
IN_LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
IN_UPPER_CASE = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
ONE_OR_MANY = BeforeValidator(lambda v: [v] if isinstance(v, str | int | float | Decimal) else v)

_PLAIN_WORDS = {
    "missing": "is missing",
    "unexpected_keyword_argument": "is not a known key",
    "dataclass_type": "should be a table",
    "dict_type": "should be a table",
    "tuple_type": "should be a list, in square brackets",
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


def require_format(found: object, readable: int, place: object) -> None:
    if str(found) != str(readable):
        raise BenchError(f"{place}: this release reads format {readable}, not {found}. Upgrade bench.")
