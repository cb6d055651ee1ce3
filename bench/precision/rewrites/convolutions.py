"""The rewrites of convolutional networks: merged branches and early strides."""

from collections.abc import Container

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Array, Graph, Shape, attributes_of, node_name
from bench.precision.half import is_kept
from bench.precision.wiring import Wiring, editable, groups_of, kind_of, set_attribute

THINNED = ":thinned"  # follows a tensor's name, in the name of a new one that holds some of its values
_POINTWISE = frozenset({"Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Add", "Mul"})


def with_merged_branches(graph: Graph, apart: Container[str] = ()) -> Graph:
    """Merges convolutions that read one tensor and are then concatenated, as in SqueezeNet, into one.

    The smaller kernels are padded with zeros. That is more arithmetic in fewer kernels, which pays on a GPU
    that spends its time on starting them.
    """
    wiring, weights, nodes = Wiring(graph), dict(graph.weights), []
    for node in wiring.nodes:
        is_join = kind_of(node) == "Concat" and attributes_of(node)["axis"] in (1, -3)
        found = [_branch(wiring, name) for name in node.input] if is_join else []
        branches = [branch for branch in found if branch and node_name(branch) not in apart]
        if len(branches) == len(found) > 1 and len({branch.input[0] for branch in branches}) == 1:
            nodes += _merged(node, branches, weights)
        else:
            nodes.append(node)
    return graph.rewritten(nodes, weights)


def _branch(wiring: Wiring, name: str) -> onnx.NodeProto | None:
    """Returns the convolution whose rectified output this is, if it keeps the size of its input."""
    relu = wiring.writer(name, "Relu")
    node = wiring.writer(relu.input[0], "Conv") if relu and wiring.only_reader(name) else None
    if not (node and wiring.only_reader(node.output[0])) or is_kept(node) or groups_of(node) > 1:
        return None
    if not all(constant in wiring.weights for constant in node.input[1:]):
        return None
    sides, settings = wiring.weights[node.input[1]].shape[2:], attributes_of(node)
    is_dense = {*settings.get("strides", ()), *settings.get("dilations", ())} <= {1}
    is_centred = [2 * pad + 1 for pad in settings.get("pads", [0] * 4)] == [*sides, *sides]
    return node if len(sides) == 2 and is_dense and is_centred else None


def _merged(
    join: onnx.NodeProto, branches: list[onnx.NodeProto], weights: dict[str, Array]
) -> list[onnx.NodeProto]:
    kernels = [weights[branch.input[1]] for branch in branches]
    sides = np.max([kernel.shape[2:] for kernel in kernels], axis=0).tolist()
    padded, biases = [], []
    for branch, kernel in zip(branches, kernels, strict=True):
        margins = (0, 0, *((sides - np.array(kernel.shape[2:])) // 2))
        padded.append(np.pad(kernel, [(margin, margin) for margin in margins]))
        has_bias = len(branch.input) > 2
        biases.append(weights[branch.input[2]] if has_bias else np.zeros(len(kernel), kernel.dtype))
    stem = f"{join.output[0]}:merged"
    weights[f"{stem}_weights"], weights[f"{stem}_bias"] = np.concatenate(padded), np.concatenate(biases)
    largest = max(branches, key=lambda branch: weights[branch.input[1]].size)
    inputs = [largest.input[0], f"{stem}_weights", f"{stem}_bias"]
    pads = [side // 2 for side in sides] * 2
    return [
        helper.make_node("Conv", inputs, [stem], node_name(largest), kernel_shape=sides, pads=pads),
        helper.make_node("Relu", [stem], join.output, node_name(join)),
    ]


def with_early_strides(graph: Graph) -> Graph:
    """Moves the stride of a 1×1 convolution up the graph, so that the positions it skips are never computed.

    In the original ResNet, three quarters of the last block of each stage are computed and then thrown away.
    """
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
                    ones = [1] * len(steps)
                    nodes[new] = helper.make_node(
                        "MaxPool", [name], [new], new, kernel_shape=ones, strides=steps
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
