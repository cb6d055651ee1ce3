"""Graph passes that put a precision into the graph, since newer TensorRT has no flag for it."""

from collections.abc import Callable, Collection

from bench.core.graph import Graph
from bench.core.options import PRECISIONS as PRECISIONS
from bench.core.options import QUANTIZED as QUANTIZED
from bench.precision.fold import fold_normalization
from bench.precision.half import has_half_constants, to_bfloat, to_half, with_guards
from bench.precision.keep import with_kept

# 8 bits need ranges as well: calibrate what `at_precision` gives, and hand both to `quantize.quantized`.
PASSES: dict[str, tuple[Callable[[Graph], Graph], ...]] = {
    "fp32": (fold_normalization,),
    "tf32": (fold_normalization,),
    "fp16": (fold_normalization, to_half),
    "bf16": (fold_normalization, to_bfloat),
    **dict.fromkeys(QUANTIZED, (fold_normalization, with_guards)),
}


def at_precision(
    graph: Graph, precision: str, keep_fp32: Collection[str] = (), misread: Collection[str] = ()
) -> Graph:
    """`keep_fp32` names nodes, and `misread` the operators whose fp16 constants the runtime gets wrong.

    A net with one of those stays fp32 in the graph, and TensorRT's FP16 flag rounds it. Casts around that
    one operator would keep it from being fused.
    """
    if keep_fp32 and precision != "fp32":
        graph = with_kept(graph, keep_fp32)
    rewritten = graph
    for rewrite in PASSES[precision]:
        rewritten = rewrite(rewritten)
    if has_half_constants(rewritten, misread):
        return with_guards(fold_normalization(graph))
    return rewritten
