"""Moves the stride of a 1×1 convolution up the graph, so that positions which it skips are never computed.

In the original ResNet, three quarters of the last block of each stage are computed and then thrown away.
"""

import onnx
from onnx import helper

from bench.core.graph import Graph, Shape, attributes_of
from bench.precision.wiring import Wiring, editable, kind_of, set_attribute

THINNED = ":thinned"  # follows a tensor's name, in the name of a new one that holds some of its values
_POINTWISE = frozenset({"Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Add", "Mul"})


def with_early_strides(graph: Graph) -> Graph:
    wiring = Wiring(editable(graph))
    skips, thin = _plan(wiring)
    nodes: dict[object, onnx.NodeProto] = {}
    for index, node in enumerate(wiring.nodes):
        steps = skips.get(index) or thin.get(node.output[0])
        if steps and node.op_type == "Conv":
            if node.input[0] in thin or node.output[0] in thin:
                set_attribute(node, "strides", [1] * len(steps) if node.input[0] in thin else steps)
        elif steps:
            for position, name in enumerate(node.input):
                if name not in thin:
                    node.input[position] = new = f"{name}{THINNED}{index}"
                    nodes[new] = helper.make_node(
                        "MaxPool", [name], [new], new, kernel_shape=[1] * len(steps), strides=steps
                    )
        nodes[index] = node
    return graph.rewritten(nodes.values(), graph.weights)


def _plan(wiring: Wiring) -> tuple[dict[int, Shape], dict[str, Shape]]:
    """Returns the nodes that read only every nth position, and the tensors that only such nodes read."""
    skips: dict[int, Shape] = {}
    thin: dict[str, Shape] = {}
    for index, node in reversed(list(enumerate(wiring.nodes))):
        output = node.output[0]
        asked = {skips.get(reader) for reader in wiring.readers[output]}
        steps = asked.pop() if len(asked) == 1 and output not in wiring.outputs else None
        sizes, settings = wiring.sizes(output), attributes_of(node)
        if not all(sizes[2:]) or len(sizes) != 4:
            continue
        if kind_of(node) == "Conv" and node.input[1] in wiring.weights:
            own = tuple(settings.get("strides", (1, 1)))
            if steps and own == (1, 1) and settings.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"):
                own = thin[output] = steps
            is_pointwise = wiring.weights[node.input[1]].shape[2:] == (1, 1)
            if own != (1, 1) and is_pointwise and not any(settings.get("pads", ())):
                skips[index] = own
        elif steps and kind_of(node) in _POINTWISE and all(wiring.sizes(n) == sizes for n in node.input):
            skips[index] = thin[output] = steps
    return skips, thin
