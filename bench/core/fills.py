"""The kinds of values that an input can be filled with."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bench.core.graph import Array

GIVEN = "as given"


@dataclass(frozen=True)
class Span:
    """A range of values from `low` to `high` inclusive.

    The values are whole numbers if the input has an integer type or `is_whole` is set.
    """

    low: float
    high: float
    why: str = GIVEN
    is_whole: bool = False

    @property
    def spec(self) -> str:
        """Returns the range in the syntax of --input. Whole numbers have no decimal point, so 1.0 is "1"."""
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
    """An array of input values supplied by the user."""

    array: Array = field(repr=False)
    file: Path | None = None

    @cached_property
    def sha256(self) -> str:
        """Hashes the shape and values as float64, so that the hash does not depend on the array's dtype."""
        return hashlib.sha256(str(self.array.shape).encode() + self.array.astype("<f8").tobytes()).hexdigest()

    def __str__(self) -> str:
        return f"from {self.file.name}" if self.file else f"an array ({self.sha256[:8]}), {GIVEN}"


@dataclass(frozen=True)
class Needed:
    """Marks an input whose value cannot be guessed. The network is not run until the user gives a value."""

    why: str

    def __str__(self) -> str:
        return f"must be given with --input, as {self.why}"


Given = Span | Values
Fill = Span | Mask | Values | Needed
