"""Graph passes that put a precision into the graph, since newer TensorRT has no flag for it."""

from collections.abc import Callable

from bench.graph import Graph
from bench.precision.fold import fold_normalization
from bench.precision.half import to_half

PRECISIONS = ("fp32", "fp16", "int8")
PASSES: dict[str, tuple[Callable[[Graph], Graph], ...]] = {
    "fp32": (fold_normalization,),
    "fp16": (fold_normalization, to_half),
}


def at_precision(graph: Graph, precision: str) -> Graph:
    for rewrite in PASSES[precision]:
        graph = rewrite(graph)
    return graph
