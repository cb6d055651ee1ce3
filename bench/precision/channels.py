"""Finds the sets of tensors whose channels can be rescaled without changing what the network computes."""

from dataclasses import dataclass, field

import onnx

from bench.core.graph import Array, Graph, attributes_of
from bench.precision.wiring import Wiring, groups_of, kind_of

# Multiplying a channel of the input of these by a positive number multiplies that channel of the output.
_LINKS = frozenset({"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity"})


@dataclass
class ChannelGroup:
    """Tensors that share their channels' factors. Nodes are given by their index in the graph."""

    axis: int
    spans: dict[str, slice] = field(default_factory=dict)  # each tensor's place among the group's channels
    # The nodes whose weights take the factors. If there are none, a multiplication is added.
    writers: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)  # the nodes whose weights undo the factors

    @property
    def name(self) -> str:
        return min(self.spans)

    @property
    def width(self) -> int:
        return max(int(span.stop) for span in self.spans.values())


def channel_groups(graph: Graph) -> list[ChannelGroup]:
    wiring, seen, groups = Wiring(graph), set[str](), []
    for node in wiring.nodes:
        if not _has_weights(wiring, node) or (name := node.input[0]) in seen:
            continue
        if node.op_type == "Conv":
            group = ChannelGroup(1)
            groups += [group] * _grow(wiring, group, name)
            seen.update(group.spans)
        elif wiring.is_of_tokens(node):
            groups.append(_of_tokens(wiring, name))
            seen.add(name)
    return groups


def by_input_channel(node: onnx.NodeProto, kernel: Array) -> Array:
    """Reshapes weights to groups, outputs of a group, inputs of a group and taps."""
    if node.op_type == "MatMul":
        return kernel.T[None, :, :, None]
    return kernel.reshape(groups_of(node), len(kernel) // groups_of(node), kernel.shape[1], -1)


def _has_weights(wiring: Wiring, node: onnx.NodeProto) -> bool:
    if kind_of(node) not in ("Conv", "MatMul") or not _is_constant(wiring, node):
        return False
    is_matrix = wiring.weights[node.input[1]].ndim == 2
    return node.input[0] in wiring.shapes and (is_matrix or node.op_type == "Conv")


def _is_constant(wiring: Wiring, node: onnx.NodeProto) -> bool:
    return all(name in wiring.weights for name in node.input[1:])


def _of_tokens(wiring: Wiring, name: str) -> ChannelGroup:
    nodes, readers = wiring.nodes, wiring.readers[name]
    products = [i for i in readers if nodes[i].op_type == "MatMul" and _has_weights(wiring, nodes[i])]
    width = len(wiring.weights[nodes[products[0]].input[1]])
    norm = wiring.writer(name, "LayerNormalization")
    can_fold = (
        norm
        and products == readers
        and name not in wiring.outputs
        and _is_constant(wiring, norm)
        and all(wiring.weights[constant].shape == (width,) for constant in norm.input[1:])
    )
    return ChannelGroup(-1, {name: slice(0, width)}, [wiring.writers[name]] if can_fold else [], products)


def _grow(wiring: Wiring, group: ChannelGroup, first: str) -> bool:
    """Adds every tensor that is tied to `first`. Returns whether weights take the factors at every end."""
    starts, waiting = dict[str, int](), [(first, 0)]
    is_closed = True
    while waiting:
        name, start = waiting.pop()
        if name in starts:
            is_closed &= starts[name] == start
            continue
        starts[name] = start
        is_closed &= name in wiring.writers and name not in wiring.outputs and _width(wiring, name) > 0
        for index in [*([wiring.writers[name]] if name in wiring.writers else []), *wiring.readers[name]]:
            node = wiring.nodes[index]
            if node.op_type == "Conv" and _has_weights(wiring, node):
                (group.writers if name in node.output else group.readers).append(index)
            elif offsets := _offsets(wiring, node):
                waiting += ((other, start + offset - offsets[name]) for other, offset in offsets.items())
            else:
                is_closed = False
    for name, start in starts.items():
        group.spans[name] = slice(at := start - min(starts.values()), at + _width(wiring, name))
    return is_closed


def _width(wiring: Wiring, name: str) -> int:
    return (*wiring.sizes(name), 0, 0)[1]


def _offsets(wiring: Wiring, node: onnx.NodeProto) -> dict[str, int]:
    """Returns where each of the node's tensors starts among its output's channels, if it ties them."""
    output, kind = node.output[0], kind_of(node)
    is_sum = kind == "Add" and all(wiring.sizes(name) == wiring.sizes(output) for name in node.input)
    if len(node.output) == 1 and (kind in _LINKS or is_sum):
        return dict.fromkeys([output, *node.input], 0)
    if kind == "Concat" and attributes_of(node)["axis"] == 1 and len(set(node.input)) == len(node.input):
        widths = [_width(wiring, name) for name in node.input]
        return {output: 0} | {name: sum(widths[:place]) for place, name in enumerate(node.input)}
    return {}
