"""Reads a suite's file, which holds a network definition with $name placeholders and the values for each."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from platformdirs import user_config_path
from pydantic import with_config

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import SHIPPED, StrPath, read_toml
from bench.core.validation import require_format, validate

FORMAT = 1
MAX_POINTS = 1000
_MAX_NET_CHARACTERS = 2**20
_NAME = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
Value = bool | int | float | str
Point = dict[str, str]  # one point of the grid: the label of each parameter's value


@with_config(extra="forbid")
@dataclass(frozen=True)
class Suite:
    net: str
    grid: dict[str, list[Value] | dict[str, Value]]  # a TOML table gives each value a label
    description: str = ""
    format: int = FORMAT

    @property
    def axes(self) -> dict[str, dict[str, str]]:
        """Returns the values of each parameter as text, keyed by label."""
        axes = {}
        for name, given in self.grid.items():
            labelled = given.items() if isinstance(given, dict) else zip(given, given, strict=True)
            axes[name] = {_spelt(label): _spelt(value) for label, value in labelled}
        return axes

    def points(self) -> Iterator[Point]:
        return (dict(zip(self.grid, labels, strict=True)) for labels in product(*self.axes.values()))

    def definition(self, point: Point) -> str:
        """Returns the network's definition at one point. A value may hold other $names, one level deep."""
        texts = {name: self.axes[name][label] for name, label in point.items()}
        return _filled(_filled(self.net, texts), texts)


def _spelt(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _names_in(text: str) -> list[str]:
    return [(plain or braced).lower() for plain, braced in _NAME.findall(text)]


def _filled(text: str, values: Mapping[str, str]) -> str:
    if len(text) + sum(len(values[name]) for name in _names_in(text)) > _MAX_NET_CHARACTERS:
        raise BenchError(f"A suite's net may have {_MAX_NET_CHARACTERS:,} characters. Make it smaller.")
    return _NAME.sub(lambda found: values[(found[1] or found[2]).lower()], text)


def suites() -> dict[str, Path]:
    """Finds the suites by name, preferring the working folder, then the user's, then the shipped folder."""
    folders = (SHIPPED, user_config_path("bench"), Path())
    return {path.stem.lower(): path for folder in folders for path in sorted(folder.glob("suites/*.toml"))}


def find_suite(name_or_path: StrPath) -> Path:
    given, known = os.fspath(name_or_path), suites()
    if given.lower() in known:
        return known[given.lower()]
    if os.path.exists(given) or given.lower().endswith(".toml"):
        return Path(given)
    raise BenchError(
        f'There is no suite "{given}".{did_you_mean(given.lower(), known)} The suites are '
        f"{', '.join(known)}; a .toml file works too."
    )


def read_suite(path: Path) -> Suite:
    table = read_toml(path)
    require_format(table.get("format", FORMAT), FORMAT, path)
    if isinstance(grid := table.get("grid"), dict):
        if "net" in grid and "net" not in table:
            raise BenchError(f"{path}: net is inside [grid]. Move it above that line.")
        table["grid"] = {name: v if isinstance(v, list | dict) else [v] for name, v in grid.items()}
    suite = validate(Suite, table, str(path), "docs/diagnosing.md lists the keys.")
    axes = suite.axes
    count = math.prod(map(len, axes.values())) if axes else 0
    if not 0 < count <= MAX_POINTS:
        raise BenchError(f"{path}: its grid has {count:,} points. Give it from 1 to {MAX_POINTS:,}.")
    used = _names_in(" ".join([suite.net, *(text for texts in axes.values() for text in texts.values())]))
    for name in used:
        if name not in axes:
            raise BenchError(f"{path}: ${name} has no values.{did_you_mean(name, axes)} Add it under [grid].")
    for name in axes:
        if name not in used:
            raise BenchError(
                f'{path}: "{name}" is in [grid], but the net has no ${name}. Use it or remove it.'
            )
    return suite
