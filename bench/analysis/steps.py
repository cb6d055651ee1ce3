"""Finds the places where a series of measurements moves to a new level and stays there."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median

# A step must be this many standard errors high. Among 30 runs of pure noise, about one series in fifty has
# such a split somewhere. A longer series has more places to split, so it needs more.
_LEAST_SCORE = 3.4
_USUAL_LENGTH = 30
_FEWEST_SPARE_RUNS = 5  # with fewer, the series cannot show its own noise
_DEVIATIONS_IN_A_MEDIAN_JUMP = 1 / 0.954
_JUMPS_TRUSTED = 0.7  # a step among so few jumps raises their median
_SPIKE = 5  # deviations
_LEAST_DEVIATION = 1e-4


def find_steps(values: Sequence[float], threshold: float, assumed_noise: float) -> list[int]:
    """Returns the index of the first value at each new level. All values must be above 0.

    A step must exceed `threshold`, and also `assumed_noise` while the series is short. Both are fractions.
    """
    if len(values) < 2:
        return []
    logs = list(map(math.log, values))
    jumps = [abs(after - before) for before, after in pairwise(logs)]
    deviation = max(_DEVIATIONS_IN_A_MEDIAN_JUMP * median(jumps), _LEAST_DEVIATION)
    if len(jumps) < 3:  # the median jump may then be the step itself
        deviation = min(deviation, max(assumed_noise / (2 * _SPIKE), _LEAST_DEVIATION))
    kept = [index for index in range(len(logs)) if not _is_a_spike(logs, index, deviation)]
    levels = _Levels([logs[index] for index in kept], deviation)
    edges = levels.best_edges(penalty=(2.5 * deviation) ** 2)
    while (weakest := levels.weakest_edge(edges, threshold, assumed_noise)) is not None:
        del edges[weakest]
        for place in (weakest - 1, weakest):
            if 0 < place < len(edges) - 1:
                edges[place] = levels.best_split(edges[place - 1], edges[place + 1])
    return [kept[edge] for edge in edges[1:-1]]


def _is_a_spike(logs: Sequence[float], index: int, deviation: float) -> bool:
    """Returns whether one run stands apart from the runs on both sides, as a disturbed run does."""
    if not 0 < index < len(logs) - 1:
        return False
    return abs(logs[index] - median(logs[index - 1 : index + 2])) > _SPIKE * deviation


class _Levels:
    """Fits flat levels to a series. Edges are indices, which start at 0 and end at its length."""

    def __init__(self, logs: Sequence[float], jump_deviation: float) -> None:
        self._count, self._jump_deviation = len(logs), jump_deviation
        self._sums = [0, *accumulate(value - logs[0] for value in logs)]
        self._squares = [0, *accumulate((value - logs[0]) ** 2 for value in logs)]

    def _mean(self, start: int, end: int) -> float:
        return (self._sums[end] - self._sums[start]) / (end - start)

    def _scatter(self, start: int, end: int) -> float:
        return max(0, self._squares[end] - self._squares[start] - (end - start) * self._mean(start, end) ** 2)

    def best_split(self, start: int, end: int) -> int:
        return min(range(start + 1, end), key=lambda at: self._scatter(start, at) + self._scatter(at, end))

    def best_edges(self, penalty: float) -> list[int]:
        """Minimises the scatter plus a penalty for each level, by Killick and others' method, PELT."""
        costs, previous, starts = [0.0], [0], [0]
        for end in range(1, self._count + 1):
            totals = {start: costs[start] + self._scatter(start, end) for start in starts}
            previous.append(min(totals, key=totals.__getitem__))
            costs.append(totals[previous[-1]] + penalty)
            starts = [start for start, total in totals.items() if total <= costs[-1]] + [end]
        edges = [self._count]
        while edges[-1]:
            edges.append(previous[edges[-1]])
        return edges[::-1]

    def weakest_edge(self, edges: Sequence[int], threshold: float, assumed_noise: float) -> int | None:
        """Returns the place in `edges` of the least convincing step, or None if all are convincing."""
        spare = self._count - (len(edges) - 1)
        deviation = math.sqrt(sum(self._scatter(*span) for span in pairwise(edges)) / max(spare, 1))
        if spare < _FEWEST_SPARE_RUNS:  # so many levels would fit any noise
            deviation = max(deviation, self._jump_deviation * _JUMPS_TRUSTED)
        score = math.sqrt(_LEAST_SCORE**2 + 2 * math.log(max(1, self._count / _USUAL_LENGTH)))
        # Student's correction, for a deviation that was estimated from few runs.
        score *= 1 + (score**2 + 1) / (4 * max(spare, _FEWEST_SPARE_RUNS))
        least = math.log1p(threshold if spare >= _FEWEST_SPARE_RUNS else max(threshold, assumed_noise))
        strengths = {}
        for place in range(1, len(edges) - 1):
            start, at, end = edges[place - 1 : place + 2]
            height = abs(self._mean(at, end) - self._mean(start, at))
            by_chance = score * deviation * math.sqrt(1 / (at - start) + 1 / (end - at))
            if height <= max(least, by_chance):
                strengths[place] = height / math.sqrt(1 / (at - start) + 1 / (end - at))
        return min(strengths, key=strengths.__getitem__, default=None)
