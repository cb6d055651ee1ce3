"""Graph passes that put a precision into the graph, since newer TensorRT has no flag for it."""

from collections.abc import Callable, Collection

from bench.graph import Graph
from bench.precision.fold import fold_normalization
from bench.precision.half import to_half
from bench.precision.keep import with_kept

PRECISIONS = ("fp32", "fp16", "int8")
PASSES: dict[str, tuple[Callable[[Graph], Graph], ...]] = {
    "fp32": (fold_normalization,),
    "fp16": (fold_normalization, to_half),
}


def at_precision(graph: Graph, precision: str, keep_fp32: Collection[str] = ()) -> Graph:
    """`keep_fp32` names nodes."""
    if keep_fp32 and precision != "fp32":
        graph = with_kept(graph, keep_fp32)
    for rewrite in PASSES[precision]:
        graph = rewrite(graph)
    return graph
