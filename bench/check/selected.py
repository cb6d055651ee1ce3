"""Checks the outputs that follow a selection step."""

from collections.abc import Mapping

import numpy as np

from bench.check.verdict import judge
from bench.core.graph import Array, Graph
from bench.frontends.onnx.outputs import Selection
from bench.frontends.onnx.probe import Probe, ProbeError


class Selected:
    """The outputs that follow a selection step, such as non-maximum suppression (NMS).

    A correct engine may keep different boxes from the reference, so the verdict rests on the tensors before
    that step. The outputs are compared only with what the step gives on the engine's own tensors. Ties may
    still be broken differently, so a mismatch there leaves the engine unchecked rather than failed.
    """

    def __init__(self, graph: Graph, selection: Selection, inputs: Mapping[str, Array]) -> None:
        source, self._inputs = graph.skeleton.graph, dict(inputs)
        self.node, self.before, self.names = selection.node, selection.before, selection.outputs
        given = [*source.input, *(value for value in source.output if value.name in self.before)]
        ends = [value for value in source.output if value.name in self.names]
        self._graph = graph.with_ports(given, ends).rewritten(selection.nodes, graph.weights)

    def doubt(self, outputs: Mapping[str, Array], precision: str, tolerance: float) -> str | None:
        """Returns a reason to doubt the outputs after the selection step, or None if there is no such reason.

        Call this only after the tensors before the step have passed the check.
        """
        try:
            expected = Probe(self._graph).run(self._inputs | {name: outputs[name] for name in self.before})
        except ProbeError as error:
            return f"ONNX Runtime cannot repeat that step ({error})"
        in_order = judge(outputs, expected, precision, tolerance=tolerance)
        if in_order.verdict != "fail":
            return None
        ours = {name: np.sort(outputs[name], axis=None) for name in self.names if name in outputs}
        theirs = {name: np.sort(values, axis=None) for name, values in expected.items()}
        in_any_order = judge(ours, theirs, precision, tolerance=tolerance)
        return in_order.reason if in_any_order.verdict == "fail" else None
