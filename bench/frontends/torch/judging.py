"""Runs the original module as the reference."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from onnx import helper

from bench.core.graph import Array, Graph, live_nodes
from bench.frontends.base import Infer
from bench.frontends.onnx.probe import Probe
from bench.frontends.torch.labelling import taps_of
from bench.frontends.torch.network import BATCH, Network, evaluating, explained
from bench.frontends.torch.tapping import Tapped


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
    if missing := [name for name in network.ports if name not in inputs]:
        ports = {name: port for name, port in network.ports.items() if name not in missing}
        network = replace(network, ports=ports)  # an export may have left out an optional input
    tensors = [torch.from_numpy(np.array(inputs[name], port.dtype)) for name, port in network.ports.items()]
    with explained("PyTorch cannot run it", "Check --input and --data."), evaluating(network.module):
        return {name: tensor.numpy() for name, tensor in Tapped(network, taps)(*tensors).items()}


def reference_for(
    network: Network, whole: Graph, wanted: Collection[str], spare: Mapping[str, Array]
) -> Infer:
    """Returns a function that gives the tensors in `wanted`, which are named as in `whole`, the tapped graph.

    PyTorch does not show a tensor inside a module, so ONNX Runtime computes that from the nearest taps.
    `spare` has values for the inputs that a network cut short by --output no longer has.
    """
    source, keys = whole.skeleton.graph, taps_of(whole)
    shown = {value.name for value in source.output}
    hidden = [name for name in wanted if name not in shown]
    nodes, needed = live_nodes([node for node in source.node if not shown.issuperset(node.output)], hidden)
    given = needed & {*shown, *spare} - {name for node in nodes for name in node.output}
    taps = [keys[name] for name in {*wanted, *given} & keys.keys()]

    def infer(inputs: Mapping[str, Array]) -> dict[str, Array]:
        known = {**spare, **inputs}
        found = run_module(network, known, taps)
        known |= {name: found[keys.get(name, name)] for name in shown if keys.get(name, name) in found}
        if hidden:
            ports = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(known[name].dtype), None)
                for name in given
            ]
            bridge = whole.with_ports(ports, map(helper.make_empty_tensor_value_info, hidden))
            probe = Probe(bridge.rewritten(nodes, whole.weights), is_optimized=False)
            known |= probe.run({name: known[name] for name in given})
        return {name: known[name] for name in wanted if name in known}

    return infer
