"""Finds room for the names of a scatter plot's points, so that no name covers a point or another name."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import compress, pairwise
from typing import NamedTuple

Spot = tuple[float, float]


class Rectangle(NamedTuple):
    left: float
    low: float
    right: float
    high: float

    @property
    def centre(self) -> Spot:
        return (self.left + self.right) / 2, (self.low + self.high) / 2

    def nearest_to(self, spot: Spot) -> Spot:
        return min(max(spot[0], self.left), self.right), min(max(spot[1], self.low), self.high)

    def is_crossed(self, start: Spot, end: Spot) -> bool:
        enter, leave = 0.0, 1.0
        for low, high, origin, target in zip(self[:2], self[2:], start, end, strict=True):
            if origin == target:
                if not low < origin < high:
                    return False
                continue
            first, last = sorted(((low - origin) / (target - origin), (high - origin) / (target - origin)))
            enter, leave = max(enter, first), min(leave, last)
        return enter < leave


def place_labels(
    spots: Sequence[Spot],
    sizes: Sequence[Spot],
    is_on_front: Sequence[bool],
    frame: Rectangle,
    mark: float,
    rings: int,
    obstacles: Sequence[Rectangle] = (),
    most: int | None = None,
) -> dict[int, Rectangle]:
    """Returns a box in `frame` for each name that has room, as near to its point as it can be.

    `sizes` has the width and height of each name, and `mark` is the radius of a point. The points on the
    front are named first. The stepped line through them is kept clear, and so are `obstacles`. If it can, a
    name goes where its leader line crosses no other name or leader line.
    """
    taken = [Rectangle(x - mark, y - mark, x + mark, y + mark) for x, y in dict.fromkeys(spots)]
    taken += obstacles
    for (x, y), (next_x, next_y) in pairwise(compress(spots, is_on_front)):
        taken.append(Rectangle(min(x, next_x), y - 1, max(x, next_x), y + 1))
        taken.append(Rectangle(next_x - 1, min(y, next_y), next_x + 1, max(y, next_y)))
    placed: dict[int, Rectangle] = {}
    for index in sorted(range(len(spots)), key=lambda index: not is_on_front[index])[:most]:
        spot, size = spots[index], sizes[index]
        free = (box for box in _places(spot, size, mark, rings, frame) if _is_free(box, taken))
        chosen = None
        for box in free:
            if not any(_is_tangled(spot, box, spots[other], name) for other, name in placed.items()):
                chosen = box
                break
            chosen = chosen or box
        if chosen:
            placed[index] = chosen
            taken.insert(0, chosen)
    return placed


def _is_tangled(spot: Spot, name: Rectangle, other_spot: Spot, other_name: Rectangle) -> bool:
    ours, theirs = (spot, name.nearest_to(spot)), (other_spot, other_name.nearest_to(other_spot))
    return (
        other_name.is_crossed(*ours)
        or name.is_crossed(*theirs)
        or (_separates(*ours, theirs) and _separates(*theirs, ours))
    )


def _separates(start: Spot, end: Spot, pair: tuple[Spot, Spot]) -> bool:
    first, second = (
        (end[0] - start[0]) * (y - start[1]) - (end[1] - start[1]) * (x - start[0]) for x, y in pair
    )
    return first * second < 0


def _places(spot: Spot, size: Spot, mark: float, rings: int, frame: Rectangle) -> Iterator[Rectangle]:
    (x, y), (width, height) = spot, size
    for ring in range(rings):
        reach = 1.45 * mark + ring * height * 0.6
        for across, up, leftward, downward in _directions(8 if ring < 2 else 16):
            left = min(max(x + reach * across - width * leftward, frame.left), frame.right - width)
            low = y + reach * up - height * downward
            if left >= frame.left and low >= frame.low and low + height <= frame.high:
                yield Rectangle(left, low, left + width, low + height)


@cache
def _directions(count: int) -> list[tuple[float, float, float, float]]:
    """Returns unit vectors, the level ones first, each with the shares of a name that lie left and below."""
    angles = (2 * math.pi * step / count for step in range(count))
    vectors = sorted(
        ((round(math.cos(a), 3), round(math.sin(a), 3)) for a in angles), key=lambda v: abs(v[1])
    )
    return [(x, y, 0.5 if x == 0 else float(x < 0), 0.5 if y == 0 else float(y < 0)) for x, y in vectors]


def _is_free(box: Rectangle, taken: Iterable[Rectangle]) -> bool:
    left, low, right, high = box
    for other in taken:  # a generator would take twice as long, and this loop is hot
        if low < other[3] and other[1] < high and left < other[2] and other[0] < right:
            return False
    return True
