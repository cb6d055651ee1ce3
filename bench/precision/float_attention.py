"""Finds the attention that TensorRT 8 cannot fuse in INT8, and the tensors that must then be held in fp16.

Unfused, INT8 attention stores its scores in fp32, and takes three times as long as the fused kernel in fp16.
Its projections stay unquantised with it, since converting their outputs costs more than INT8 saves them.
"""

import onnx

from bench.core.graph import Graph, node_name
from bench.frontends.base import words
from bench.precision.half import FP16, is_kept
from bench.precision.rewrites.attention import without_empty_masks
from bench.precision.wiring import Wiring, attention_products, is_scoring, kind_of

_FUSED_HEAD_SIZES, _MAX_FUSED_TOKENS = (16, 32, 64), 512
_PRODUCTS = ("MatMul", "Gemm")
_MOVERS = words("Reshape Transpose Squeeze Unsqueeze Slice Split Gather Concat Expand Identity")
_ARITHMETIC = words("Add Mul Div Neg Where Softmax")


def unfused_attention(graph: Graph) -> frozenset[str]:
    """Returns the names of the two products of each such attention, and of the projections around them."""
    if not attention_products(graph):
        return frozenset()
    wiring, found = Wiring(without_empty_masks(graph)), []
    for scoring in (node for node in wiring.nodes if is_scoring(wiring, node)):
        *between, mixing = _up_to_a_product(wiring, scoring)
        *_, tokens, head_size = wiring.sizes(scoring.input[0])
        is_long = max(tokens, wiring.sizes(scoring.input[1])[-1]) > _MAX_FUSED_TOKENS
        is_masked = any(node.op_type in ("Add", "Where") for node in between)
        if is_masked or is_long or head_size not in _FUSED_HEAD_SIZES:
            found += [scoring, mixing, *_up_to_a_product(wiring, mixing)[-1:]]
            for name in (*scoring.input, *mixing.input[1:]):
                found += _projections_of(wiring, name)
    return frozenset(node_name(node) for node in found if kind_of(node) in _PRODUCTS)


def _up_to_a_product(wiring: Wiring, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns the nodes that follow this one, up to and including the next that computes something new."""
    following = []
    while readers := [wiring.nodes[index] for index in wiring.readers[node.output[0]]]:
        node = next((reader for reader in readers if reader.output[0] in wiring.shapes), readers[0])
        following.append(node)
        if not _is_between_products(wiring, node):
            break
    return following


def _projections_of(wiring: Wiring, name: str) -> list[onnx.NodeProto]:
    found, waiting, seen = [], [name], set()
    while waiting:
        if (name := waiting.pop()) in seen or name not in wiring.shapes or name not in wiring.writers:
            continue
        seen.add(name)
        node = wiring.nodes[wiring.writers[name]]
        if _is_between_products(wiring, node):
            waiting += node.input
        else:
            found.append(node)
    return found


def _is_between_products(wiring: Wiring, node: onnx.NodeProto) -> bool:
    """Returns whether the node only moves, shifts, scales or masks, as a skip connection's sum does not."""
    if kind_of(node) not in _ARITHMETIC:
        return kind_of(node) in _MOVERS
    is_by_head = len(wiring.sizes(node.output[0])) > 3
    return is_by_head or sum(name in wiring.shapes for name in node.input) == 1


def fp16_tensors(graph: Graph) -> list[str]:
    """Returns what a quantised transformer computes from unquantised products, up to its skip connections.

    TensorRT 8 would compute these in fp32, which takes up to eight times as long.
    """
    if not {"DequantizeLinear", "MatMul"} <= {node.op_type for node in graph.skeleton.graph.node}:
        return []
    wiring, found = Wiring(graph), dict[str, None]()
    for node in wiring.nodes:
        constants = [wiring.weights[name] for name in node.input if name in wiring.weights]
        if kind_of(node) in _PRODUCTS:
            is_wanted = not wiring.writer(node.input[1], "DequantizeLinear")
        else:
            is_wanted = _is_between_products(wiring, node) and any(name in found for name in node.input)
        if is_wanted and not is_kept(node) and FP16.holds(constants):
            found |= dict.fromkeys(name for name in node.output if name in wiring.shapes)
    return list(found)
