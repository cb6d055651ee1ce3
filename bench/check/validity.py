"""Makes sure, before anything is built, that a network does not give NaN on the inputs that it will get."""

from dataclasses import replace

import numpy as np

from bench.core.errors import BenchError
from bench.core.graph import all_nodes
from bench.core.net import Span
from bench.frontends.onnx.probe import CannotLoad, Probe, ProbeError, needed_inputs, why_it_fails
from bench.inputs.generating import described
from bench.inputs.seeding import SAMPLE_COUNT
from bench.precision.half import HEAVY, LIGHT
from bench.workloads.workload import Workload

# These operators are defined for every input, so a network that has no others needs no trial run.
_ALWAYS_DEFINED = HEAVY | LIGHT | {"Softmax", "Dropout", "Shape", "ReduceMean", "ArgMax"}
# Input ranges to try. Together they cover roots, logarithms, ratios and inverse trigonometric functions.
_RANGES = ((0.1, 0.9), (1.1, 3.0), (-0.9, -0.1))
_WHY = "since noise on both sides of 0 makes the net give NaN"
_NEWEST_COMMON_OPSET = 17


def with_valid_inputs(workload: Workload, must_run_here: bool = False, largest_batch: int = 1) -> Workload:
    """Returns the workload, with different input ranges if the default noise makes the network give NaN.

    TensorRT may run a network that ONNX Runtime cannot load, so such a network is refused only if
    `must_run_here` is set.
    """
    batch = workload.default_batch()
    inputs = workload.summary(batch).inputs
    if problem := needed_inputs(inputs):
        raise BenchError(f"{workload.definition}: {problem}")
    if not workload.has_graph or not _needs_a_trial(workload, batch):
        return workload
    # Each row of a batch has different values, but only up to SAMPLE_COUNT rows. After that they repeat.
    batch = max(batch, workload.nearest_batch(min(largest_batch, SAMPLE_COUNT)))
    graph = workload.frontend.graph(batch, logits=True)
    noisy = [name for name, spec in inputs.items() if not spec.fill and spec.whole_below is None]
    groups = [[name] for name in noisy]
    if len(noisy) > 1:
        groups.append(noisy)
    choices = [dict.fromkeys(group, Span(*ends, _WHY)) for group in groups for ends in _RANGES]
    try:
        probe = Probe(graph, is_optimized=False)
        for candidate in (workload, *(replace(workload, chosen=choice) for choice in choices)):
            if _gives_numbers(probe, candidate, batch):
                return candidate
        source = _first_nan(workload, batch)
    except ProbeError as error:
        if isinstance(error, CannotLoad) and not must_run_here:
            return workload
        raise BenchError(f"{workload.definition}: {why_it_fails(graph, inputs, error)}") from None
    fills = described(inputs)
    tried = "; ".join(f'"{name}" {fills.get(name, "noise, in several ranges")}' for name in inputs)
    raise BenchError(
        f"{workload.definition}: the net itself gives NaN{source} with these inputs: {tried}. Give values "
        f"that it can take, as in --input {next(iter(noisy or inputs))}=LOW..HIGH or --inputs FILE.npz, "
        "or check its weights."
    )


def _needs_a_trial(workload: Workload, batch: int) -> bool:
    if workload.given:
        return True
    if (known := workload.frontend.may_give_nan(batch)) is not None:
        return known
    model = workload.frontend.graph(batch).skeleton
    is_recent = any(opset.version > _NEWEST_COMMON_OPSET for opset in model.opset_import)
    is_plain = all(node.op_type in _ALWAYS_DEFINED for node in all_nodes(model.graph.node))
    inputs = workload.summary(batch).inputs
    return is_recent or not is_plain or bool(described(inputs)) or len(inputs) > 1


def _gives_numbers(probe: Probe, workload: Workload, batch: int) -> bool:
    """Returns whether the outputs are free of NaN. Noise is tried twice, as one draw may pass by luck."""
    for seed in [""] if workload.given else ["", "/other"]:
        outputs = probe.run(workload.inputs(batch, seed)).values()
        if any(values.dtype.kind == "f" and np.isnan(values).any() for values in outputs):
            return False
    return True


def _first_nan(workload: Workload, batch: int) -> str:
    trace = workload.frontend.trace(batch)
    tensors = Probe(trace.graph, is_optimized=False).run(workload.inputs(batch))
    found = (tap for tap in trace.taps if np.isnan(tensors[tap.tensor]).any())
    return next((f' at "{tap.layer}" ({tap.type})' for tap in found), "")
