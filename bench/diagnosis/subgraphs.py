"""Cuts subgraphs out of a traced network and rewires them, so that layers can be run separately."""

import copy
from collections.abc import Collection, Iterable, Sequence

import onnx
from onnx import helper

from bench.core.graph import Graph, node_name, reads
from bench.core.net import Trace
from bench.precision.fold import fold_normalization
from bench.precision.half import keep

GIVEN = ":given"  # the suffix of a graph input that replaces one of the network's internal tensors


class Subgraphs:
    def __init__(self, trace: Trace) -> None:
        self._graph, source = trace.graph, trace.graph.skeleton.graph
        self._ports = {value.name: value for value in (*source.input, *source.output)}
        self._inputs = [value.name for value in source.input]
        self._order = [tap.tensor for tap in trace.taps]
        self._nodes = list(source.node)
        self._makers = {name: index for index, node in enumerate(self._nodes) for name in node.output}

    def reach(self, tensors: Iterable[str], cuts: Collection[str]) -> tuple[list[int], list[str]]:
        """Walks back from `tensors` to the nearest cuts or graph inputs.

        Returns the indices of the nodes on the way, and the names of the cuts and inputs that were reached.
        """
        pending, nodes = [self._makers[name] for name in tensors], set()
        sources: dict[str, None] = {}
        while pending:
            if (index := pending.pop()) not in nodes:
                nodes.add(index)
                for name in reads(self._nodes[index]):
                    if name in cuts or name in self._inputs:
                        sources[name] = None
                    elif name in self._makers:
                        pending.append(self._makers[name])
        return sorted(nodes), list(sources)

    def giving(self, outputs: Iterable[str]) -> Graph:
        """Returns the network with these outputs, without the nodes that they do not need."""
        return self._assembled(self._nodes, self._inputs, outputs)

    def folded_away(self, outputs: Iterable[str]) -> set[str]:
        """Returns the tensors that vanish when BatchNorm and Scale are folded into a convolution."""
        before = self.giving(outputs)
        had = {name for node in before.skeleton.graph.node for name in node.output}
        has = {name for node in fold_normalization(before).skeleton.graph.node for name in node.output}
        return (had - has).intersection(self._order)

    def exposed(self, folded: Collection[str]) -> Graph:
        """Returns the network with every traced tensor as an output.

        The tensors in `folded` are computed on a side branch in fp32, so that the main path is still folded.
        """
        indices = self.reach(folded, set(self._order) - set(folded))[0]
        hidden = {name: f"{name}:folded" for index in indices for name in self._nodes[index].output}
        branch = [copy.deepcopy(self._nodes[index]) for index in indices]
        for node in branch:
            node.name = f"{node_name(node)}:unfolded"
            keep(node)
        main = [_rewired(node, hidden, hidden) for node in self._nodes]
        return self._assembled(main + branch, self._inputs, self._order)

    def isolated(self, tensors: Sequence[str], cuts: Collection[str]) -> Graph:
        """Returns a graph that runs each tensor's layer in isolation, with an input for each cut read."""
        indices, sources = self.reach(tensors, cuts)
        given = {name: name + GIVEN for name in sources}
        nodes = [_rewired(self._nodes[index], given, {}) for index in indices]
        return self._assembled(nodes, given.values(), tensors)

    def between(self, start: int, end: int) -> Graph:
        """Returns the subgraph from tap `start` to tap `end`, inclusive.

        Its outputs are the tensors that later layers read, and the tensors that nothing inside it reads.
        """
        inner, later = self._order[start : end + 1], self._order[end + 1 :]
        everything = set(self._order)
        read_inside, read_later = (set(self.reach(part, everything)[1]) for part in (inner, later))
        outputs = [name for name in inner if name in read_later or name not in read_inside]
        return self.part(outputs, set(self._order[:start]))

    def part(self, outputs: Sequence[str], cuts: Collection[str]) -> Graph:
        """Returns the subgraph that computes `outputs`. Each cut that it reads is an input of that name."""
        indices, sources = self.reach(outputs, cuts)
        nodes = [self._nodes[index] for index in indices]
        made = {name for node in nodes for name in node.output}
        return self._assembled(nodes, [name for name in sources if name not in made], outputs)

    def _assembled(self, nodes: list[onnx.NodeProto], inputs: Iterable[str], outputs: Iterable[str]) -> Graph:
        def port(name: str) -> onnx.ValueInfoProto:
            return helper.make_value_info(name, self._ports[name.removesuffix(GIVEN)].type)

        graph = self._graph.with_ports(map(port, inputs), map(port, outputs))
        return graph.rewritten(nodes, graph.weights)


def _rewired(original: onnx.NodeProto, inputs: dict[str, str], outputs: dict[str, str]) -> onnx.NodeProto:
    node = copy.deepcopy(original)
    node.input[:] = [inputs.get(name, name) for name in original.input]
    node.output[:] = [outputs.get(name, name) for name in original.output]
    return node
