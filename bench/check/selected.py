"""Outputs that come after a step such as NMS. A sound engine may keep other boxes than the reference does.

The verdict rests on the tensors before that step. The outputs are held only against what the engine's own
tensors lead to, and ties may still fall another way, so a difference there is a doubt and not a failure.
"""

from collections.abc import Mapping

import numpy as np

from bench.check.verdict import judge
from bench.core.graph import Array, Graph
from bench.frontends.onnx.outputs import Selection
from bench.frontends.onnx.probe import Probe, ProbeError
from bench.precision.half import HEAVY


class Selected:
    def __init__(self, graph: Graph, selection: Selection, inputs: Mapping[str, Array]) -> None:
        source = graph.skeleton.graph
        self.node, self.before, self.names, self._inputs = (
            selection.node,
            selection.before,
            selection.outputs,
            inputs,
        )
        # As in a detector of two stages, where the verdict would otherwise cover only the first.
        self.has_layers_after = any(node.op_type in HEAVY for node in selection.nodes)
        given = [*source.input, *(value for value in source.output if value.name in self.before)]
        ends = [value for value in source.output if value.name in self.names]
        self._graph = graph.with_ports(given, ends).rewritten(selection.nodes, graph.weights)

    def doubt(self, outputs: Mapping[str, Array], precision: str, tolerance: float) -> str | None:
        """Call it once the tensors before the step have passed."""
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
