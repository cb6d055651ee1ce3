"""Searches for the cheapest layers to leave unquantised, to keep a network within an accuracy budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

from bench.calibration.samples import CalibrationInputs
from bench.calibration.simulation import ErrorMeter, Simulation, layer_costs
from bench.core.graph import Graph
from bench.core.options import QuantizationOptions
from bench.core.progress import Progress
from bench.frontends.onnx.probe import Probe
from bench.precision.placement import quantizable
from bench.precision.quantize import Scheme, quantized
from bench.tasks.base import Task

RANKING_ITEMS = 8
_ERROR_ITEMS = 32


@dataclass(frozen=True)
class Choice:
    kept: list[str]  # the nodes left unquantised
    error: float | None = None
    drop: float | None = None


def fewest(ranked: Sequence[str], holds: Callable[[frozenset[str]], bool]) -> frozenset[str]:
    """Returns a small subset of `ranked` for which `holds` is true.

    It bisects for the shortest prefix that is enough, then drops each name that is not needed. `holds` must
    be true for the whole of `ranked`.
    """
    length = bisect_left(range(len(ranked)), True, key=lambda length: holds(frozenset(ranked[:length])))
    kept = frozenset(ranked[:length])
    # Skip the last name of the prefix, which the bisection has just shown to be needed.
    for name in reversed(ranked[: max(0, length - 1)]):
        if holds(kept - {name}):
            kept -= {name}
    return kept


def search(
    graph: Graph,
    scheme: Scheme,
    samples: CalibrationInputs,
    budget: QuantizationOptions,
    task: Task | None,
    progress: Progress,
) -> Choice:
    """Chooses the nodes to leave unquantised so that the network meets `max_error` and `max_drop`.

    `graph` must have the samples' batch size. `task` scores the calibration items, for `max_drop`.
    """
    scheme = scheme.simulated()
    candidates = quantizable(graph, scheme.precision, scheme.target == "cpu")
    free = [name for name in candidates if name not in scheme.skipped and name not in scheme.spared]
    runs, expected = count(), _expected_runs(len(free), samples, budget)

    def advance() -> None:
        progress(0, 0)  # it may raise, to stop the search
        done = next(runs)
        progress(done, max(expected, done + done // 10 + 1))

    trials = ErrorMeter(graph, samples, advance)
    simulation = Simulation(graph, task, samples.batch, advance) if task else None

    @cache
    def tried(kept: frozenset[str]) -> Choice:
        rounded = Probe(quantized(graph, replace(scheme, skipped=scheme.skipped | kept)))
        error = None if budget.max_error is None else trials.error(rounded, _ERROR_ITEMS)
        drop = None
        if simulation:
            scores, fault = simulation.scores(rounded, scheme.precision)
            drop = scores.drop
            if drop is None:
                drop = 100.0 if fault else 0.0
        return Choice([name for name in free if name in kept], error, drop)

    def holds(kept: frozenset[str]) -> bool:
        choice = tried(kept)
        return (choice.error or 0) <= (budget.max_error or 0) and (choice.drop or 0) <= (budget.max_drop or 0)

    if holds(frozenset()):
        return tried(frozenset())
    found = layer_costs(graph, scheme, free, partial(trials.error, items=RANKING_ITEMS))
    ranked = sorted(found, key=lambda harm: harm.worth_keeping, reverse=True)
    return tried(fewest([harm.node for harm in ranked], holds))


def _expected_runs(layers: int, samples: CalibrationInputs, budget: QuantizationOptions) -> int:
    """Estimates the inferences of a search: a few for each layer, and a pass for each step of the choice."""

    def runs(items: int) -> int:
        return math.ceil(min(items, samples.count) / samples.batch)

    in_a_step = 0 if budget.max_error is None else runs(_ERROR_ITEMS)
    in_a_step += 0 if budget.max_drop is None else runs(samples.count)
    return (layers + 1) * runs(RANKING_ITEMS) + (2 * layers.bit_length() + 2) * in_a_step
