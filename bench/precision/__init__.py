"""Graph passes that write a precision into the graph, since newer TensorRT has no precision flags."""

from collections.abc import Collection

from bench.core.graph import Graph
from bench.core.options import FULL_WIDTH, QUANTIZED
from bench.precision.fold import fold_normalization
from bench.precision.half import BF16, FP16, has_half_constants, rounded, with_guards, with_kept
from bench.precision.rewrites import rewritten


def at_precision(
    graph: Graph,
    precision: str,
    keep_fp32: Collection[str] = (),
    misread: Collection[str] = (),
    rewrites: Collection[str] = (),
) -> Graph:
    """Applies the passes for a precision, leaving the nodes named in `keep_fp32` in fp32.

    INT8 and fp8 also need ranges: calibrate the returned graph, and then give it to `quantize.quantized`.

    `misread` lists the operators whose fp16 constants the runtime reads wrongly. If such an operator would
    get fp16 constants, the whole graph stays in fp32 and TensorRT's FP16 flag does the rounding. Putting
    casts around just that operator would prevent it from being fused.
    """
    if keep_fp32 and precision != "fp32":
        graph = with_kept(graph, keep_fp32)
    if rewrites:
        graph = rewritten(fold_normalization(graph), rewrites)
    graph = fold_normalization(graph)
    if precision in FULL_WIDTH:
        return graph
    graph = with_guards(graph)
    if precision in QUANTIZED:
        return graph
    converted = rounded(graph, {"fp16": FP16, "bf16": BF16}[precision])
    return graph if has_half_constants(converted, misread) else converted
