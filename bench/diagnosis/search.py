"""Searches for the faulty layer.

It compares every blob with the reference, and then runs the suspect layers in isolation. If exposing the
blobs hides the fault, it bisects the network instead.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice

import numpy as np

from bench.check.verdict import Judgement, judge, without_reference_nans
from bench.core.distance import EMPTY_WINDOW
from bench.core.graph import Array, Graph, reads
from bench.core.net import Tap, Trace
from bench.diagnosis.subgraphs import GIVEN, Subgraphs
from bench.precision.half import HEAVY, rounded_tensors
from bench.results.diagnosis import Blob, Range
from bench.runtimes.graph_runner import GraphRunner

HALF_MAX = float(np.finfo(np.float16).max)
_LONGEST_FUSION = 8  # layers
_NOTABLE = 0.1  # an input with at least this fraction of a blob's error is blamed for that error


def gap(tap: Tap, got: Array | None, wanted: Array, precision: str) -> Judgement:
    """Returns how far one tensor is from the reference's."""
    outputs, expected = without_reference_nans({} if got is None else {tap.blob: got}, {tap.blob: wanted})
    return judge(outputs, expected, precision, index_outputs=[tap.blob] if tap.holds_indices else [])


def blob_at(tap: Tap, got: Array | None, wanted: Array | None) -> Blob:
    """Returns a tap's blob with the range of each side, before anything is known of its state."""
    return Blob(
        layer=tap.layer,
        type=tap.type,
        blob=tap.blob,
        tensor=tap.tensor,
        shape=list(tap.shape),
        state="unmatched",
        reference_range=value_range(wanted),
        device_range=value_range(got),
    )


def value_range(values: Array | None) -> Range | None:
    """Returns the range of the finite values, ignoring pooling windows past the input's edge."""
    if values is None:
        return None
    ordinary = values[np.isfinite(values) & (values > np.float64(EMPTY_WINDOW))]
    return (float(ordinary.min()), float(ordinary.max())) if ordinary.size else None


def peak(span: Range | None) -> float:
    return max(map(abs, span or (0.0,)))


@dataclass(frozen=True)
class Fusion:
    """The fewest layers that fail when built together, and a graph of only those layers."""

    layers: list[str]
    problem: str
    net: Graph


@dataclass
class FaultSearch:
    runner: GraphRunner
    trace: Trace
    plain: Graph  # the graph that `bench run` builds
    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]  # the reference's values by tensor name; unmatched tensors are absent
    announce: Callable[[str], None]
    seen: dict[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._anatomy = Subgraphs(self.trace)
        self._taps = {tap.tensor: tap for tap in self.trace.taps}
        self.known = {**self.inputs, **self.expected}
        nodes = self.trace.graph.skeleton.graph.node
        read = {name for node in nodes for name in reads(node)}
        outputs = {output.name for output in self.plain.skeleton.graph.output}
        self._ends = [name for name in self._taps if name in outputs or name not in read]
        self._folded = self._anatomy.folded_away(self._ends) if self.runner.is_rounded else set()
        # The cuts are the tensors at which the reference's values can be fed in.
        self._cuts = {
            name
            for name, values in self.expected.items()
            if values.shape == self._taps[name].shape and name not in self._folded
        }

    def compare(self) -> list[Blob]:
        self.announce("building with every blob exposed")
        self.seen = self.runner.run(self._anatomy.exposed(self._folded), self.inputs)
        rounded = rounded_tensors(self.runner.prepared(self._anatomy.giving(self._ends)))
        blobs = {name: self._blob(name, name in rounded) for name in self._taps}
        wrong = [name for name, blob in blobs.items() if blob.state == "wrong"]
        if suspects := [name for name in wrong if name not in self._folded]:
            self.announce("running the suspects on the reference's inputs")
            alone = self._run(self._anatomy.isolated(suspects, self._cuts))
            blobs |= {name: self._placed(blobs[name], alone.get(name), blobs) for name in suspects}
        for name in self._folded:
            if blobs[name].state == "wrong" and self._inherits(blobs[name], blobs):
                blobs[name] = replace(blobs[name], state="inherited")
        return list(blobs.values())

    def smallest_net(self, blob: Blob) -> Graph:
        """Returns the smallest graph that reproduces the blob's fault.

        That is the blob's layer with any layers folded into it or, if that layer is correct in isolation, the
        whole network up to the blob.
        """
        cuts = self._cuts if blob.state in ("local", "overflow") else ()
        return self._anatomy.part([blob.tensor], cuts)

    def to_keep(self, overflows: list[Blob]) -> list[str]:
        """Returns the layers to name in --keep-fp32, except layers that inherit fp32 from a named layer."""
        tensors, layers = {blob.tensor for blob in overflows}, []
        for blob in overflows:
            part = self._anatomy.part([blob.tensor], self._cuts).skeleton.graph
            follows = any(value.name in tensors for value in part.input)
            if not follows or any(node.op_type in HEAVY for node in part.node):
                layers.append(blob.layer)
        return list(dict.fromkeys(layers))

    def bisect(self) -> Fusion | None:
        """Finds the fewest layers that fail together, or returns None if no part of the network fails.

        It bisects by truncating the network, which leaves the fusions before the cut unchanged.
        """
        taps = self.trace.taps

        @cache
        def attempt(start: int, end: int) -> Fusion | None:
            self.announce(f"bisecting: {taps[start].layer} to {taps[end].layer}")
            net = self._anatomy.between(start, end)
            outputs = self._run(net)
            layers = list(dict.fromkeys(tap.layer for tap in taps[start : end + 1]))
            for name in (output.name for output in net.skeleton.graph.output if output.name in self.expected):
                if problem := self._gap(name, outputs.get(name)).problem:
                    return Fusion(layers, problem, net)
            return None

        ends = [index for index, tap in enumerate(taps) if tap.tensor not in self._folded]
        place = bisect_left(ends, True, key=lambda end: bool(attempt(0, end)))
        if place == len(ends):
            return None
        end, given = ends[place], self._cuts.union(self.inputs)

        def has_known_inputs(start: int) -> bool:
            return all(port.name in given for port in self._anatomy.between(start, end).skeleton.graph.input)

        starts = islice(filter(has_known_inputs, range(end, 0, -1)), _LONGEST_FUSION)
        return next(filter(None, (attempt(start, end) for start in starts)), attempt(0, end))

    def _gap(self, name: str, got: Array | None) -> Judgement:
        return gap(self._taps[name], got, self.expected[name], self.runner.precision)

    def _run(self, graph: Graph) -> dict[str, Array]:
        names = (value.name for value in graph.skeleton.graph.input)
        return self.runner.run(graph, {name: self.known[name.removesuffix(GIVEN)] for name in names})

    def _blob(self, name: str, is_rounded: bool) -> Blob:
        tap, got, wanted = self._taps[name], self.seen.get(name), self.expected.get(name)
        blob = replace(blob_at(tap, got, wanted), is_folded=name in self._folded)
        if wanted is None:
            return blob
        found = self._gap(name, got)
        blob = replace(blob, error=found.error, problem=found.problem, cause=found.cause)
        # Use the reference's range, since the engine may never round a blob that is exposed as an output.
        if is_rounded and peak(blob.reference_range) > HALF_MAX:
            return replace(blob, state="overflow")
        return replace(blob, state="wrong" if found.problem else "ok")

    def _placed(self, blob: Blob, alone: Array | None, blobs: Mapping[str, Blob]) -> Blob:
        found = self._gap(blob.tensor, alone)
        sources = self._anatomy.reach([blob.tensor], self._cuts)[1]
        is_fed_too_much = any(blobs[name].state == "overflow" for name in sources if name in blobs)
        is_of_another_size = blob.error is None and blob.shape != list(self.expected[blob.tensor].shape)
        inherits = self._inherits(blob, blobs)
        if found.problem and not is_fed_too_much and not (is_of_another_size and inherits):
            return replace(blob, state="local", local_error=found.error)
        return replace(blob, state="inherited" if inherits else "wrong", local_error=found.error)

    def _inherits(self, blob: Blob, blobs: Mapping[str, Blob]) -> bool:
        names = self._anatomy.reach([blob.tensor], set(self.expected) - self._folded)[1]
        return any(
            source.state != "ok" or (blob.error and (source.error or 0) >= _NOTABLE * blob.error)
            for source in (blobs[name] for name in names if name in blobs)
        )
