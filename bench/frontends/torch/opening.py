"""Exports a module for ranges of sizes, and holds the export to the module wherever the two could differ."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.fx.experimental import _config as symbolic_settings

from bench.core.errors import BenchError
from bench.core.graph import Array, Graph, Shape
from bench.core.net import Program
from bench.core.sizes import RESOLUTION, WIDTH
from bench.frontends.base import Infer
from bench.frontends.onnx.outputs import output_names, selection_of
from bench.frontends.onnx.probe import Probe, ProbeError, evaluate
from bench.frontends.onnx.rebatch import differ
from bench.frontends.onnx.traits import random_node
from bench.frontends.ranges import (
    Axes,
    FixedSize,
    Ranges,
    Sizes,
    cannot_run,
    shapes_at,
    spelt,
    trial_sizes,
)
from bench.frontends.scripts import cause_of
from bench.frontends.torch import exporter, programs
from bench.frontends.torch.export import run_module
from bench.frontends.torch.guards import Guard, Tracing, following
from bench.frontends.torch.network import Network, evaluating, explained
from bench.frontends.torch.tapping import layer_of, taps_of

T = TypeVar("T")


class Opening:
    """A network with ranges. `shapes` are those of its inputs at the best sizes."""

    def __init__(
        self, network: Network, shapes: Mapping[str, Shape], axes: Axes, ranges: Ranges, place: str
    ) -> None:
        self._network, self._shapes, self.axes = network, shapes, axes
        self._ranges, self._place = ranges, place
        self._trials = trial_sizes(ranges)  # each trace adds the sizes that its guards point to
        if sides := ranges.get(RESOLUTION):  # the engine takes each side apart, and items need not be square
            self._trials.append(
                self._trials[0] | {WIDTH: sides.best if sides.best > sides.least else sides.most}
            )
        self._whole: Graph | None = None

    def require_it_runs(self) -> None:
        for sizes in trial_sizes(self._ranges):
            with following(self._network.module) as running:
                try:
                    self._right_outputs(sizes)
                except BenchError as error:
                    cause = cause_of(error.__context__ or error)
                    raise cannot_run(
                        self._place, self._ranges, sizes, self._named(running[-1]), cause
                    ) from None

    def graph(self, identity: str) -> Graph:
        """Returns the graph with its taps. `identity` must change with the module's weights."""
        if not self._whole:
            facts, export = [identity, self._ranges, self.axes], partial(self._any, self._graph)
            self._whole = exporter.kept(self._network, self._shapes, facts, self._place, export)
        return self._whole

    def program(
        self, outputs: list[str], precision: str, fuses_attention: bool | None, rewrites: Sequence[str]
    ) -> Program:
        export = partial(self._any, lambda sizes: self._program(sizes, outputs, precision, rewrites))
        return programs.with_attention(self._network, fuses_attention, export)

    def _any(self, export: Callable[[Sizes], T]) -> T:
        """Traces at the best sizes, and then at others, as a model may have a short cut for its usual size.

        PyTorch takes a size of 1 for a constant, so no trace uses it.
        """
        best = {name: max(own.best, 2) for name, own in self._ranges.items()}
        other = {n: r.least if 1 < r.least < r.best else r.most for n, r in self._ranges.items()}
        try:
            return export(best)
        except FixedSize as error:
            if other == best:
                raise
            try:
                return export(other)
            except FixedSize:
                raise error from None

    def _graph(self, sizes: Sizes) -> Graph:
        tracing = Tracing(self._network, self.axes, self._ranges)
        with self._blamed():
            extremes = [self._at({n: r[end] for n, r in self._ranges.items()}) for end in range(3)]
            whole = exporter.open_export(tracing, self._at(sizes), extremes, self._place)
            source, taps = whole.skeleton.graph, taps_of(whole)
            own = [value for value in source.output if value.name not in taps]
            graph = whole.with_ports(source.input, own).rewritten(source.node, whole.weights)
        selection = selection_of(graph)
        unsteady = output_names(graph) if random_node(graph) else selection.outputs if selection else []
        try:
            self._prove(Probe(graph, is_optimized=False).run, tracing.guards(), sizes, unsteady, whole)
        except ProbeError as error:
            raise self._refusal(f"ONNX Runtime cannot load its export with open sizes ({error})") from None
        return whole

    def _program(self, sizes: Sizes, outputs: list[str], precision: str, rewrites: Sequence[str]) -> Program:
        def traced(precision: str) -> tuple[torch.export.ExportedProgram, Tracing]:
            tracing = Tracing(self._network, self.axes, self._ranges)
            with self._blamed(), symbolic_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                arguments = self._at(sizes), outputs, precision, self._place, tracing.dynamic_shapes
                return programs.program_of(tracing.network, *arguments), tracing

        # The proof is in fp32, since a CPU may be very slow in 16 bits. The code takes the same path in both.
        program, tracing = traced("fp32")
        module = program.module(check_guards=False)
        module.validate_inputs = False  # type: ignore[assignment]

        def infer(inputs: Mapping[str, Array]) -> dict[str, Array]:
            with explained("it fails", ""), torch.no_grad():
                found = module(**{name: torch.from_numpy(np.array(one)) for name, one in inputs.items()})
            return {name: tensor.numpy() for name, tensor in found.items()}

        self._prove(infer, tracing.guards(), sizes, [])
        if precision not in ("fp32", "tf32"):
            program = traced(precision)[0]
        return programs.saved(program, rewrites, self._network, self._place)

    def _prove(
        self,
        infer: Infer,
        guards: list[Guard],
        traced: Sizes,
        unsteady: list[str],
        whole: Graph | None = None,
    ) -> None:
        """Refuses an export that fails or differs from the module. Only the shapes of `unsteady` count."""
        for one in guards:
            self._trials += [sizes for sizes in one.worth_trying if sizes not in self._trials]
        for sizes in self._trials:
            try:
                inputs, wanted = self._right_outputs(sizes)
            except BenchError:  # such as a side that the strides do not divide, which no engine takes
                continue
            try:
                if not _differ(infer(inputs), wanted, unsteady):
                    continue
                # If it differs at the traced sizes too, the range is not the cause, and the check fails.
                inputs, wanted = self._right_outputs(traced)
                if _differ(infer(inputs), wanted, unsteady):
                    continue
                outcome = "gives other outputs than the module"
            except (ProbeError, BenchError):
                outcome = "fails"
            guard = next((guard for guard in guards if sizes in guard.broken_at), None)
            # A guard that was made after the trace, as an operator was broken down, has no layer.
            layer = guard.layer if guard and guard.layer else self._first_wrong_layer(whole, sizes)
            limit = f"only for {guard.text[:200]}" if guard else f"for {spelt(traced)}"
            raise self._refusal(
                f"{self._named(layer)} is traced {limit}, so its export {outcome} at {spelt(sizes)}"
            )

    def _first_wrong_layer(self, whole: Graph | None, sizes: Sizes) -> str:
        """Returns the layer behind the first tap that differs from the module's, or nothing if none does."""
        if not whole:
            return ""
        source, taps, inputs = whole.skeleton.graph, taps_of(whole), self._right_outputs(sizes)[0]
        right, names = run_module(self._network, inputs, taps.values()), list(taps)

        def has_a_wrong_tap(last: int) -> bool:
            ports = [value for value in source.output if value.name in names[: last + 1]]
            try:
                (found,) = evaluate(
                    whole.with_ports(source.input, ports).rewritten(source.node, whole.weights), inputs
                )
                pairs = [(found[name], right[taps[name]]) for name in found if taps[name] in right]
                return any(differ(np.broadcast_to(got, wanted.shape), wanted) for got, wanted in pairs)
            except (ProbeError, ValueError):
                return True

        first = names[bisect_left(range(len(names)), True, key=has_a_wrong_tap) :][:1]
        return next((layer_of(node) for node in source.node if set(first) & set(node.output)), "")

    def _right_outputs(self, sizes: Sizes) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns example inputs of these sizes, and the module's outputs for them."""
        inputs = {name: one.numpy() for name, one in self._network.examples(self._at(sizes)).items()}
        return inputs, run_module(self._network, inputs)

    def _at(self, sizes: Sizes) -> dict[str, Shape]:
        widths = {
            name: {axis: WIDTH for axis in self.axes[name] if port.shape[axis] == WIDTH}
            for name, port in self._network.ports.items()
        }
        return shapes_at(shapes_at(self._shapes, self.axes, sizes), widths, sizes)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """The module exports at fixed sizes, so whatever stops it here is about the open ones."""
        with following(self._network.module) as running, evaluating(self._network.module):
            try:
                yield
            except BenchError as error:
                cause = cause_of(error.__context__ or error)
                raise self._refusal(
                    f"PyTorch cannot export {self._named(running[-1])} with open sizes ({cause})"
                ) from None

    def _named(self, path: str) -> str:
        modules = dict(self._network.module.named_modules())
        if path not in modules or not path:
            return f"the code of {type(self._network.module).__name__.partition('(')[0]}"
        return f'the layer "{path}" ({type(modules[path]).__name__})'

    def _refusal(self, cause: str) -> FixedSize:
        return FixedSize(self._place, self._ranges, cause)


def _differ(got: Mapping[str, Array], wanted: Mapping[str, Array], unsteady: list[str]) -> bool:
    for name, values in got.items():
        right = wanted[name]
        if values.shape != right.shape:
            return True
        if name not in unsteady and differ(values, right):
            return True
    return False
