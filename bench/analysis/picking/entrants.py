"""Gives each cell the figures that it competes on, each with the margin by which chance may move it."""

import math
from dataclasses import dataclass

from bench.analysis.measures import LATENCY, MEASURES, Measure
from bench.analysis.speed import BETWEEN_BUILDS, within_a_run
from bench.results import figures
from bench.results.cells import Cell
from bench.results.scoring import CellScore, ScoreSet


@dataclass(frozen=True)
class Scale:
    """How one kind of figure is spoken of and ordered."""

    noun: str
    unit: str  # with the space that comes before it
    is_higher_better: bool = False
    missing: str = ""  # why a cell has no such figure, and how to get one

    def shortfall(self, value: float, target: float) -> float:
        return target - value if self.is_higher_better else value - target


@dataclass(frozen=True)
class Figure:
    value: float
    text: str
    reach: float
    pairing: str | None = None  # see `CellScore`
    paired_reach: float = 0.0


@dataclass(frozen=True)
class Entrant:
    cell: Cell
    figures: dict[str, Figure]

    @property
    def name(self) -> str:
        return f"{self.cell.title} on {self.cell.device}"


def scales_for(scores: ScoreSet | None) -> dict[str, Scale]:
    score = Scale("score", "", True, "it has no score, which takes a run with --data")
    if scores:
        unit = scores.unit if scores.unit in ("", "%") else f" {scores.unit}"
        score = Scale(scores.noun, unit, scores.is_higher_better, f"it has no {scores.title}")
    return {
        "score": score,
        "latency": Scale("latency", " ms"),
        "throughput": Scale("throughput", " items/s", True, "its throughput was not measured"),
        "energy": Scale("energy", " mJ/item", False, "its energy was not measured"),
        "memory": Scale("memory", " MB", False, "its memory was not measured"),
    }


def cost_figures(cell: Cell) -> dict[str, Figure]:
    """Returns the cell's figures other than its score.

    The reaches of two cells add up to the uncertainty that `bench compare` allows between two engines.
    """
    found = {}
    for measure in MEASURES:
        if value := measure.shown(cell.result):
            number = figures.latency(cell.result.timing) if measure is LATENCY else figures.significant(value)
            text = f"{number} {measure.unit}"
            found[measure.name] = Figure(value, text, value * _relative_reach(cell, measure))
    return found


def _relative_reach(cell: Cell, measure: Measure) -> float:
    if measure.name == "memory":
        return 0
    result = cell.result
    builds = result.builds.spread if result.builds else BETWEEN_BUILDS
    processes = measure.between_runs(cell.setup.is_cpu)
    return within_a_run(result, measure) + (builds + processes) / 2


def score_figure(score: CellScore, scores: ScoreSet) -> Figure:
    text = figures.score(score.value, scores.unit) + scales_for(scores)["score"].unit
    return Figure(score.value, text, score.reach, score.pairing, score.paired_reach)


def can_be_told_apart(first: Figure, second: Figure, kind: str) -> bool:
    margin = math.hypot(first.reach, second.reach) if kind == "score" else first.reach + second.reach
    if first.pairing and first.pairing == second.pairing:
        margin = min(margin, math.hypot(first.paired_reach, second.paired_reach))
    return abs(first.value - second.value) > margin
