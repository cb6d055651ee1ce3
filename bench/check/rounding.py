"""What a correct engine may be off by, in the precisions whose rounding is too coarse for one tolerance.

One figure that passes every net's honest INT8 engine would pass many broken ones. So the same Q/DQ graph is
computed in exact arithmetic, and the engine may be only a little worse than that.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from bench.check.selected import Selected
from bench.check.verdict import TOLERANCES, judge
from bench.core.graph import Array, Graph, live_nodes
from bench.core.seeding import uniform
from bench.frontends.onnx.outputs import selection_of
from bench.frontends.onnx.probe import Probe

_MARGIN = 1.5
# An error over a few values is a matter of luck, so it is drawn again until there are this many.
_ENOUGH_VALUES = 1024
_MAX_DRAWS = 16
_DITHER = 0.01


def derived_outputs(graph: Graph) -> set[str]:
    """Those that follow from other outputs, as probabilities do from logits."""
    source = graph.skeleton.graph
    inputs, outputs = ({value.name for value in side} for side in (source.input, source.output))

    def is_derived(name: str) -> bool:
        nodes = [node for node in source.node if not (outputs - {name}).intersection(node.output)]
        needed = live_nodes(nodes, [name])[1]
        return needed.isdisjoint(inputs) and len(needed & outputs) > 1

    return set(filter(is_derived, outputs)) | selected_outputs(graph)


def selected_outputs(graph: Graph) -> set[str]:
    return set(selection.outputs) if (selection := selection_of(graph)) else set()


class Tail:
    """Judges derived outputs by what the engine's own logits give: a softmax can make a small error large."""

    def __init__(self, graph: Graph) -> None:
        source = graph.skeleton.graph
        derived = derived_outputs(graph)
        self.names = derived - selected_outputs(graph)
        given = [value for value in source.output if value.name not in derived]
        self._given = [value.name for value in given]
        tail = graph.with_ports(given, [value for value in source.output if value.name in self.names])
        nodes = [node for node in source.node if not set(self._given).intersection(node.output)]
        self._graph = tail.rewritten(nodes, graph.weights)

    def expected(self, outputs: Mapping[str, Array], reference: Mapping[str, Array]) -> dict[str, Array]:
        def is_usable(name: str) -> bool:
            is_there = name in outputs and name in reference and outputs[name].shape == reference[name].shape
            return is_there and not np.isnan(outputs[name]).any()

        if not self.names or not self.names <= reference.keys() or not all(map(is_usable, self._given)):
            return dict(reference)
        probe = Probe(self._graph)
        theirs, ours = (
            probe.run({name: side[name] for name in self._given}) for side in (reference, outputs)
        )
        # It stands in for the reference only where the two agree.
        agrees = judge(theirs, {name: reference[name] for name in theirs}, "fp32").verdict != "fail"
        return {**reference, **ours} if agrees else dict(reference)


@dataclass(frozen=True)
class Allowance:
    tolerance: float
    tail: Tail | None = None
    rounding_error: float | None = None
    selected: Selected | None = None

    def expected(self, outputs: Mapping[str, Array], reference: Mapping[str, Array]) -> dict[str, Array]:
        """What the verdict holds the engine's outputs against."""
        wanted = self.tail.expected(outputs, reference) if self.tail else reference
        return {name: v for name, v in wanted.items() if not self.selected or name not in self.selected.names}


def allowance(precision: str, tail: Tail, rounding_error: float) -> Allowance:
    tolerance = min(TOLERANCES[precision], _MARGIN * rounding_error + TOLERANCES["fp16"])
    return Allowance(float(f"{tolerance:.3g}"), tail, rounding_error)


def rounding_error(
    exact: Graph, rounded: Graph, inputs: Mapping[str, Array], index_outputs: Container[str]
) -> float:
    """That of the worst row, apart from the tail."""
    derived, probes = derived_outputs(exact), (Probe(rounded), Probe(exact))
    errors: list[float] = []
    draws = 1
    while len(errors) < draws:
        feed = {name: _dithered(values, len(errors)) for name, values in inputs.items()}
        got, wanted = ({n: v for n, v in probe.run(feed).items() if n not in derived} for probe in probes)
        error = judge(got, wanted, "int8", index_outputs=index_outputs).error
        errors.append(0.0 if error is None else error)  # with NaN, the engine's own check says why
        draws = min(_MAX_DRAWS, math.ceil(_ENOUGH_VALUES / max(1, min(v.size for v in wanted.values()))))
    return max(errors)


def _dithered(values: Array, draw: int) -> Array:
    """Nearly the same, so that it is rounded afresh. Whole numbers are indices."""
    if not draw or np.array_equal(values, np.floor(values)):
        return values
    return np.asarray(values * (1 + uniform(f"dither/{draw}", values.shape, _DITHER)), values.dtype)
