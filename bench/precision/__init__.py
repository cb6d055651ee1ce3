"""Graph passes that put a precision into the graph, since newer TensorRT has no flag for it."""

from collections.abc import Callable, Collection

from bench.graph import Graph
from bench.precision.fold import fold_normalization
from bench.precision.half import to_bfloat, to_half, with_guards
from bench.precision.keep import with_kept
from bench.results.schema import PRECISIONS as PRECISIONS

# These need ranges as well: calibrate what `at_precision` gives, and hand both to `quantize.quantized`.
QUANTIZED = ("int8", "fp8")
PASSES: dict[str, tuple[Callable[[Graph], Graph], ...]] = {
    "fp32": (fold_normalization,),
    "tf32": (fold_normalization,),
    "fp16": (fold_normalization, to_half),
    "bf16": (fold_normalization, to_bfloat),
    **dict.fromkeys(QUANTIZED, (fold_normalization, with_guards)),
}


def at_precision(graph: Graph, precision: str, keep_fp32: Collection[str] = ()) -> Graph:
    """`keep_fp32` names nodes."""
    if keep_fp32 and precision != "fp32":
        graph = with_kept(graph, keep_fp32)
    for rewrite in PASSES[precision]:
        graph = rewrite(graph)
    return graph
