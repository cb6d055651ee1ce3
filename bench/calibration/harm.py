"""Weighs the error that quantising each layer causes against the time that it is likely to save."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bench.core.graph import Graph, node_name
from bench.frontends.onnx.probe import Probe
from bench.precision.quantize import Scheme, quantized, quantized_nodes
from bench.precision.wiring import Wiring

# How many multiplications take as long as moving one value, going by the peak figures of today's chips.
_MACS_FOR_A_VALUE = {"cpu": 30, "flags": 300, "typed": 300}
# An unquantised layer's input and output are also converted, which reads and writes each once more.
_MOVES_OF_AN_ACTIVATION = 4


@dataclass(frozen=True)
class Harm:
    """Weighs the error that quantising one layer causes against the time that it is likely to save."""

    node: str
    error: float  # of the network's outputs, when only this node is quantised
    saving: float  # its estimated share of the time that quantising all the nodes saves

    @property
    def worth_keeping(self) -> float:
        """Independent errors add as squares, so this is the error removed for the time given up."""
        return self.error**2 / self.saving


def harms(
    graph: Graph, scheme: Scheme, free: Sequence[str], error_of: Callable[[Probe], float]
) -> list[Harm]:
    """Quantises each of the `free` nodes alone, and measures the outputs' error with `error_of`."""
    savings, found = _savings(graph, free, _MACS_FOR_A_VALUE[scheme.target]), []
    for name in free:
        alone = replace(scheme, skipped=scheme.skipped.union(free) - {name}, rewrites=())
        rounded = quantized(graph, alone)
        if not quantized_nodes(rounded):  # TensorRT quantises some nodes only with their neighbours
            rounded = quantized(graph, replace(alone, target="cpu"))
        found.append(Harm(name, error_of(Probe(rounded)), savings[name] / sum(savings.values())))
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
