"""Merges convolutions that read one tensor and are then concatenated, as in SqueezeNet, into one.

The smaller kernels are padded with zeros. That is more arithmetic in fewer kernels, which pays on a GPU that
spends its time on starting them.
"""

from collections.abc import Container

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Array, Graph, attributes_of, node_name
from bench.precision.keep import is_kept
from bench.precision.wiring import Wiring, groups_of, kind_of


def with_merged_branches(graph: Graph, apart: Container[str] = ()) -> Graph:
    wiring, weights, nodes = Wiring(graph), dict(graph.weights), list[onnx.NodeProto]()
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
    margins = [[0, 0, *((sides - np.array(kernel.shape[2:])) // 2)] for kernel in kernels]
    stem = f"{join.output[0]}:merged"
    weights[f"{stem}_weights"] = np.concatenate(
        [np.pad(kernel, [(pad, pad) for pad in pads]) for kernel, pads in zip(kernels, margins, strict=True)]
    )
    weights[f"{stem}_bias"] = np.concatenate(
        [
            weights[branch.input[2]] if len(branch.input) > 2 else np.zeros(len(kernel), kernel.dtype)
            for branch, kernel in zip(branches, kernels, strict=True)
        ]
    )
    largest = max(branches, key=lambda branch: weights[branch.input[1]].size)
    inputs = [largest.input[0], f"{stem}_weights", f"{stem}_bias"]
    pads = [side // 2 for side in sides] * 2
    return [
        helper.make_node("Conv", inputs, [stem], node_name(largest), kernel_shape=sides, pads=pads),
        helper.make_node("Relu", [stem], join.output, node_name(join)),
    ]
