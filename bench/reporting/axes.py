"""Places values along the axes of the report's SVG plots, and chooses their ticks."""

import math
from collections.abc import Sequence

_MARGIN = 0.09


class Axis:
    def __init__(self, values: Sequence[float], least_span: float, start: float, end: float) -> None:
        middle = max(values) / 2 + min(values) / 2
        self.span = (1 + 2 * _MARGIN) * max(max(values) - min(values), least_span)
        self.low, self._start, self._end = middle - self.span / 2, start, end

    def place(self, value: float) -> float:
        return round(self._start + (value - self.low) / self.span * (self._end - self._start), 1)

    def round_powers(self) -> list[float]:
        """Returns ticks for an axis that was given logarithms."""
        digits = 1 if self.span > 0.8 else 2
        powers = (min(self.low + self.span * step / 8, 300) for step in (1, 3, 5, 7))
        return sorted({float(f"{10**power:.{digits}g}") for power in powers} - {0})

    def round_percents(self) -> list[float]:
        step = next(step for step in (0.5, 1, 2, 5, 10, 20) if self.span / step <= 6)
        first, last = math.ceil(self.low / step), math.floor((self.low + self.span) / step)
        return [step * index for index in range(first, last + 1) if 0 <= step * index <= 100]

    def round_values(self) -> list[float]:
        return sorted({float(f"{self.low + self.span * step / 8:.3g}") for step in (1, 3, 5, 7)})


def round_up(value: float) -> float:
    """Returns a round number for the end of a scale that must reach `value`."""
    if not 1e-300 < value < 1e300:
        return value or 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * step for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 12) if power * step >= value)
