"""Parses the values that users type after command-line flags."""

import re
from collections.abc import Callable

from bench.core.errors import BenchError


def in_lower_case(flag: str, text: str) -> str:
    return text.lower()


def whole_numbers(flag: str, texts: list[str]) -> list[int]:
    for text in texts:
        if not re.fullmatch(r"\s*\d{1,9}([\s,;]+\d{1,9})*[\s,]*", text):
            raise BenchError(f'{flag} is "{text}". Give whole numbers, as in {flag} 1,8.')
    return [int(number) for text in texts for number in re.findall(r"\d+", text)]


def quantity(flag: str, text: str | None, unit: str) -> float | None:
    """Reads a number, with or without its unit."""
    try:
        return None if text is None else float(text.strip().lower().removesuffix(unit))
    except ValueError:
        raise BenchError(f'{flag} is "{text}". Give a number, as in {flag} 1.5 or 1.5{unit}.') from None


def quantity_in(unit: str, synonym: str = "") -> Callable[[str, str], float | None]:
    return lambda flag, text: quantity(flag, re.sub(f"(?i){synonym}$", "", text), unit)
