"""Describes a module's export at one batch size by the module's own layers, and runs its reference."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from onnx import helper
from torch.export import ExportedProgram

from bench.core.graph import Array, Graph, Shape, live_nodes
from bench.core.net import Input, LayerSummary, Program, Summary, Tap, Trace
from bench.frontends.base import ImportOptions, Infer, NoProgram, Source
from bench.frontends.onnx.frontend import OnnxFrontend, value_info
from bench.frontends.onnx.outputs import output_names, selection_of
from bench.frontends.onnx.probe import Probe, ProbeError
from bench.frontends.ranges import FixedSize, Ranges, Sizes
from bench.frontends.torch.network import BATCH, Network, evaluating, explained
from bench.frontends.torch.open_graphs import named_like
from bench.frontends.torch.programs import program_of, saved, with_attention
from bench.frontends.torch.rewrites import effective_rewrites
from bench.frontends.torch.tapping import Tapped, layer_of, taps_of


class _InMemory(OnnxFrontend):
    def __init__(self, graph: Graph, batch: int, source: Source, outputs: tuple[str, ...] = ()) -> None:
        self._exported, self._batch = graph, batch
        super().__init__(source.definition, ImportOptions(outputs=outputs), source.values)

    def _inputs(self, batch: int | None, sizes: Sizes | None = None) -> dict[str, Input]:
        return super()._inputs(batch or self._batch, sizes)

    def _read_graph(self, path: Path) -> Graph:
        return self._exported


class Export:
    def __init__(
        self, network: Network, whole: Graph, source: Source, batch: int, shapes: Mapping[str, Shape]
    ) -> None:
        """`whole` is the exported graph with its taps, and `shapes` are those of the module's inputs."""
        self._network, self._whole, self._source = network, whole, source
        self._batch, self._shapes, self._taps = batch, shapes, taps_of(whole)
        self._is_cut = bool(source.options.outputs)
        if not self._is_cut:
            ports = whole.skeleton.graph
            own = [value for value in ports.output if value.name not in self._taps]
            whole = whole.with_ports(ports.input, own).rewritten(ports.node, whole.weights)
        self._plain = _InMemory(whole, batch, source, source.options.outputs)

    def graph(self, logits: bool = False) -> Graph:
        return self._plain.graph(None, logits=logits)

    def nodes_by_layer(self) -> dict[str, list[str]]:
        return nodes_by_layer(self.graph())

    def rebatched(self, ranges: Ranges) -> Graph:
        """Returns the graph for a range of batch sizes, of a module that was exported at a fixed one."""
        self._plain.open_axes(ranges, self._batch)
        return self._plain.open_graph(ranges, self._batch).graph

    def opened(self, whole: Graph, ranges: Ranges) -> Graph:
        """Returns an export with open sizes at this one's sizes, and with its names, inputs and outputs."""
        inputs = {name: tensor.numpy() for name, tensor in self._network.examples(self._shapes).items()}
        whole, ports = named_like(whole, self._whole, inputs), self.graph(logits=True).skeleton.graph
        graph = whole.with_ports(ports.input, ports.output).rewritten(
            whole.skeleton.graph.node, whole.weights
        )
        nodes, wanted = graph.skeleton.graph.node, output_names(graph)
        known = {*(name for node in nodes for name in node.output), *(value.name for value in ports.input)}
        if missing := sorted({*wanted, *inputs.keys() & live_nodes(nodes, wanted)[1]} - known):
            cause = f'"{missing[0]}" has another place in the export with open sizes'
            raise FixedSize(self._source.definition, ranges, cause)
        return graph

    @cached_property
    def summary(self) -> Summary:
        summary, by_layer = self._plain.summary(None), self.nodes_by_layer()
        nodes, counts = {layer.name: layer for layer in summary.layers}, self._parameters(by_layer)
        layers = []
        for name, own in by_layer.items():
            macs = sum(nodes[node].macs for node in own)
            layers.append(LayerSummary(name, self._type_of(name), nodes[own[-1]].outputs, counts[name], macs))
        total = sum(parameter.numel() for parameter in self._network.module.parameters())
        used = sum(layer.parameters for layer in layers)
        return replace(summary, layers=layers, parameters=used if self._is_cut else total)

    def trace(self) -> Trace:
        graph, shapes = self._tapped.graph(None), self._tapped.summary(None).outputs
        source, plain, selection = graph.skeleton.graph, self.graph().skeleton.graph, selection_of(graph)
        live = {name for node in plain.node for name in (*node.input, *node.output)}
        taps = [
            Tap(layer_of(node), self._type_of(layer_of(node)), name, name, shapes[name])
            for node in source.node
            for name in node.output
            if name in shapes
            and (name in live or (node.op_type == "Identity" and node.input[0] in live))
            and not (selection and name in selection.tensors)
        ]
        ports = {value.name: value for value in source.output}
        graph = graph.with_ports(plain.input, (ports[tap.tensor] for tap in taps))
        return Trace(graph.rewritten(source.node, graph.weights), taps)

    def program(self, precision: str, fuses_attention: bool | None, rewrites: Sequence[str]) -> Program:
        program = self._exported(precision, fuses_attention)
        return saved(program, rewrites, self._network, str(self._source.definition))

    @cached_property
    def program_rewrites(self) -> list[str]:
        return effective_rewrites(self._exported("fp32", None))

    def _exported(self, precision: str, fuses_attention: bool | None) -> ExportedProgram:
        network, outputs, place = self._network, self.program_outputs(), str(self._source.definition)
        export = partial(program_of, network, self._shapes, outputs, precision, place)
        return with_attention(network, fuses_attention, export)

    def program_outputs(self) -> list[str]:
        outputs, own = list(self.summary.outputs), set(output_names(self._whole)) - self._taps.keys()
        if not own.issuperset(outputs) or len(self.summary.inputs) < len(self._network.ports):
            raise NoProgram("PyTorch runs the whole module, so it cannot stop early. Leave --output out")
        return outputs

    @property
    def is_all_in_the_module(self) -> bool:
        """Whether the module gives every checked tensor from these inputs, with no help from the export."""
        has_outputs = set(output_names(self._whole)).issuperset(output_names(self.graph(logits=True)))
        return has_outputs and len(self.summary.inputs) == len(self._network.ports)

    def reference(self, graph: Graph) -> Infer:
        """Returns a function that gives the outputs of `graph`, which is a part of this export.

        PyTorch does not show a tensor inside a module, so ONNX Runtime computes that from the nearest taps.
        """
        whole, keys, wanted = self._whole, self._taps, output_names(graph)
        # Values for the inputs that a network cut short by --output no longer has.
        spare = {name: tensor.numpy() for name, tensor in self._network.examples(self._shapes).items()}
        shown = set(output_names(whole))
        hidden = [name for name in wanted if name not in shown]
        inner = [node for node in whole.skeleton.graph.node if not shown.issuperset(node.output)]
        nodes, needed = live_nodes(inner, hidden)
        given = needed & {*shown, *spare} - {name for node in nodes for name in node.output}
        taps = [keys[name] for name in {*wanted, *given} & keys.keys()]

        def infer(inputs: Mapping[str, Array]) -> dict[str, Array]:
            known = {**spare, **inputs}
            found = run_module(self._network, known, taps)
            known |= {name: found[keys.get(name, name)] for name in shown if keys.get(name, name) in found}
            if hidden:
                ports = [value_info(name, known[name].dtype, None) for name in given]
                bridge = whole.with_ports(ports, map(helper.make_empty_tensor_value_info, hidden))
                probe = Probe(bridge.rewritten(nodes, whole.weights), is_optimized=False)
                try:
                    known |= probe.run({name: known[name] for name in given})
                except ProbeError:  # at an item's own size, only the network's own outputs are scored
                    is_at_its_size = all(known[name].shape == spare[name].shape for name in spare)
                    if is_at_its_size or not self.summary.outputs.keys().isdisjoint(hidden):
                        raise
            return {name: known[name] for name in wanted if name in known}

        return infer

    @cached_property
    def _tapped(self) -> OnnxFrontend:
        return _InMemory(self._whole, self._batch, self._source)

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


def nodes_by_layer(graph: Graph) -> dict[str, list[str]]:
    nodes = defaultdict(list)
    for node in graph.skeleton.graph.node:
        nodes[layer_of(node)].append(node.name)
    return dict(nodes)


def run_module(network: Network, inputs: Mapping[str, Array], taps: Collection[str] = ()) -> dict[str, Array]:
    """Returns the module's outputs and these taps. A module of a fixed batch size is run in several steps."""
    axes = {name: port.shape.index(BATCH) for name, port in network.ports.items() if BATCH in port.shape}
    count = next((inputs[name].shape[axis] for name, axis in axes.items()), network.batch)
    if not network.has_fixed_batch or count == network.batch:
        return _run(network, inputs, taps)
    parts = []
    for start in range(0, count, network.batch):
        rows = np.minimum(start + np.arange(network.batch), count - 1)
        parts.append(_run(network, {**inputs, **{n: inputs[n].take(rows, a) for n, a in axes.items()}}, taps))
    return {
        name: np.concatenate([part[name] for part in parts])[: count * len(first) // network.batch]
        for name, first in parts[0].items()
        if first.ndim
    }


def _run(network: Network, inputs: Mapping[str, Array], taps: Collection[str]) -> dict[str, Array]:
    # An export may have left out an optional input.
    network = replace(network, ports={name: port for name, port in network.ports.items() if name in inputs})
    tensors = [torch.from_numpy(np.array(inputs[name], port.dtype)) for name, port in network.ports.items()]
    with explained("PyTorch cannot run it", "Check --input and --data."), evaluating(network.module):
        return {name: tensor.numpy() for name, tensor in Tapped(network, taps)(*tensors).items()}
