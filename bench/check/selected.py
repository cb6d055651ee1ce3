"""Checks the outputs that follow a selection step, such as non-maximum suppression (NMS).

A correct engine may keep different boxes from the reference, so the verdict rests on the tensors before that
step. The outputs are compared only with what the step gives on the engine's own tensors. Ties may still be
broken differently, so a mismatch there leaves the engine unchecked rather than failed.
"""

from collections.abc import Mapping

import numpy as np

from bench.check.verdict import judge
from bench.core.graph import Array, Graph
from bench.frontends.onnx.outputs import Selection
from bench.frontends.onnx.probe import Probe, ProbeError


class Selected:
    def __init__(self, graph: Graph, selection: Selection, inputs: Mapping[str, Array]) -> None:
        source = graph.skeleton.graph
        self.node, self.before, self.names, self._inputs = (
            selection.node,
            selection.before,
            selection.outputs,
            inputs,
        )
        given = [*source.input, *(value for value in source.output if value.name in self.before)]
        ends = [value for value in source.output if value.name in self.names]
        self._graph = graph.with_ports(given, ends).rewritten(selection.nodes, graph.weights)

    def doubt(self, outputs: Mapping[str, Array], precision: str, tolerance: float) -> str | None:
        """Returns a reason to doubt the outputs after the selection step, or None if there is no such reason.

        Call this only after the tensors before the step have passed the check.
        """
        try:
            expected = Probe(self._graph).run(
                {**self._inputs, **{name: outputs[name] for name in self.before}}
            )
        except ProbeError as error:
            return f"ONNX Runtime cannot repeat that step ({error})"
        in_order = judge(outputs, expected, precision, tolerance=tolerance)
        if in_order.verdict != "fail":
            return None
        ours, theirs = (
            {n: np.sort(side[n], axis=None) for n in self.names if n in side} for side in (outputs, expected)
        )
        return (
            in_order.reason if judge(ours, theirs, precision, tolerance=tolerance).verdict == "fail" else None
        )
