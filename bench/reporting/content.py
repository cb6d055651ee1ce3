"""Defines the data that a report template receives. Most parts are computed only when they are used."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from bench import __version__
from bench.analysis.picking.field import Field
from bench.analysis.picking.limits import Limits
from bench.analysis.picking.runner import Pick, pick_among
from bench.reporting import answers, charts, choosing, distributions, grids, layers, matrix, pareto, trades
from bench.reporting.answers import Duel
from bench.reporting.charts import Chart
from bench.results import scenarios
from bench.results.cells import Cell, cells_of, grouped
from bench.results.no_gain import without_gain
from bench.results.objections import SEEDED_NOTE
from bench.results.odd_ones import odd_conditions
from bench.results.schema import Result
from bench.results.scoring import CAVEATS
from bench.results.store import Stored


class Report:
    version = __version__
    load_headings = scenarios.HEADINGS
    caveats = CAVEATS
    seeded_note = SEEDED_NOTE

    def __init__(self, stored: Stored, baseline: Iterable[str] = (), skipped: Iterable[str] = ()) -> None:
        self.results, self.sweeps, self.diagnoses = stored.results, stored.sweeps, stored.diagnoses
        self.skipped = list(skipped)
        self.cells = cells_of(stored.results)
        self.baseline = answers.choose_baseline(self.cells, baseline)
        self.best = answers.best_by_device(self.cells)
        self.unranked = [cell for cell in self.cells if not cell.is_ranked]

    @cached_property
    def best_by_device(self) -> dict[str, list[answers.Best]]:
        return grouped(self.best, lambda best: best.cells[0].device)

    @cached_property
    def odd(self) -> dict[Cell, list[str]]:
        return odd_conditions(self.cells)

    @cached_property
    def pick(self) -> Pick:
        """Returns what `bench pick` answers with no limits."""
        return pick_among(Field(self.cells), Limits())

    @cached_property
    def pick_controls(self) -> dict[str, Any]:
        return choosing.controls_of(self.pick, self.results)

    @cached_property
    def scored_on(self) -> list[str]:
        """Returns the names of the data sets that any result was scored on."""
        return list(dict.fromkeys(r.accuracy.data.name for r in self.results if r.accuracy.data))

    @cached_property
    def metric_columns(self) -> dict[str, str]:
        """Returns the unit of each task's main metric, keyed by metric name. Top-1 is always included."""
        mains = (main for result in self.results for main in list(result.metrics.items())[:1])
        return {"top1": "%"} | {name: metric.unit for name, metric in mains}

    @cached_property
    def workload_duels(self) -> dict[str, list[Duel]]:
        return _by_device(answers.workload_duels(self.cells, self.baseline.workload))

    @cached_property
    def device_duels(self) -> dict[str, list[Duel]]:
        return _by_device(answers.device_duels(self.cells, self.baseline.device))

    @cached_property
    def precision_duels(self) -> list[Duel]:
        return answers.precision_duels(self.cells, self.baseline.precision)

    @cached_property
    def trades(self) -> dict[str, list[trades.Trade]]:
        return grouped(trades.trades(self.cells, self.precision_duels), lambda trade: trade.duel.cell.device)

    @cached_property
    def without_gain(self) -> list[str]:
        return list(without_gain(self.cells))

    @cached_property
    def loads(self) -> list[tuple[Cell, Result, list[str]]]:
        """Returns each cell's newest run under each load, as its result and a row of `load_headings`."""
        newest = {
            (cell, found.name, found.rate): (cell, result, scenarios.row_of(found))
            for cell in self.cells
            for result in cell.history
            if cell.latency and result.workload.graph_sha256 == cell.result.workload.graph_sha256
            for found in result.scenarios or ()
        }
        return list(newest.values())

    @cached_property
    def matrices(self) -> list[matrix.Matrix]:
        return matrix.matrices(self.cells)

    @cached_property
    def plots(self) -> list[pareto.Plot]:
        return pareto.plots(self.cells)

    @cached_property
    def grids(self) -> list[grids.Grid]:
        return grids.grids(self.sweeps)

    @cached_property
    def charts(self) -> dict[str, list[Chart]]:
        return {
            "latency": charts.latencies_by_batch(self.cells),
            "precision": charts.speed_ups(self.precision_duels),
            "batch": charts.batch_scaling(self.cells),
            "distribution": distributions.distributions(self.cells),
            "energy": charts.energies(self.cells),
            "layer-time": layers.layer_times(self.cells),
            "layer-error": layers.layer_errors(self.diagnoses),
            "size": charts.sizes(self.results) if self.results else [],
        }


def _by_device(duels: list[Duel]) -> dict[str, list[Duel]]:
    return grouped(duels, lambda duel: duel.cell.device)
