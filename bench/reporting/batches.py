"""Builds the report's line charts of throughput by batch size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bench.reporting.axes import Axis, round_up
from bench.reporting.colours import colour_of
from bench.reporting.scaling import Line, spaced

# The edges of the plot area, inside an image of 360 by 170.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 350, 10, 134
_DASHES = ("", "5 3", "1 3", "7 2 1 2")


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    dashes: str  # tells apart the builds of one precision
    spots: list[tuple[float, float]]


@dataclass(frozen=True)
class Drawing:
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def drawing_of(lines: Sequence[Line]) -> Drawing:
    sizes = {size for line in lines for size, _ in line.points}
    across = Axis([math.log10(size) for size in sizes], 0.1, _LEFT, _RIGHT)
    top = round_up(max(cell.result.timing.throughput or 0 for line in lines for _, cell in line.points))

    def height(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (speed / top), 1)

    curves: list[Curve] = []
    for line in lines:
        colour = colour_of(line.points[0][1].result.precision)
        dashes = _DASHES[sum(curve.colour == colour for curve in curves) % len(_DASHES)]
        spots = [
            (across.place(math.log10(n)), height(c.result.timing.throughput or 0)) for n, c in line.points
        ]
        curves.append(Curve(line.precision, colour, dashes, spots))
    return Drawing(
        curves,
        [(across.place(math.log10(size)), f"{size:,}") for size in spaced(sizes, 8)],
        [(height(speed), f"{speed:,g}") for speed in (0, top / 2, top)],
    )
