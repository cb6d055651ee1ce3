"""Follows each configuration over time, and says what changed wherever its figure stepped."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median
from typing import Any

from bench.analysis.matching import workload_changes
from bench.analysis.runner import DEFAULT_THRESHOLD, require_threshold
from bench.analysis.significance import BETWEEN_BUILDS
from bench.analysis.steps import find_steps
from bench.core.errors import BenchError
from bench.results.cells import StoredCell, cells_of, grouped, variant_of
from bench.results.conditions import conditions, differences
from bench.results.figures import Figure, Verdict, find_figure
from bench.results.schema import Result
from bench.results.selection import select
from bench.results.store import DEFAULT_FOLDER, Sources, results_in

# A change in one of these is an event in a series. If runs keep alternating in it, they are separate series.
_RIVALS: tuple[Callable[[Result], str | None], ...] = (
    lambda r: r.device.hardware,
    lambda r: f"{r.backend.name} {r.backend.version}",
    lambda r: r.at("telemetry.power_mode"),
    lambda r: r.workload.weights,
)


@dataclass(frozen=True)
class LevelChange:
    index: int  # of the first run at the new level, in the series' `runs`
    result: Result  # that run
    before: float  # the median of the runs at each level
    after: float
    verdict: Verdict
    changes: dict[str, list[str]]  # what differs from the run before, with its old and new value
    is_confirmed: bool  # whether both levels have two runs or more

    @property
    def change(self) -> float:
        """The change in percent."""
        return 100 * (self.after / self.before - 1)

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "result"}
        return own | {"change": self.change} | _identity(self.result)


@dataclass(frozen=True)
class Series:
    title: str
    figure: Figure
    runs: list[Result]  # those with a figure, oldest first
    values: list[float]
    steps: list[LevelChange]
    failures: list[Result]
    newest: Result

    @property
    def marked_title(self) -> str:
        return f"{self.title}, with seeded weights" if self.newest.workload.is_seeded else self.title

    @property
    def levels(self) -> list[tuple[int, int, float]]:
        """Returns the first index, the last index and the median of each level."""
        return _levels(self.values, [step.index for step in self.steps])

    def to_dict(self) -> dict[str, Any]:
        newest = self.newest
        return {
            "title": self.title,
            "workload": newest.workload.name,
            "device": newest.device.name,
            "precision": newest.precision,
            "batch": newest.batch,
            "on": self.figure.name,
            "unit": self.figure.unit,
            "outcome": newest.outcome,
            "runs": [_identity(run) | {"value": v} for run, v in zip(self.runs, self.values, strict=True)],
            "failures": [_identity(run) | {"reason": run.reason} for run in self.failures],
            "steps": [step.to_dict() for step in self.steps],
        }


def history(
    results: Sources = DEFAULT_FOLDER,
    *,
    on: str = "latency",
    threshold: float = DEFAULT_THRESHOLD,
    workload: str | Iterable[str] | None = None,
    device: str | Iterable[str] | None = None,
    on_skip: Callable[[str], None] = warnings.warn,
) -> list[Series]:
    """Returns each configuration's runs and steps, as `bench history` does."""
    figure = find_figure(on)
    require_threshold(threshold)
    chosen = select(results_in(results, on_skip), workload=workload, device=device)
    timed = [result for result in chosen if result.status == "ok"]
    if timed and not any(map(figure.value, timed)):
        raise BenchError(f"These results have no figures for {figure.name}. Choose another --on.")
    return series_of(cells_of(chosen), figure, threshold)


def series_of(
    cells: Sequence[StoredCell], figure: Figure, threshold: float = DEFAULT_THRESHOLD
) -> list[Series]:
    groups = grouped(cells, lambda cell: (_title(cell.result), cell.net.item, cell.net.values)).values()
    named = grouped(groups, lambda own: _title(own[0].result))
    found = []
    for title, namesakes in named.items():
        for own in namesakes:
            runs = sorted((run for cell in own for run in cell.history), key=lambda run: run.created)
            marks = [own[0].net.item, own[0].net.values[:8]] if namesakes[1:] else []
            for more, part in _untangled(runs):
                detail = ", ".join(mark for mark in (*marks, *more) if mark)
                found.append(_series(f"{title} ({detail})" if detail else title, part, figure, threshold))
    return found


def _title(result: Result) -> str:
    precision = ", ".join([result.precision, *variant_of(result)])
    return f"{result.workload.title} · {precision} · batch {result.batch} on {result.device.name}"


def _untangled(runs: list[Result]) -> list[tuple[list[str], list[Result]]]:
    for read in _RIVALS:
        turns = [value for value, _ in groupby(read(run) for run in runs if run.status == "ok")]
        # One return to an earlier value is a change that was undone.
        if len(turns) > len(set(turns)) + 1:
            return [
                ([value or "", *more], part)
                for value, own in grouped(runs, read).items()
                for more, part in _untangled(own)
            ]
    return [([], runs)]


def _series(title: str, results: list[Result], figure: Figure, threshold: float) -> Series:
    failures = [run for run in results if run.outcome in ("fail", "failed")]
    sound = [run for run in results if run.status == "ok" and run.outcome != "fail"]
    runs = [run for run in sound if 0 < (figure.value(run) or 0) < math.inf]
    values = [figure.value(run) or 0 for run in runs]
    noise = figure.noise(results[-1].device.is_cpu)
    levels = _levels(values, find_steps(values, threshold / 100, noise + BETWEEN_BUILDS))
    steps = [
        LevelChange(
            index=at,
            result=runs[at],
            before=before,
            after=after,
            verdict=figure.verdict(after > before),
            changes=_changes(runs[at - 1], runs[at]),
            is_confirmed=start < at - 1 and at < end,
        )
        for (start, _, before), (at, end, after) in pairwise(levels)
    ]
    return Series(title, figure, runs, values, steps, failures, results[-1])


def _levels(values: Sequence[float], steps: Sequence[int]) -> list[tuple[int, int, float]]:
    spans = pairwise([0, *steps, len(values)]) if values else ()
    return [(start, end - 1, median(values[start:end])) for start, end in spans]


def _changes(before: Result, after: Result) -> dict[str, list[str]]:
    found = differences(map(conditions, (before, after))) | workload_changes(before.workload, after.workload)
    pairs = {"Commit": (before.short_commit, after.short_commit), "Label": (before.label, after.label)}
    found |= {name: [old or "none", new or "none"] for name, (old, new) in pairs.items() if old != new}
    old, new = before.engine.sha256, after.engine.sha256
    return found | ({"Engine": [old[:12], new[:12]]} if old and new and old != new else {})


def _identity(result: Result) -> dict[str, str | None]:
    return {"created": result.created, "label": result.label, "commit": result.commit}
