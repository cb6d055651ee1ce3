"""Groups cells' scores by the data that they were taken on, since only those can be ranked together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bench.core import formats
from bench.results.cells import StoredCell
from bench.results.identity import is_one_set
from bench.results.schema import Z_95, DataScores, Metric, Result

MEASURED, PUBLISHED = "measured", "published"
CAVEATS = {
    MEASURED: "Measured scores hold for their data alone. If a network was trained on those items its score "
    "is too high, so do not compare it with a published one.",
    PUBLISHED: "Published scores are others' figures for the trained networks. They were not measured on "
    "these engines, and quantised engines have none.",
}
_NEGLIGIBLE = 0.0005  # as a fraction of a metric's value
_Scoring = tuple[StoredCell, Result, DataScores]


@dataclass(frozen=True)
class CellScore:
    value: float
    source: Result | str  # the result that measured the value, or the source that published it
    interval: tuple[float, float] | None = None
    # Engines of one network that were scored beside one reference share `pairing`, and differ by chance only
    # on the items where one of them left the reference. `paired_margin` is this engine's part of that margin.
    pairing: str | None = None
    paired_margin: float = 0.0

    @property
    def margin(self) -> float:
        return abs(self.interval[1] - self.interval[0]) / 2 if self.interval else 0


@dataclass(frozen=True, eq=False)
class ScoreSet:
    """One metric on one data set, for each cell that has it."""

    basis: str
    name: str
    items: int | None
    metric: str
    unit: str = "%"
    is_higher_better: bool = True
    scores: dict[StoredCell, CellScore] = field(default_factory=dict)
    most_items: int | None = None  # set if some cells were also scored on others' calibration items
    item_noun: str = "item"

    @property
    def data(self) -> str:
        if self.items is None:
            return self.name
        count = f"{self.items:,} to {self.most_items:,}" if self.most_items else f"{self.items:,}"
        return f"{count} {self.item_noun}s of {self.name}"

    @property
    def noun(self) -> str:
        title = formats.metric_title(self.metric)
        return f"{PUBLISHED} {title}" if self.basis == PUBLISHED else title

    @property
    def title(self) -> str:
        return f"{self.basis} {formats.metric_title(self.metric)} on {self.data}"


def score_sets(cells: Sequence[StoredCell]) -> list[ScoreSet]:
    """Returns the sets that these cells have scores on, the most useful first.

    That is the measured set that covers the most cells. A published set comes first only where no measured
    one has two cells to compare.
    """
    found = [*_measured(cells), *_published(cells)]
    return sorted(
        found, key=lambda s: (len(s.scores) < 2, s.basis != MEASURED, -len(s.scores), -(s.items or 0))
    )


def _published(cells: Sequence[StoredCell]) -> list[ScoreSet]:
    found: dict[str, ScoreSet] = {}
    for cell in cells:
        if facts := cell.published:
            metric, value = facts.main
            own = found.setdefault(facts.set_name, ScoreSet(PUBLISHED, facts.set_name, None, metric))
            own.scores[cell] = CellScore(value, facts.source)
    return list(found.values())


def _measured(cells: Sequence[StoredCell]) -> list[ScoreSet]:
    found: list[tuple[ScoreSet, Result, DataScores]] = []
    scored = [(cell, result) for cell in cells for result in cell.current_runs if result.accuracy.data]
    scorings = [(cell, run, data) for cell, run in scored for data in run.accuracy.score_sets if data.by_name]
    # A set is known by its first member, so one with a hash of its items must come first.
    scorings.sort(key=lambda scoring: not scoring[2].items_sha256)
    for cell, result, data in scorings:
        name, metric = data.main
        alike = (
            known
            for known, first, its_data in found
            if known.metric == name
            and is_one_set(its_data, data, first.workload.preprocessing == result.workload.preprocessing)
        )
        own = next(alike, None)
        if not own:
            own = ScoreSet(MEASURED, data.name, data.items, name, metric.unit, metric.is_higher_better)
            found.append((own, result, data))
        own.scores.setdefault(cell, _score(cell, result, data, metric))
    return [
        _of_tokens(own) if data.item_noun == "token" else _widened(own, data, scorings)
        for own, _, data in found
    ]


def _of_tokens(own: ScoreSet) -> ScoreSet:
    """Each vocabulary makes another number of tokens of one text."""
    sources = (score.source for score in own.scores.values() if isinstance(score.source, Result))
    counts = {data.items for source in sources for data in source.accuracy.score_sets}
    return replace(
        own, items=min(counts), most_items=max(counts) if len(counts) > 1 else None, item_noun="token"
    )


def joined_across_sizes(sets: Sequence[ScoreSet]) -> list[ScoreSet]:
    """Joins the scores of one text at different numbers of tokens, for a ranking that keeps those apart."""

    def can_join(first: ScoreSet, second: ScoreSet) -> bool:
        is_one_text = all((own.item_noun, own.name) == ("token", first.name) for own in (first, second))
        sizes = {cell.net.dims for cell in first.scores}
        return (
            is_one_text
            and first.metric == second.metric
            and sizes.isdisjoint(cell.net.dims for cell in second.scores)
        )

    found: list[ScoreSet] = []
    for own in sets:
        place = next((place for place, known in enumerate(found) if can_join(known, own)), None)
        if place is None:
            found.append(own)
        else:
            found[place] = _of_tokens(replace(own, scores=found[place].scores | own.scores))
    return found


def _widened(own: ScoreSet, data: DataScores, scorings: Sequence[_Scoring]) -> ScoreSet:
    """Adds the cells of other runs on the same data to a set from which calibration took some items."""
    calibrated = [
        (r, theirs) for _, r, theirs in scorings if r.quantization and is_one_set(data, theirs, False)
    ]
    if not calibrated:
        return own
    first, data = calibrated[0]
    references = {
        cell.net: theirs.by_name[own.metric]
        for cell, _, theirs in scorings
        if cell in own.scores and own.metric in theirs.by_name and is_one_set(data, theirs, False)
    }
    scores, counts = dict(own.scores), {data.items}
    for cell, result, theirs in scorings:
        name, metric = theirs.main
        if cell in scores or name != own.metric or not _is_from_one_source(first, data, theirs):
            continue
        scores[cell] = _score(cell, result, theirs, metric)
        known = references.get(cell.net)
        # An engine that gave the reference's answer for every item has the reference's score on any of them.
        if theirs.agreement == 100 and known and known.reference is not None and known.reference_interval:
            low, high = known.reference_interval
            pairing = _pairing(cell, data, known)
            scores[cell] = CellScore(known.reference, result, (low, high), pairing)
        else:
            counts.add(theirs.items)
    return replace(own, scores=scores, items=min(counts), most_items=max(counts) if len(counts) > 1 else None)


def _is_from_one_source(result: Result, data: DataScores, other: DataScores) -> bool:
    if data.offered_sha256:
        return data.offered_sha256 in (other.items_sha256, other.offered_sha256)
    # A result of format 1 may lack that hash, so the name and the number of items must do.
    found = result.quantization
    return bool(
        found
        and found.source == "data"
        and (data.name, data.items + found.items) == (other.name, other.items)
    )


def _score(cell: StoredCell, result: Result, data: DataScores, metric: Metric) -> CellScore:
    interval = metric.interval[0], metric.interval[1]
    if data.agreement is not None and data.items:
        margin = Z_95 * math.sqrt(100 * max(0, 100 - data.agreement) / data.items)
    elif ends := metric.change_interval:
        margin = max(abs(ends[1] - ends[0]) / 2, _NEGLIGIBLE * abs(metric.value))
    else:
        return CellScore(metric.value, result, interval)
    return CellScore(metric.value, result, interval, _pairing(cell, data, metric), margin)


def _pairing(cell: StoredCell, data: DataScores, metric: Metric) -> str:
    return f"{cell.workload} {data.tensors_sha256[:12]} {metric.reference}"
