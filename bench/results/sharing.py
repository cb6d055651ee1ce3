"""Takes out of results what their readers have no need to know: home folders, and the names of data items."""

import re
from dataclasses import replace
from typing import Any

from bench.core.homes import without_homes
from bench.core.notices import Notice
from bench.results.diagnosis import Diagnosis
from bench.results.schema import DataScores, Result
from bench.results.store import Stored
from bench.results.sweep import Sweep

_NAMELESS = re.compile(r"(an item|(item|row|line) \d+) \((?!its mask \S+ cannot)")
# Stored results of format 1 may name items in these sentences.
_NAMING = [
    (re.compile(pattern, re.DOTALL), plain)
    for pattern, plain in (
        (r"(items cannot be read, and are left out): (?!(item|row|line) \d+ \().*", r"\1."),
        (
            r"(NaN or infinity for [\d,]+ items), first (?!(item|row|line) \d+\.).*?\.( Try| To find)",
            r"\1.\3",
        ),
        (r"(:\d+: )(?!its file ).*( is listed twice)", r"\1its file\2"),
        (r'(:\d+: )".*"( names no file)', r"\1this line\2"),
        (r"(The first is )(?!(item|row|line) \d+:).*(\. Repair or remove them)", r"\1an item\3"),
        (r"^.*(: it has the class \d+, but the net)", r"A mask\1"),
    )
]


def shareable(result: Result) -> Result:
    """Returns the result without anything private. A result that has nothing private is returned itself."""
    net, accuracy = result.workload, result.accuracy
    clean = replace(
        result,
        reason=None if result.reason is None else without_private(result.reason),
        warnings=list(map(_warning, result.warnings)),
        command=without_homes(result.command),
        label=_values(result.label),
        options=_values(result.options),
        workload=replace(net, name=without_homes(net.name), input_values=_values(net.input_values)),
        device=replace(result.device, details=_values(result.device.details)),
        backend=replace(result.backend, details=_values(result.backend.details)),
        accuracy=replace(accuracy, data=_nameless(accuracy.data), held_out=_nameless(accuracy.held_out)),
    )
    return result if clean == result else clean


def shareable_diagnosis(found: Diagnosis) -> Diagnosis:
    texts = {name: _values(getattr(found, name)) for name in ("workload", "against", "conclusion", "command")}
    return replace(found, warnings=list(map(without_private, found.warnings)), **texts)


def shareable_sweep(found: Sweep) -> Sweep:
    return replace(
        found,
        warnings=_values(found.warnings),
        flags=_values(found.flags),
        outcomes=[replace(outcome, reason=_values(outcome.reason)) for outcome in found.outcomes],
    )


def all_shareable(stored: Stored) -> Stored:
    return Stored(
        list(map(shareable, stored.results)),
        list(map(shareable_sweep, stored.sweeps)),
        list(map(shareable_diagnosis, stored.diagnoses)),
    )


def without_private(text: str) -> str:
    for pattern, plain in _NAMING:
        text = pattern.sub(plain, text)
    return without_homes(text)


def _warning(text: str) -> str:
    """A warning of this run keeps its kind. One that was read from a file has only its words."""
    return text.reworded(without_private(text)) if isinstance(text, Notice) else without_private(text)


def _values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _values(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_values, value))
    return without_homes(value) if isinstance(value, str) else value


def _nameless(data: DataScores | None) -> DataScores | None:
    if not (data and data.unreadable_items):
        return data
    items = [
        text if _NAMELESS.match(text) else "an item (it cannot be read)" for text in data.unreadable_items
    ]
    return replace(data, unreadable_items=_values(items))
