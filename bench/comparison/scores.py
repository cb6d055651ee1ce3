"""Whether a change in top-1 is more than chance."""

import math
from dataclasses import dataclass

from bench.results.cells import Cell, scores_on_one_set
from bench.results.schema import Z_95, DataScores


@dataclass(frozen=True)
class Top1:
    """In percent, and points."""

    base: float
    new: float
    change: float
    uncertainty: float


def judge_top1(base: Cell, new: Cell) -> Top1 | None:
    """None unless both were scored on one set."""
    scores = scores_on_one_set(base, new)
    if not (scores and scores[0].items):
        return None
    before, after = scores
    widths = (side.engine.top1_interval[1] - side.engine.top1_interval[0] for side in (before, after))
    margin = min(math.hypot(*widths) / 2, _paired_margin(before, after))
    return Top1(before.engine.top1, after.engine.top1, after.engine.top1 - before.engine.top1, margin)


def _paired_margin(before: DataScores, after: DataScores) -> float:
    """With one reference, two engines can differ only on items where one of them differs from it."""
    is_paired = (before.tensors_sha256, before.reference) == (after.tensors_sha256, after.reference)
    if not is_paired or before.agreement is None or after.agreement is None:
        return math.inf
    differing = max(0, 200 - before.agreement - after.agreement) / 100
    return 100 * Z_95 * math.sqrt(differing / before.items)
