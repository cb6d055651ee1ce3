"""Chooses and places the multiplications that smoothing adds to a transformer, where no weights can do it.

Each costs time, so which of them a graph gets depends on its structure alone, and never on the calibration. A
seeded network then has the nodes of a trained one, and so its speed.
"""

from collections.abc import Container

import onnx
from onnx import helper

from bench.core.graph import Graph, node_name
from bench.precision.half import FP16, is_kept
from bench.precision.rewrites.gelu import gelu_ending_in
from bench.precision.smoothing import SMOOTHED, Factors, channel_groups, is_normalized
from bench.precision.wiring import Wiring, editable, is_attending, kind_of

_HARMLESS = (1.0, 1.01)  # factors that were all alike would be optimised away


def factors_to_apply(
    graph: Graph, measured: Factors, is_for_cpu: bool, fuses_gelus: bool = False, spared: Container[str] = ()
) -> Factors:
    """Returns the measured factors, with harmless ones for each multiplication that has none.

    A GPU gets none after an attention, or after a GELU that is to be fused, since TensorRT would then not
    fuse them. Nor is anything smoothed for the `spared` products, which are not quantised.
    """
    if not any(node.op_type == "MatMul" for node in graph.skeleton.graph.node):
        return measured
    wiring, factors = Wiring(graph), dict(measured)
    for group in (group for group in channel_groups(graph) if not group.writers):
        is_fused = _is_from_attention(wiring, group.name) or (
            fuses_gelus and _is_from_gelu(wiring, group.name)
        )
        is_spared = all(node_name(wiring.nodes[index]) in spared for index in group.readers)
        if is_spared or (is_fused and not is_for_cpu):
            factors.pop(group.name, None)
        else:
            factors.setdefault(group.name, [_HARMLESS[channel % 2] for channel in range(group.width)])
    return factors


def _is_from_gelu(wiring: Wiring, name: str) -> bool:
    last = wiring.writer(name, "Mul")
    return bool(wiring.writer(name, "Gelu") or (last and gelu_ending_in(wiring, last)))


def _is_from_attention(wiring: Wiring, name: str) -> bool:
    while mover := wiring.writer(name, "Reshape", "Transpose"):
        name = mover.input[0]
    product = wiring.writer(name, "MatMul")
    return bool(product and is_attending(wiring, product))


def with_absorbed_factors(graph: Graph) -> Graph:
    """Moves each multiplication of a smoothed graph into the constants of the node before it, if it has any.

    The last step of a GELU is such a node. So is a LayerNorm of BERT's, which a skip connection also reads.
    That connection then undoes the factors, which costs a GPU nothing, since it is fused into the sum.
    """
    if not any(node.output[0].endswith(SMOOTHED) for node in graph.skeleton.graph.node):
        return graph
    wiring, weights = Wiring(editable(graph)), dict(graph.weights)
    replaced: dict[int, list[onnx.NodeProto]] = {}
    for index, node in enumerate(wiring.nodes):
        if kind_of(node) != "Mul" or not node.output[0].endswith(SMOOTHED):
            continue
        (name, constant), (new,) = node.input, node.output
        by, earlier = weights[constant], wiring.writer(name, "Mul", "LayerNormalization")
        if not earlier or is_kept(earlier):
            continue
        is_scaling = kind_of(earlier) == "Mul" and earlier.input[1] in weights and wiring.only_reader(name)
        if not (is_scaling or is_normalized(wiring, name, len(by))):
            continue
        scaled = {f"{new}:{place}": weights[own] * by for place, own in enumerate(earlier.input[1:])}
        if FP16.holds(list(scaled.values())):
            earlier.input[1:], earlier.output[0] = list(scaled), new
            weights |= {**scaled, constant: 1 / by}
            replaced[wiring.writers[name]] = [earlier, helper.make_node("Mul", [new, constant], [name], new)]
            replaced[index] = []
    nodes = (one for index, node in enumerate(wiring.nodes) for one in replaced.get(index, [node]))
    return graph.rewritten(nodes, weights)
