"""Graph passes that write a precision into the graph, since newer TensorRT has no precision flags."""

from collections.abc import Callable, Collection

from bench.core.graph import Graph
from bench.core.options import QUANTIZED
from bench.precision.fold import fold_normalization
from bench.precision.half import has_half_constants, to_bfloat, to_half, with_guards
from bench.precision.keep import with_kept
from bench.precision.rewrites import rewritten

# INT8 and fp8 also need ranges: calibrate the graph from `at_precision`, then pass the graph and the ranges
# to `quantize.quantized`.
PASSES: dict[str, tuple[Callable[[Graph], Graph], ...]] = {
    "fp32": (fold_normalization,),
    "tf32": (fold_normalization,),
    "fp16": (fold_normalization, to_half),
    "bf16": (fold_normalization, to_bfloat),
    **dict.fromkeys(QUANTIZED, (fold_normalization, with_guards)),
}


def at_precision(
    graph: Graph,
    precision: str,
    keep_fp32: Collection[str] = (),
    misread: Collection[str] = (),
    rewrites: Collection[str] = (),
) -> Graph:
    """Applies the passes for a precision, leaving the nodes named in `keep_fp32` in fp32.

    `misread` lists the operators whose fp16 constants the runtime reads wrongly. If such an operator would
    get fp16 constants, the whole graph stays in fp32 and TensorRT's FP16 flag does the rounding. Putting
    casts around just that operator would prevent it from being fused.
    """
    if keep_fp32 and precision != "fp32":
        graph = with_kept(graph, keep_fp32)
    if rewrites:
        graph = rewritten(fold_normalization(graph), rewrites)
    converted = graph
    for convert in PASSES[precision]:
        converted = convert(converted)
    if has_half_constants(converted, misread):
        return with_guards(fold_normalization(graph))
    return converted
