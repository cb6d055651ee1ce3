"""Works out the tolerance and the other rules for checking one network at one precision.

A single tolerance that passes every network's correct INT8 engine would pass many broken engines too. So the
same Q/DQ graph is computed in exact arithmetic, and the engine may be only a little worse than that.
"""

from dataclasses import replace

from bench.check.rounding import Allowance, Tail, rounding_error
from bench.check.selected import Selected
from bench.check.sensitivity import Sensitivity, with_dithered_quantizers
from bench.check.verdict import TOLERANCES
from bench.core.graph import Graph
from bench.core.options import COARSE, QUANTIZED
from bench.core.seeding import SAMPLE_COUNT
from bench.frontends.onnx.outputs import selection_of
from bench.workloads.workload import Workload

_MARGIN = 1.5


def sample_batch(workload: Workload, batch: int) -> int:
    """Returns the batch size at which to measure the rounding error.

    A batch above `SAMPLE_COUNT` only repeats the same seeded rows, so it is reduced unless the user gave the
    inputs.
    """
    return batch if batch <= SAMPLE_COUNT or workload.given else workload.nearest_batch(SAMPLE_COUNT)


def allowance_for(
    workload: Workload, batch: int, precision: str, pair: tuple[Graph, Graph] | None = None
) -> Allowance:
    """Returns the rules for checking this workload at this batch size and precision.

    `pair` holds the graph before and after bench quantised it, at the batch size from `sample_batch`.
    """
    found = Allowance(TOLERANCES[precision])
    if not workload.has_graph:
        return found
    summary = workload.summary(batch)
    # In 8 bits, small values may rightly round away. Real items show whether that changes the answers.
    if precision not in QUANTIZED:
        found = replace(found, refine=Sensitivity(workload, batch, found.tolerance).refined)
    if summary.random_node or not (workload.frontend.may_select or precision in COARSE):
        return found
    graph = workload.frontend.graph(batch, logits=True)
    if precision in COARSE:
        found = replace(found, tail=Tail(graph))
    if precision in QUANTIZED:
        rows = sample_batch(workload, batch)
        if not pair:
            stored = workload.frontend.graph(rows, logits=True)
            pair = stored, with_dithered_quantizers(stored)
        error = rounding_error(*pair, workload.inputs(rows), summary.index_outputs)
        tolerance = min(found.tolerance, _MARGIN * error + TOLERANCES["fp16"])
        found = replace(found, tolerance=float(f"{tolerance:.3g}"), rounding_error=error)
    selection = selection_of(graph)
    return replace(found, selected=Selected(graph, selection, workload.inputs(batch))) if selection else found
