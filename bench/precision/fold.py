"""Folds BatchNorm, and constant per-channel scales and shifts, into the convolution before them.

This comes before any rounding: a trained variance can be far past fp16's range while the folded
weights are well within it.
"""

import copy
from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx

from bench.core.graph import Array, Graph, attributes_of, reads
from bench.precision.half import is_kept, keep


def fold_normalization(graph: Graph) -> Graph:
    source = graph.skeleton.graph
    weights = dict(graph.weights)
    readers = Counter(name for node in source.node for name in reads(node))
    readers.update(output.name for output in source.output)
    nodes: list[onnx.NodeProto] = []
    convolutions: dict[str, onnx.NodeProto] = {}  # keyed by output tensor
    for node in map(copy.deepcopy, source.node):
        first = node.input[0] if node.input else ""
        convolution = convolutions.get(first) if readers[first] == 1 else None
        affine = _per_channel(node, weights, weights[convolution.input[1]]) if convolution else None
        if convolution and affine:
            _absorb(convolution, *affine, weights, node.output[0])
            convolutions[node.output[0]] = convolution
            if is_kept(node):
                keep(convolution)
            continue
        is_in_fp32 = all(name in weights and weights[name].dtype == np.float32 for name in node.input[1:])
        if node.op_type == "Conv" and is_in_fp32:
            convolutions[node.output[0]] = node
        nodes.append(node)
    return graph.rewritten(nodes, weights)


def _per_channel(
    node: onnx.NodeProto, weights: Mapping[str, Array], kernel: Array
) -> tuple[Array, Array] | None:
    """Returns the node's per-channel scale and shift, or None if the node does anything else."""
    if len(node.output) != 1 or not all(name in weights for name in node.input[1:]):
        return None
    channels, constants = len(kernel), [weights[name] for name in node.input[1:]]
    if node.op_type == "BatchNormalization" and all(c.shape == (channels,) for c in constants):
        gain, shift, mean, variance = (constant.astype(np.float64) for constant in constants)
        epsilon = attributes_of(node).get("epsilon", 1e-5)
        with np.errstate(all="ignore"):
            factor = gain / np.sqrt(variance + epsilon)
            return factor, shift - mean * factor
    if node.op_type not in ("Mul", "Add"):
        return None
    shape = (1,) * (kernel.ndim - constants[0].ndim) + constants[0].shape
    if shape not in ((1,) * kernel.ndim, (1, channels) + (1,) * (kernel.ndim - 2)):
        return None
    values = np.broadcast_to(constants[0].ravel(), channels)
    return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)


def _absorb(
    convolution: onnx.NodeProto, factor: Array, shift: Array, weights: dict[str, Array], output: str
) -> None:
    kernel = weights[convolution.input[1]]
    bias = weights[convolution.input[2]] if len(convolution.input) > 2 else 0
    # New names, since other layers may share the old weights.
    names = f"{output}:folded_weights", f"{output}:folded_bias"
    weights[names[0]] = kernel * factor.astype(np.float32).reshape(-1, *[1] * (kernel.ndim - 1))
    weights[names[1]] = (bias * factor + shift).astype(np.float32)
    convolution.input[1:] = names
    convolution.output[0] = output
