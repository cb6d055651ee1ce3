"""Works out the tolerance and the other rules for checking one network at one precision.

A single tolerance that passes every network's correct INT8 engine would pass many broken engines too. So the
same Q/DQ graph is computed in exact arithmetic, and the engine may be only a little worse than that.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bench.check.sensitivity import Sensitivity, with_dithered_quantizers
from bench.check.verdict import TOLERANCES, Judgement, Refine, judge, without_reference_nans
from bench.core.graph import Array, Graph, live_nodes
from bench.core.options import COARSE, QUANTIZED
from bench.frontends.onnx.outputs import Selection, selection_of
from bench.frontends.onnx.probe import Probe, ProbeError
from bench.inputs.seeding import SAMPLE_COUNT, uniform
from bench.workloads.workload import Workload

# An error measured on few output values is noisy, so the measurement is repeated to cover this many.
_ENOUGH_VALUES = 1024
_MAX_DRAWS = 16
_DITHER = 0.01
_MARGIN = 1.5
# Takes several sets of inputs, and gives the outputs for each.
RunMany = Callable[[Sequence[Mapping[str, Array]]], Sequence[Mapping[str, Array]]]


class SelectedOutputs:
    """The outputs that follow a selection step, such as non-maximum suppression (NMS).

    A correct engine may keep different boxes from the reference, so the verdict rests on the tensors before
    that step. The outputs are compared only with what the step gives on the engine's own tensors. Ties may
    still be broken differently, so a mismatch there leaves the engine unchecked rather than failed.
    """

    def __init__(self, graph: Graph, selection: Selection, inputs: Mapping[str, Array]) -> None:
        source, self._inputs = graph.skeleton.graph, dict(inputs)
        self.node, self.before, self.names = selection.node, selection.before, selection.outputs
        given = [*source.input, *(value for value in source.output if value.name in self.before)]
        ends = [value for value in source.output if value.name in self.names]
        self._graph = graph.with_ports(given, ends).rewritten(selection.nodes, graph.weights)

    def doubt(self, outputs: Mapping[str, Array], precision: str, tolerance: float) -> str | None:
        """Returns a reason to doubt the outputs after the selection step, or None if there is no such reason.

        Call this only after the tensors before the step have passed the check.
        """
        try:
            expected = Probe(self._graph).run(self._inputs | {name: outputs[name] for name in self.before})
        except ProbeError as error:
            return f"ONNX Runtime cannot repeat that step ({error})"
        if not (problem := judge(outputs, expected, precision, tolerance=tolerance).problem):
            return None
        ours = {name: np.sort(outputs[name], axis=None) for name in self.names if name in outputs}
        theirs = {name: np.sort(values, axis=None) for name, values in expected.items()}
        in_any_order = judge(ours, theirs, precision, tolerance=tolerance)
        return problem if in_any_order.problem else None


def derived_outputs(graph: Graph) -> set[str]:
    """Returns the outputs that are computed from other outputs, as probabilities are from logits."""
    source = graph.skeleton.graph
    inputs, outputs = {value.name for value in source.input}, {value.name for value in source.output}

    def is_derived(name: str) -> bool:
        nodes = [node for node in source.node if not (outputs - {name}).intersection(node.output)]
        needed = live_nodes(nodes, [name])[1]
        return needed.isdisjoint(inputs) and len(needed & outputs) > 1

    return set(filter(is_derived, outputs)) | selected_outputs(graph)


def selected_outputs(graph: Graph) -> set[str]:
    selection = selection_of(graph)
    return set(selection.outputs) if selection else set()


class Tail:
    """The last part of a network, which computes the derived outputs from the logits.

    A softmax can magnify a small error, so derived outputs are checked against what the engine's own logits
    give.
    """

    def __init__(self, graph: Graph) -> None:
        source = graph.skeleton.graph
        derived = derived_outputs(graph)
        self.names = derived - selected_outputs(graph)
        given = [value for value in source.output if value.name not in derived]
        self._given = [value.name for value in given]
        tail = graph.with_ports(given, [value for value in source.output if value.name in self.names])
        nodes = [node for node in source.node if not set(self._given).intersection(node.output)]
        self._graph = tail.rewritten(nodes, graph.weights)

    def expected(self, outputs: Mapping[str, Array], reference: Mapping[str, Array]) -> dict[str, Array]:
        def is_usable(name: str) -> bool:
            is_there = name in outputs and name in reference and outputs[name].shape == reference[name].shape
            return is_there and not np.isnan(outputs[name]).any()

        if not self.names or not self.names <= reference.keys() or not all(map(is_usable, self._given)):
            return dict(reference)
        probe = Probe(self._graph)
        theirs = probe.run({name: reference[name] for name in self._given})
        ours = probe.run({name: outputs[name].astype(reference[name].dtype) for name in self._given})
        # Use the tail only if it reproduces the reference's outputs from the reference's logits.
        agrees = judge(theirs, {name: reference[name] for name in theirs}, "fp32").verdict != "fail"
        return {**reference, **ours} if agrees else dict(reference)


@dataclass(frozen=True)
class Allowance:
    tolerance: float
    tail: Tail | None = None
    rounding_error: float | None = None
    selected: SelectedOutputs | None = None
    refine: Refine | None = None

    def rounding_explains(self, error: float | None) -> bool:
        """Returns whether a correct engine could have this error, even if that is too large to pass."""
        return error is not None and error <= _with_margin(self.rounding_error or 0)

    def judge(
        self,
        outputs: Mapping[str, Array],
        reference: Mapping[str, Array],
        precision: str,
        ignores_input: bool = False,
        index_outputs: Container[str] = (),
    ) -> Judgement:
        wanted = self.tail.expected(outputs, reference) if self.tail else reference
        selected = self.selected.names if self.selected else ()
        before = {name: values for name, values in wanted.items() if name not in selected}
        # A reference from --reference has only the outputs themselves, and nothing before the selection.
        got, wanted = without_reference_nans(outputs, before or wanted)
        return judge(got, wanted, precision, ignores_input, index_outputs, self.tolerance, self.refine)


def _with_margin(rounding: float) -> float:
    return _MARGIN * rounding + TOLERANCES["fp16"]


def rounding_error(
    exact: Graph, rounded: Graph, inputs: Mapping[str, Array], index_outputs: Container[str]
) -> float:
    """Returns the error of `rounded` against `exact` in the worst row, ignoring derived outputs."""
    derived = derived_outputs(exact)
    pairs = zip(_draws(rounded, inputs, derived), _draws(exact, inputs, derived), strict=False)
    # For NaN there is no error, and the engine's check reports the cause.
    return max(judge(got, wanted, "int8", index_outputs=index_outputs).error or 0.0 for got, wanted in pairs)


def own_rounding_error(
    exact: Graph, run: RunMany, inputs: Mapping[str, Array], index_outputs: Container[str]
) -> float:
    """Does as `rounding_error` for a file that a runtime's own tool quantised. It may lack the logits."""
    derived = derived_outputs(exact)
    wanted = _draws(exact, inputs, ())
    feeds = [{name: _dithered(own, draw) for name, own in inputs.items()} for draw in range(len(wanted))]
    errors = []
    for got, right in zip(run(feeds), wanted, strict=True):
        shared = {name: values for name, values in right.items() if name in got}
        first = {name: values for name, values in shared.items() if name not in derived}
        errors.append(judge(got, first or shared or right, "int8", index_outputs=index_outputs).error or 0.0)
    return max(errors)


def _draws(graph: Graph, inputs: Mapping[str, Array], derived: Container[str]) -> list[dict[str, Array]]:
    """Returns the outputs for enough dithered inputs. Only one graph at a time is then in memory."""
    probe, needed = Probe(graph), 1
    draws: list[dict[str, Array]] = []
    while len(draws) < needed:
        outputs = probe.run({name: _dithered(values, len(draws)) for name, values in inputs.items()})
        draws.append({name: values for name, values in outputs.items() if name not in derived})
        needed = min(_MAX_DRAWS, math.ceil(_ENOUGH_VALUES / max(1, min(v.size for v in draws[-1].values()))))
    return draws


def _dithered(values: Array, draw: int) -> Array:
    """Perturbs the values slightly, so that each draw after the first rounds differently.

    An array of whole numbers is assumed to hold indices, and is left unchanged.
    """
    if not draw or np.array_equal(values, np.floor(values)):
        return values
    return np.asarray(values * (1 + uniform(f"dither/{draw}", values.shape, _DITHER)), values.dtype)


def sample_batch(workload: Workload, batch: int) -> int:
    """Returns the batch size at which to measure the rounding error.

    A batch above `SAMPLE_COUNT` only repeats the same seeded rows, so it is reduced unless the user gave the
    inputs.
    """
    return batch if batch <= SAMPLE_COUNT or workload.given else workload.nearest_batch(SAMPLE_COUNT)


def allowance_for(
    workload: Workload,
    batch: int,
    precision: str,
    pair: tuple[Graph, Graph] | None = None,
    run: RunMany | None = None,
) -> Allowance:
    """Returns the rules for checking this workload at this batch size and precision.

    `pair` holds the graph before and after bench quantised it, at the batch size from `sample_batch`.
    `run` takes its place if the runtime's own tool quantised the network, and is for `batch` itself.
    """
    tolerance, error = TOLERANCES[precision], None
    if not workload.has_graph:
        return Allowance(tolerance)
    summary = workload.summary(batch)
    # In 8 bits, small values may rightly round away. Real items show whether that changes the answers.
    refine = None if precision in QUANTIZED else Sensitivity(workload, batch, precision, tolerance).refined
    if summary.random_node or not (workload.frontend.may_select or precision in COARSE):
        return Allowance(tolerance, refine=refine)
    if precision in QUANTIZED:
        rows = sample_batch(workload, batch)
        if run:
            exact = workload.frontend.graph(batch, logits=True)
            error = own_rounding_error(exact, run, workload.inputs(batch), summary.index_outputs)
        else:
            if not pair:
                stored = workload.frontend.graph(rows, logits=True)
                pair = stored, with_dithered_quantizers(stored)
            error = rounding_error(*pair, workload.inputs(rows), summary.index_outputs)
        tolerance = float(f"{min(tolerance, _with_margin(error)):.3g}")
    graph = workload.frontend.graph(batch, logits=True)
    tail = Tail(graph) if precision in COARSE else None
    selection = selection_of(graph)
    selected = SelectedOutputs(graph, selection, workload.inputs(batch)) if selection else None
    return Allowance(tolerance, tail, error, selected, refine)
