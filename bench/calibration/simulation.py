"""Measures on the host what quantising costs, by running a quantised graph beside the unquantised graph."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bench.calibration.samples import CalibrationInputs
from bench.check.allowances import derived_outputs
from bench.check.answers import Answers, answer_all, scores_of
from bench.core.distance import row_errors
from bench.core.graph import Array, Graph, node_name
from bench.frontends.onnx.probe import Probe
from bench.precision.quantize import Scheme, quantized, quantized_nodes
from bench.precision.wiring import Wiring
from bench.results.schema import DataScores
from bench.tasks.base import Fault, Sheet, Task

# How many multiplications take as long as moving one value, going by the peak figures of today's chips.
_MACS_FOR_A_VALUE = {"cpu": 30, "flags": 300, "typed": 300}
# An unquantised layer's input and output are also converted, which reads and writes each once more.
_MOVES_OF_AN_ACTIVATION = 4
REFERENCE = "fp32"


@dataclass(frozen=True)
class LayerCost:
    """Weighs the error that quantising one layer causes against the time that it is likely to save."""

    node: str
    error: float  # of the network's outputs, when only this node is quantised
    saving: float  # its estimated share of the time that quantising all the nodes saves

    @property
    def worth_keeping(self) -> float:
        """Independent errors add as squares, so this is the error removed for the time given up."""
        return self.error**2 / self.saving


def layer_costs(
    graph: Graph, scheme: Scheme, free: Sequence[str], error_of: Callable[[Probe], float]
) -> list[LayerCost]:
    """Quantises each of the `free` nodes alone, and measures the outputs' error with `error_of`."""
    savings, found = _savings(graph, free, _MACS_FOR_A_VALUE[scheme.target]), []
    for name in free:
        alone = replace(scheme, skipped=scheme.skipped.union(free) - {name}, rewrites=())
        rounded = quantized(graph, alone)
        if not quantized_nodes(rounded):  # TensorRT quantises some nodes only with their neighbours
            rounded = quantized(graph, replace(alone, target="cpu"))
        found.append(LayerCost(name, error_of(Probe(rounded)), savings[name] / sum(savings.values())))
    return found


def _savings(graph: Graph, names: Sequence[str], macs_for_a_value: int) -> dict[str, int]:
    wiring, savings = Wiring(graph), {}
    for node in (node for node in wiring.nodes if node_name(node) in names):
        before, after = map(wiring.sizes, (node.input[0], *node.output))
        moved = _MOVES_OF_AN_ACTIVATION * (math.prod(before) + math.prod(after))
        if (kernel := wiring.weights.get(node.input[1])) is None:  # a product of attention
            macs = math.prod(after) * before[-1]
            moved += _MOVES_OF_AN_ACTIVATION * math.prod(wiring.sizes(node.input[1]))
        else:
            channels = (after or (1,))[-1] if kernel.ndim == 2 else len(kernel)
            macs, moved = math.prod(after) * kernel.size // max(1, channels), moved + kernel.size
        savings[node_name(node)] = macs + macs_for_a_value * moved
    return savings


@dataclass(frozen=True)
class _Ticking:
    probe: Probe
    tick: Callable[[], None]

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self.tick()
        return self.probe.run(inputs)


class Simulation:
    """Scores a graph on a task's items, except those in `without`. `tick` is called before each inference."""

    def __init__(
        self, exact: Graph, task: Task, batch: int, tick: Callable[[], None], without: Collection[str] = ()
    ) -> None:
        self._task, self._batch, self._tick, self._without = task, batch, tick, without
        self.reference = self.answers(Probe(exact)).rows

    def answers(self, probe: Probe) -> Answers:
        runner = _Ticking(probe, self._tick)
        return answer_all(runner, self._task, self._batch, lambda done, total: None, self._without)

    def scores(self, rounded: Probe, precision: str) -> tuple[DataScores, Fault | None]:
        answers = self.answers(rounded)
        sheet = Sheet(answers.places, answers.rows, self.reference)
        scores = scores_of(self._task, answers, sheet, REFERENCE)
        return scores, self._task.worst_fault(scores, sheet, precision)


class ErrorMeter:
    """Measures a quantised network against the unquantised network."""

    def __init__(self, graph: Graph, samples: CalibrationInputs, tick: Callable[[], None]) -> None:
        self._samples, self._tick = samples, tick
        self._exact, self._derived = _Ticking(Probe(graph), tick), derived_outputs(graph)
        # The inputs and exact outputs of each batch, keyed by the number of items.
        self._solved: dict[int, list[tuple[dict[str, Array], dict[str, Array]]]] = {}

    def error(self, rounded: Probe, items: int) -> float:
        if items not in self._solved:
            self._solved[items] = [(feed, self._exact.infer(feed)) for feed, _ in self._samples.feeds(items)]
        errors = []
        for feed, wanted in self._solved[items]:
            got = _Ticking(rounded, self._tick).infer(feed)
            errors.append([row_errors(got[n], wanted[n]).mean() for n in wanted if n not in self._derived])
        return float(np.mean(errors, axis=0).max())
