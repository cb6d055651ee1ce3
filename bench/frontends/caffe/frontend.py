"""Loads a Caffe definition, with trained or seeded weights, as a graph."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from bench.core.errors import BenchError
from bench.core.graph import Graph
from bench.core.net import DEFAULT_OPSET, LayerSummary, Program, Summary, Trace
from bench.core.notices import Warn
from bench.core.sizes import BATCH, RESOLUTION
from bench.frontends.base import ANY_INPUT, Frontend, ImportOptions, Source, require_fit
from bench.frontends.caffe.convert import Conversion, unpooled_classifiers
from bench.frontends.caffe.definition import read_definition
from bench.frontends.caffe.opening import axes_of, open_graph
from bench.frontends.caffe.scope import IR_VERSIONS, Values
from bench.frontends.caffe.seeded import seeded_weights
from bench.frontends.caffe.select import select_net
from bench.frontends.caffe.stock import CaffeProgram, stock_program
from bench.frontends.caffe.weights import match_weights, read_weights
from bench.frontends.ranges import Axes, OpenGraph, Ranges

_LAYERS_WITH_A_DOMAIN = ("Log", "Power")


class CaffeFrontend(Frontend):
    format = reference_name = "caffe"
    is_text = True
    title = "Caffe"
    holds_its_weights = may_select = False
    can_be_recorded = only_first_input_sets_batch = True

    @classmethod
    def claims(cls, source: str) -> bool:
        """Accepts any source, because definitions have many file extensions. This frontend is tried last."""
        return True

    @classmethod
    def open(cls, source: Source) -> Self:
        options = source.options
        if side := options.dims.get(RESOLUTION):
            declared = cls(source.definition, None, options, source.parameters)
            if RESOLUTION in declared.size_names:
                name, spec = next(iter(declared.inputs.items()))
                others = {key: shape for key, shape in options.input_shapes.items() if key != ANY_INPUT}
                options = replace(options, input_shapes=others | {name: (*spec.shape[:-2], side, side)})
        return cls(source.definition, source.weights, options, source.parameters)

    def __init__(
        self, definition: Path, weights: Path | None, options: ImportOptions, parameters: Mapping[str, str]
    ) -> None:
        self._definition = read_definition(definition, parameters)
        self._net = select_net(self._definition, options)
        self._weights_path, self.is_seeded = weights, weights is None
        self._conversions: dict[tuple[int | None, int], Conversion] = {}
        self._seeded: dict[tuple[object, ...], Values] = {}
        self._open_graphs: dict[tuple[object, ...], OpenGraph] = {}
        declared = self._convert(None)
        self.inputs = declared.inputs
        if len(next(iter(self.inputs.values())).shape) >= 4:
            self.size_names = [RESOLUTION]
        self._stored = read_weights(weights) if weights else {}
        if weights:
            self._values(declared)  # so that a wrong file is refused at once

    def summary(self, batch: int | None) -> Summary:
        conversion = self._convert(batch)
        counted: set[str] = set()
        layers = []
        for step in conversion.steps:
            own = {p.key: math.prod(p.shape) for p in step.parameters if p.key not in counted}
            counted.update(own)
            outputs = {blob: tensor.shape for blob, tensor in zip(step.layer.tops, step.tops, strict=True)}
            macs = step.macs // conversion.batch
            layers.append(LayerSummary(step.layer.name, step.layer.type, outputs, sum(own.values()), macs))
        unpooled = list(unpooled_classifiers(conversion))
        warnings = [*conversion.warnings(), *unpooled]
        tensors = conversion.output_tensors(logits=False)
        return Summary(
            batch=conversion.batch,
            inputs=conversion.inputs,
            outputs={name: tensor.shape for name, tensor in tensors.items()},
            layers=layers,
            parameters=sum(layer.parameters for layer in layers),
            warnings=warnings,
            has_windows_past_the_edge=any(warning.kind is Warn.WINDOW_PAST_THE_EDGE for warning in warnings),
            why_not_a_classifier=unpooled[0] if unpooled else None,
            index_outputs=[name for name, tensor in tensors.items() if tensor.holds_indices],
        )

    def graph(self, batch: int | None, opset: int = DEFAULT_OPSET, logits: bool = False) -> Graph:
        if opset not in IR_VERSIONS:
            raise BenchError(f"Opset {opset} is not offered. Choose {' or '.join(map(str, IR_VERSIONS))}.")
        conversion = self._convert(batch, opset)
        outputs = conversion.output_tensors(logits)
        return conversion.builder.assemble(outputs, conversion.blobs, self._values(conversion))

    def reference(self, batch: int | None) -> CaffeProgram:
        conversion = self._convert(batch)
        return stock_program(conversion, self._values(conversion))

    def traced_reference(self, batch: int | None) -> CaffeProgram:
        conversion = self._convert(batch)
        return stock_program(conversion, self._values(conversion), is_traced=True)

    def program(self, format: str, batch: int | None) -> Program:
        return self.reference(batch) if format == self.format else super().program(format, batch)

    def open_axes(self, ranges: Ranges, batch: int) -> Axes:
        self.open_graph(ranges, batch)
        return axes_of(self._convert(batch), ranges)

    def open_graph(self, ranges: Ranges, batch: int, opset: int = DEFAULT_OPSET) -> OpenGraph:
        key = (batch, opset, *ranges.items())
        if key not in self._open_graphs:
            if BATCH in ranges:
                self._convert(ranges[BATCH].most)  # which refuses a net whose first axis is time
            own = self._convert(batch, opset)
            self._open_graphs[key] = open_graph(own, self._values(own), ranges, not self._weights_path)
        return self._open_graphs[key]

    def may_give_nan(self, batch: int) -> bool:
        return any(step.layer.type in _LAYERS_WITH_A_DOMAIN for step in self._convert(batch).steps)

    def trace(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Trace:
        conversion = self._convert(batch, opset)
        taps = list(conversion.taps())
        outputs = {tap.tensor: tensor for _, tap, tensor in taps}
        graph = conversion.builder.assemble(outputs, {}, self._values(conversion))
        return Trace(graph, [tap for _, tap, _ in taps])

    def nodes_by_layer(self, batch: int | None, opset: int = DEFAULT_OPSET) -> dict[str, list[str]]:
        conversion = self._convert(batch, opset)
        return {step.layer.name: [] for step in conversion.steps} | conversion.builder.nodes_by_layer

    def with_definition(self, definition: Path, options: ImportOptions) -> "CaffeFrontend":
        """Returns a frontend for another definition that uses exactly the same weights.

        Seeding the other definition separately would scale the weights to suit its own layers, and so change
        them.
        """
        other = CaffeFrontend(definition, None, options, {})
        other.is_seeded = self.is_seeded
        other._weights_path = self._weights_path or Path(f"the weights seeded for {self._net.source.name}")
        values = {} if self._weights_path else self._values(self._convert(None))
        other._stored = self._stored or {
            step.layer.name: [values[p.key].reshape(p.shape) for p in step.parameters]
            for step in self._convert(None).steps
            if step.parameters
        }
        return other

    def fingerprint(self) -> str:
        return hashlib.sha256(self._definition.tree.dump().encode()).hexdigest()

    def _convert(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Conversion:
        if (batch, opset) not in self._conversions:
            conversion = Conversion(self._net, batch, opset)
            if batch and conversion.time_steps() != self._convert(None).time_steps():
                raise BenchError(
                    f"{self._net.source}: the first axis of its input is time, not the batch. "
                    "Leave --batch out, and change its sizes with --input-shape."
                )
            self._conversions[batch, opset] = conversion
        return self._conversions[batch, opset]

    def _values(self, conversion: Conversion) -> Values:
        if self._weights_path:
            return match_weights(conversion, self._stored, self._weights_path)
        shapes = {p.key: p.shape for step in conversion.steps for p in step.parameters}
        require_fit(self._net.source, sum(map(math.prod, shapes.values())))
        key = tuple(shapes.items())
        if key not in self._seeded:
            self._seeded[key] = seeded_weights(conversion)
        return self._seeded[key]
