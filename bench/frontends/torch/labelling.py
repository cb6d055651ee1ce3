"""Names an exported graph's nodes and tensors after the modules that they came from.

A node is called LAYER/OPERATOR. The graph's outputs are the network's own, followed by its taps.
"""

from collections import Counter
from collections.abc import Collection, Mapping

import onnx
from onnx import helper

from bench.core.graph import Graph, all_nodes, downstream, live_nodes, reads
from bench.frontends.torch.tapping import MARK


def layer_of(node: onnx.NodeProto) -> str:
    return node.name.rpartition("/")[0]


def taps_of(graph: Graph) -> dict[str, str]:
    """Returns the name that the module's side gives each tap, by the graph's name for it."""
    return {value.name: value.doc_string for value in graph.skeleton.graph.output if value.doc_string}


def labelled(graph: Graph, layers: Mapping[str, str], distinct: Collection[str], root: str) -> Graph:
    """`layers` gives the module behind each of the graph's outputs and taps, in their order.

    `distinct` has the taps that PyTorch computes anew. Each stays, even if the export made it a mere copy.
    """
    source = graph.skeleton.graph
    inputs = [value.name for value in source.input]
    copies = {node.output[0]: node.input[0] for node in source.node if node.op_type == "Identity"}

    def original(name: str) -> str:
        while name in copies:
            name = copies[name]
        return name

    ends = {key: original(value.name) for key, value in zip(layers, source.output, strict=True)}
    outputs = [key for key in ends if not key.startswith(MARK)]
    nodes = [
        _renamed(node, {n: original(n) for n in reads(node)})
        for node in source.node
        if node.op_type != "Identity"
    ]
    nodes, needed = live_nodes(nodes, (ends[key] for key in outputs))
    varying, pending = downstream(nodes, inputs) & needed, dict(enumerate(nodes))
    makers = {name: index for index, node in pending.items() for name in node.output}
    owned: list[tuple[str, onnx.NodeProto]] = []
    keys: dict[str, str] = {}  # the tap or output that each tensor stands for
    latest: dict[str, str] = {}  # the last copy of each tensor
    for key in [*(key for key in ends if key not in outputs and ends[key] in varying), *outputs]:
        tensor = ends[key]
        owned += ((layers[key] or root, node) for node in _take_behind(tensor, pending, makers))
        current = latest.get(tensor, tensor)
        is_free = current not in keys or (key in outputs and keys[current] not in outputs)
        if is_free and (current in makers or current in keys):
            keys[current] = key
        elif key in distinct or key in outputs:
            latest[tensor] = copy = f"{key}:copy"
            owned.append((layers[key] or root, helper.make_node("Identity", [current], [copy])))
            keys[copy] = key
    return _assembled(graph, owned, keys, outputs)


def _take_behind(
    tensor: str, pending: dict[int, onnx.NodeProto], makers: Mapping[str, int]
) -> list[onnx.NodeProto]:
    taken, wanted = {}, [tensor]
    while wanted:
        if (index := makers.get(wanted.pop())) in pending:
            taken[index] = node = pending.pop(index)
            wanted += reads(node)
    return [taken[index] for index in sorted(taken)]


def _assembled(
    graph: Graph, owned: list[tuple[str, onnx.NodeProto]], keys: Mapping[str, str], outputs: list[str]
) -> Graph:
    source = graph.skeleton.graph
    taken = {*outputs, *(value.name for value in source.input), *graph.weights}
    taken.update(tensor.name for tensor in source.initializer)
    names = {tensor: key if key[1:] in taken else key.removeprefix(MARK) for tensor, key in keys.items()}
    counts = Counter[str]()
    for layer, node in owned:
        counts[stem := f"{layer}/{node.op_type}"] += 1
        node.name = stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"
        for index, name in enumerate(node.output):
            names.setdefault(name, name and node.name + f":{index}" * bool(index))
    taps = [(names[tensor], key) for tensor, key in keys.items() if key not in outputs]
    ports = [onnx.ValueInfoProto(name=name) for name in outputs]
    ports += (onnx.ValueInfoProto(name=name, doc_string=key) for name, key in taps)
    nodes = [_renamed(node, names) for _, node in owned]
    return graph.with_ports(source.input, ports).rewritten(nodes, graph.weights)


def _renamed(original: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    node = onnx.NodeProto()
    node.CopyFrom(original)
    for inner in all_nodes([node]):
        inner.ClearField("metadata_props")  # the exporter's notes hold this machine's paths
        inner.input[:] = [names.get(name, name) for name in inner.input]
        inner.output[:] = [names.get(name, name) for name in inner.output]
    return node
