"""Holds one export of a module, and describes it in terms of the module's own layers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bench.core.fills import Given
from bench.core.graph import Graph
from bench.core.net import Input, LayerSummary, Summary, Tap, Trace
from bench.frontends.base import ImportOptions
from bench.frontends.onnx.frontend import OnnxFrontend
from bench.frontends.onnx.outputs import selection_of
from bench.frontends.torch.labelling import layer_of, taps_of
from bench.frontends.torch.network import Network


class _InMemory(OnnxFrontend):
    def __init__(
        self, graph: Graph, options: ImportOptions, place: Path, batch: int, given: Mapping[str, Given]
    ) -> None:
        self._exported, self._batch = graph, batch
        super().__init__(place, options, given)

    def _inputs(self, batch: int | None) -> dict[str, Input]:
        return super()._inputs(batch or self._batch)

    def _read_graph(self, path: Path) -> Graph:
        return self._exported


class Sized:
    def __init__(
        self,
        network: Network,
        whole: Graph,
        place: Path,
        batch: int,
        options: ImportOptions,
        given: Mapping[str, Given],
    ) -> None:
        self.whole, self._network, self._is_cut = whole, network, bool(options.outputs)
        self._rest = place, batch, given
        source, taps = whole.skeleton.graph, taps_of(whole)
        own = whole.with_ports(source.input, (value for value in source.output if value.name not in taps))
        self.plain = _InMemory(
            whole if self._is_cut else own.rewritten(source.node, whole.weights), options, *self._rest
        )

    def nodes_by_layer(self, batch: int) -> dict[str, list[str]]:
        nodes = defaultdict(list)
        for node in self.plain.graph(batch).skeleton.graph.node:
            nodes[layer_of(node)].append(node.name)
        return dict(nodes)

    def summary(self, batch: int) -> Summary:
        summary, by_layer = self.plain.summary(batch), self.nodes_by_layer(batch)
        nodes, counts = {layer.name: layer for layer in summary.layers}, self._parameters(by_layer)
        layers = [
            LayerSummary(
                name,
                self._type_of(name),
                nodes[own[-1]].outputs,
                counts[name],
                sum(nodes[n].macs for n in own),
            )
            for name, own in by_layer.items()
        ]
        total = sum(parameter.numel() for parameter in self._network.module.parameters())
        used = sum(layer.parameters for layer in layers)
        return replace(summary, layers=layers, parameters=used if self._is_cut else total)

    def trace(self, batch: int) -> Trace:
        graph, shapes = self._tapped.graph(batch), self._tapped.summary(batch).outputs
        source, selection = graph.skeleton.graph, selection_of(graph)
        live = {
            name
            for node in self.plain.graph(batch).skeleton.graph.node
            for name in (*node.input, *node.output)
        }
        taps = [
            Tap(layer_of(node), self._type_of(layer_of(node)), name, name, shapes[name])
            for node in source.node
            for name in node.output
            if name in shapes
            and (name in live or (node.op_type == "Identity" and node.input[0] in live))
            and not (selection and name in selection.tensors)
        ]
        ports = {value.name: value for value in source.output}
        inputs = self.plain.graph(batch).skeleton.graph.input
        graph = graph.with_ports(inputs, (ports[tap.tensor] for tap in taps))
        return Trace(graph.rewritten(source.node, graph.weights), taps)

    @cached_property
    def _tapped(self) -> OnnxFrontend:
        return _InMemory(self.whole, ImportOptions(), *self._rest)

    @cached_property
    def _types(self) -> dict[str, str]:
        modules = self._network.module.named_modules()
        return {path: type(module).__name__ for path, module in modules} | dict(self._network.layer_types)

    def _type_of(self, layer: str) -> str:
        return self._types.get(layer, layer)

    def _parameters(self, layers: Mapping[str, object]) -> dict[str, int]:
        """Counts each parameter for its module or, if that is never called, for the nearest one above it."""
        counts = defaultdict[str, int](int)
        root = next((name for name in layers if name not in self._types), "")
        for name, parameter in self._network.module.named_parameters():
            while name and name not in layers:
                name = name.rpartition(".")[0]
            counts[name or ("" if self._is_cut else root)] += parameter.numel()
        return counts
