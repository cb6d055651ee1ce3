"""Defines the data that a report template receives. Most parts are computed only when they are used."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from bench import __version__
from bench.analysis.picking.candidates import CandidatePool
from bench.analysis.picking.runner import Pick, pick_among
from bench.reporting import baselines, charts, svg, tables
from bench.reporting.baselines import BaselinePair
from bench.reporting.legends import unusual_conditions
from bench.reporting.picker import picker_data
from bench.results.cells import StoredCell, cells_of, grouped
from bench.results.figure_table import ENERGY, LATENCY, figures_in
from bench.results.objections import SEEDED_NOTE
from bench.results.scenarios import HEADINGS, row_of
from bench.results.schema import Result
from bench.results.scoring import CAVEATS
from bench.results.store import Stored


class Report:
    version = __version__
    load_headings = HEADINGS
    caveats = CAVEATS
    seeded_note = SEEDED_NOTE

    def __init__(self, stored: Stored, baseline: Iterable[str] = (), skipped: Iterable[str] = ()) -> None:
        self.results, self.sweeps, self.diagnoses = stored.results, stored.sweeps, stored.diagnoses
        self.skipped = list(skipped)
        self.cells = cells_of(stored.results)
        self.unranked = [cell for cell in self.cells if not cell.is_ranked]
        self.figures = figures_in(self.results)
        self.goals = [figure for figure in self.figures if figure.is_goal]
        self.optional_figures = [figure for figure in self.figures if not figure.is_always_shown]
        self.baseline = baselines.choose_baseline(self.cells, baseline)
        self.ratios = baselines.ratios_with(self.optional_figures)
        self.best = tables.best_by_device(self.cells)
        self.best_by_device = grouped(self.best, lambda best: best.cells[0].device)
        self.grids = tables.grids(self.sweeps)
        scored = [result.accuracy.data for result in self.results if result.accuracy.data]
        self.scored_on = list(dict.fromkeys(data.name for data in scored))
        # The unit of each task's main metric, by the metric's name.
        self.metric_columns = {name: own.unit for name, own in (data.main for data in scored if data.by_name)}

    @cached_property
    def unusual(self) -> dict[StoredCell, list[str]]:
        return unusual_conditions(self.cells)

    @cached_property
    def pick(self) -> Pick:
        """Returns what `bench pick` answers with no limits."""
        return pick_among(CandidatePool(self.cells), {})

    @cached_property
    def pick_controls(self) -> dict[str, Any]:
        return picker_data(self.pick, self.results, self.figures)

    @cached_property
    def against_workload(self) -> dict[str, list[BaselinePair]]:
        return _by_device(baselines.against_workload(self.cells, self.baseline.workload))

    @cached_property
    def against_device(self) -> dict[str, list[BaselinePair]]:
        return _by_device(baselines.against_device(self.cells, self.baseline.device))

    @cached_property
    def against_precision(self) -> list[BaselinePair]:
        return baselines.against_precision(self.cells, self.baseline.precision)

    @cached_property
    def tradeoffs(self) -> dict[str, list[BaselinePair]]:
        return _by_device(baselines.also_against_fp16(self.cells, self.against_precision))

    @cached_property
    def slower_when_quantized(self) -> list[str]:
        return list(baselines.slower_when_quantized(self.cells))

    @cached_property
    def loads(self) -> list[tuple[StoredCell, Result, list[str]]]:
        """Returns each cell's newest run under each load, as its result and a row of `load_headings`."""
        newest = {
            (cell, found.name, found.rate): (cell, result, row_of(found))
            for cell in self.cells
            for result in cell.history
            if cell.latency and result.workload.graph_sha256 == cell.result.workload.graph_sha256
            for found in result.scenarios or ()
        }
        return list(newest.values())

    @cached_property
    def matrices(self) -> list[tables.Matrix]:
        return tables.matrices(self.cells)

    @cached_property
    def plots(self) -> list[svg.Scatter]:
        return svg.scatters(self.cells)

    @cached_property
    def charts(self) -> dict[str, list[charts.Chart]]:
        charted = (LATENCY, ENERGY, *self.optional_figures)
        found = {figure.name: charts.figure_charts(self.cells, figure) for figure in charted} | {
            "batch": charts.batch_scaling(self.cells),
            "distribution": charts.distributions(self.cells),
            "layer-time": charts.layer_times(self.cells),
            "layer-error": charts.layer_errors(self.diagnoses),
            "size": charts.sizes(self.results),
        }
        return {name: list(own) for name, own in found.items()}


def _by_device(pairs: Iterable[BaselinePair]) -> dict[str, list[BaselinePair]]:
    return grouped(pairs, lambda pair: pair.cell.device)
