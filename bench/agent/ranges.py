"""Refuses inputs outside an engine's range. Some runtimes would run them, but nothing has checked that."""

from typing import Mapping, Optional, Sequence

from .errors import Failure
from .wire import Arrays

ShapeRanges = Mapping[str, Sequence[Sequence[int]]]  # each input's least, best and most shape


def require_within(ranges: Optional[ShapeRanges], inputs: Arrays) -> None:
    for name, (least, _, most) in (ranges or {}).items():
        shape = inputs[name].shape if name in inputs else least
        if len(shape) != len(least) or not all(a <= size <= b for a, size, b in zip(least, shape, most)):
            given, low, high = ("x".join(map(str, sizes)) for sizes in (shape, least, most))
            raise Failure(f'the input "{name}" is {given}, outside the engine\'s range of {low} to {high}')
