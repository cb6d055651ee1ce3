"""Formats numbers and users' text for the terminal and the reports."""

import math
import re
from collections.abc import Sequence

MISSING = "–"
_METRIC_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "ndcg10": "NDCG@10",
    "mrr10": "MRR@10",
    "bits_per_byte": "bits per byte",
    "kl": "KL",
    "wer": "WER",
}


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.splitlines()))


def significant(value: float | None) -> str:
    """Formats a number to three significant digits, keeping all the digits before the decimal point."""
    if value is None or not math.isfinite(value):
        return MISSING
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def span(ends: Sequence[float] | None) -> str:
    return "–".join(map(significant, ends or ()))


def unit_suffix(unit: str) -> str:
    """Returns a unit as it follows a number."""
    return unit if unit in ("", "%") else f" {unit}"


def scaled(value: float | None, unit: str = "") -> str:
    """Formats a number with an SI prefix, so that 1,235,496 becomes "1.24 M"."""
    if value is None:
        return MISSING
    for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= factor:
            return f"{significant(value / factor)} {prefix}{unit}"
    return f"{value:.0f} {unit}".strip()


def moment(created: str) -> str:
    """Formats a result's time of creation to the minute."""
    return created[:16].replace("T", " ")


def error(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1e}"


def percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None:
        return MISSING
    return f"{value:.1f}" + (f" ({interval[0]:.1f}–{interval[1]:.1f})" if interval else "")


def times(gain: float | None, better: str, worse: str) -> str:
    """Formats a ratio, so that 2 becomes "2.00× faster" and 0.5 becomes "2.00× slower"."""
    if not gain:
        return MISSING
    factor = significant(max(gain, 1 / gain))
    return "the same" if factor == "1.00" else f"{factor}× {better if gain > 1 else worse}"


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the other letters as they are."""
    return text[:1].upper() + text[1:]


def metric_title(name: str) -> str:
    return _METRIC_TITLES.get(name, name)


def metric_heading(name: str, unit: str) -> str:
    title = metric_title(name)
    return f"{title if title == name else capitalized(title)} {unit}".strip()


def divergence(value: float | None) -> str:
    """Formats a KL divergence, which is about 1e-12 in fp32 and 0.1 in 4 bits."""
    return error(value) if value and abs(value) < 1e-3 else significant(value)


def _bits(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


_METRIC_FORMS = {"kl": divergence, "bits_per_byte": _bits}


def score(value: float | None, unit: str = "%", interval: list[float] | None = None, name: str = "") -> str:
    """Formats a metric's value and any interval, without the unit."""
    if unit == "%":
        return percent(value, interval)
    # Three digits would show every cosine as 1.00.
    spell = "{:.6f}".format if value is not None and 0.99 < value <= 1 else significant
    if name in _METRIC_FORMS:
        spell = _METRIC_FORMS[name]
    return spell(value) + (f" ({' to '.join(map(spell, interval))})" if interval else "")


def score_change(value: float | None, unit: str = "%", interval: list[float] | None = None) -> str:
    if value is None:
        return MISSING
    form = "+.1f" if unit == "%" else "+.3g"
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")
