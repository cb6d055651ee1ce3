"""The kinds of values that an input can be filled with."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bench.core.graph import Array

GIVEN = "as given"


@dataclass(frozen=True)
class Span:
    """Values from `low` to `high`, both included. They are whole where the input's type is, or `is_whole`."""

    low: float
    high: float
    why: str = GIVEN
    is_whole: bool = False

    @property
    def spec(self) -> str:
        """As --input takes it. 1 and 1.0 are spelt alike."""
        ends = (
            int(end) if float(end).is_integer() and abs(end) < 1e19 else end for end in (self.low, self.high)
        )
        return "..".join(map(str, dict.fromkeys(ends)))

    def __str__(self) -> str:
        return f"{self.spec.replace('..', ' to ')}, {self.why}"


@dataclass(frozen=True)
class Mask:
    def __str__(self) -> str:
        return "ones with some padding at the end, as it is a mask"


@dataclass(frozen=True, eq=False)
class Values:
    """The user's own array."""

    array: Array = field(repr=False)
    file: Path | None = None

    @cached_property
    def sha256(self) -> str:
        """The same numbers hash alike in any type."""
        return hashlib.sha256(str(self.array.shape).encode() + self.array.astype("<f8").tobytes()).hexdigest()

    def __str__(self) -> str:
        return f"from {self.file.name}" if self.file else f"an array ({self.sha256[:8]}), {GIVEN}"


@dataclass(frozen=True)
class Needed:
    """No value can be guessed, so the net is not run until the user gives one."""

    why: str

    def __str__(self) -> str:
        return f"must be given with --input, as {self.why}"


Given = Span | Values
Fill = Span | Mask | Values | Needed
