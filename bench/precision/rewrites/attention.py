"""Writes a transformer in the form in which TensorRT fuses its attention, and its GELUs in INT8.

PyTorch's exporter scales the queries and the keys apart, and transposes the keys between two reshapes.
"""

from collections.abc import Container, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.core.graph import Array, Graph, attributes_of, node_name, reads
from bench.frontends.onnx.opening import open_axes
from bench.frontends.onnx.probe import ProbeError, evaluate
from bench.precision.half import is_kept
from bench.precision.rewrites.gelu import with_gelus_halved_last
from bench.precision.wiring import PART, Wiring, attention_products, editable, is_scoring, kind_of

_BEFORE_THE_SQUEEZE = (("Slice", "Split"), ("Transpose",), ("Reshape",), ("Add",), ("MatMul",))


def with_separate_projections(graph: Graph, apart: Container[str] = ()) -> Graph:
    """Splits the one product that makes queries, keys and values into three, which spares a copy of them."""
    wiring, weights, nodes = Wiring(graph), dict(graph.weights), []
    integers = {tensor.name: tensor for tensor in graph.skeleton.graph.initializer}
    is_open = bool(open_axes(graph))
    for node in wiring.nodes:
        chain = _chain(wiring, node) if kind_of(node) == "Squeeze" else []
        part = _part(wiring, chain, integers) if chain and _may_split(wiring, chain, apart) else None
        nodes += [node] if part is None else _projection(wiring, chain, part, weights, is_open)
    return graph.rewritten(nodes, weights)


def _chain(wiring: Wiring, last: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns the nodes from the product to `last`, or nothing if they are of other kinds."""
    chain = [last]
    for kinds in _BEFORE_THE_SQUEEZE:
        if not (node := wiring.writer(chain[0].input[0], *kinds)):
            return []
        chain.insert(0, node)
    return chain


def _may_split(wiring: Wiring, chain: list[onnx.NodeProto], apart: Container[str]) -> bool:
    if any(is_kept(node) or node_name(node) in apart for node in chain):
        return False
    # If anything else needs the whole product, it would be computed twice.
    *before, turn, _, _ = chain
    return all(wiring.only_reader(node.output[0]) for node in before) and turn.output[0] not in wiring.outputs


def _part(wiring: Wiring, chain: list[onnx.NodeProto], integers: dict[str, onnx.TensorProto]) -> int | None:
    """Returns which of the product's equal runs of columns the chain takes, if that is what it does."""
    product, bias, heads, turn, cut, last = chain
    flat, shape = wiring.sizes(product.output[0]), wiring.sizes(heads.output[0])
    if len(shape) != 5 or not all(shape) or flat[:-1] != shape[:2]:
        return None
    kernel, shift = (wiring.weights.get(node.input[1], np.zeros(0)) for node in (product, bias))
    batch, tokens, _, count, width = shape
    puts_parts_first = attributes_of(turn).get("perm") == [2, 0, 3, 1, 4]
    is_plain = kernel.ndim == 2 and shift.shape == flat[2:] and puts_parts_first
    if not is_plain or wiring.sizes(last.output[0]) != (batch, count, tokens, width):
        return None
    if kind_of(cut) == "Split":
        is_by_part = attributes_of(cut).get("axis", 0) == 0 and len(cut.output) == shape[2]
        return list(cut.output).index(last.input[0]) if is_by_part else None
    bounds = [numpy_helper.to_array(integers[n]).tolist() if n in integers else None for n in cut.input[1:]]
    matching = (n for n in range(shape[2]) if bounds in ([[n], [n + 1], [0]], [[n], [n + 1], [0], [1]]))
    return next(matching, None)


def _projection(
    wiring: Wiring, chain: list[onnx.NodeProto], part: int, weights: dict[str, Array], is_open: bool
) -> list[onnx.NodeProto]:
    product, bias, heads, *_, last = chain
    (batch, tokens, parts, count, width), stem = wiring.sizes(heads.output[0]), last.output[0]
    weights[f"{stem}:kernel"] = np.split(weights[product.input[1]], parts, axis=1)[part].copy()
    weights[f"{stem}:bias"] = np.split(weights[bias.input[1]], parts)[part]
    rows = (0, 0) if is_open else (batch, tokens)
    weights[f"{stem}:shape"] = np.array([*rows, count, width], np.int64)
    names = [f"{node_name(node)}{PART}{part}" if part else node_name(node) for node in chain]
    return [
        helper.make_node("MatMul", [product.input[0], f"{stem}:kernel"], [f"{stem}:product"], names[0]),
        helper.make_node("Add", [f"{stem}:product", f"{stem}:bias"], [f"{stem}:flat"], names[1]),
        helper.make_node("Reshape", [f"{stem}:flat", f"{stem}:shape"], [f"{stem}:heads"], names[2]),
        helper.make_node("Transpose", [f"{stem}:heads"], last.output, names[3], perm=[0, 2, 1, 3]),
    ]


def with_plain_attention(graph: Graph, apart: Container[str] = ()) -> Graph:
    if not attention_products(graph):
        return graph
    graph = without_empty_masks(with_separate_projections(graph, apart))
    wiring, weights, nodes = Wiring(editable(graph)), dict(graph.weights), []
    booleans = {t.name: t for t in graph.skeleton.graph.initializer if t.data_type == onnx.TensorProto.BOOL}
    is_open = bool(open_axes(graph))
    for node in wiring.nodes:
        nodes.append(node)
        if is_kept(node):
            continue
        if source := _swapped(wiring, node):
            order = [0, 1, 2, 3]
            if earlier := wiring.writer(source, "Transpose"):
                source, order = earlier.input[0], attributes_of(earlier).get("perm", order[::-1])
            order = [*order[:2], order[3], order[2]]
            node.CopyFrom(helper.make_node("Transpose", [source], node.output, node.name, perm=order))
        elif is_scoring(wiring, node):
            nodes += _scaling_after(wiring, node, weights)
        elif kind_of(node) == "Where" and not is_open:
            node.input[0] = _mask_of_keys(wiring, node, booleans) or node.input[0]
    return with_gelus_halved_last(graph.rewritten(nodes, weights))


def without_empty_masks(graph: Graph) -> Graph:
    """Leaves out masks that are all zeros, which transformers exports even for a model of pictures."""
    wiring, masked = Wiring(editable(graph)), {}
    varying = {value.name for value in graph.skeleton.graph.input}
    for node in wiring.nodes:
        if varying.intersection(reads(node)) or node.op_type.startswith(
            ("Random", "Bernoulli", "Multinomial")
        ):
            varying.update(node.output)
        total = wiring.writer(node.input[0], "Add") if kind_of(node) == "Softmax" else None
        if (
            total
            and total.input[1] not in varying
            and wiring.sizes(total.input[0]) == wiring.sizes(total.output[0]) != ()
        ):
            masked[node.output[0]] = node, total
    masks = _values_of(graph, {total.input[1] for _, total in masked.values()})
    for node, total in masked.values():
        if total.input[1] in masks and not masks[total.input[1]].any():
            node.input[0] = total.input[0]
    return graph.rewritten(wiring.nodes, graph.weights)


def _values_of(graph: Graph, names: set[str]) -> Mapping[str, Array]:
    """Returns the values of tensors that depend on no input, as far as the host can compute them."""
    if not (computed := sorted(names.difference(graph.weights))):
        return graph.weights
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in computed]
    part = graph.with_ports([], outputs).rewritten(graph.skeleton.graph.node, graph.weights)
    try:
        return {**graph.weights, **evaluate(part, {})[0]}
    except ProbeError:
        return graph.weights


def _mask_of_keys(
    wiring: Wiring, choice: onnx.NodeProto, booleans: dict[str, onnx.TensorProto]
) -> str | None:
    """Returns the one row that a mask repeats for every query, which the fused kernel reads more quickly."""
    both, mask = wiring.writer(choice.input[0], "And"), choice.output[0]
    if not both or both.input[0] not in booleans or not numpy_helper.to_array(booleans[both.input[0]]).all():
        return None
    readers = [wiring.nodes[index] for index in wiring.readers[mask]]
    is_only_added = mask not in wiring.outputs and all(
        kind_of(node) == "Add"
        and node.input[0] != mask
        and wiring.sizes(node.input[0]) == wiring.sizes(node.output[0]) != ()
        for node in readers
    )
    return both.input[1] if is_only_added else None


def _scaling_after(
    wiring: Wiring, product: onnx.NodeProto, weights: dict[str, Array]
) -> list[onnx.NodeProto]:
    """Makes the product read its inputs unscaled, and returns the node that then scales its output."""
    factor, name = 1.0, ""
    for position, tensor in enumerate(product.input):
        scaling = wiring.writer(tensor, "Mul") if wiring.only_reader(tensor) else None
        if not scaling or is_kept(scaling) or wiring.sizes(scaling.input[0]) != wiring.sizes(tensor):
            continue
        if scaling.input[1] in weights and weights[scaling.input[1]].size == 1:
            factor, name = factor * weights[scaling.input[1]].item(), node_name(scaling)
            product.input[position] = scaling.input[0]
    if not name:
        return []
    scores, raw = product.output[0], f"{product.output[0]}:unscaled"
    product.output[0], weights[f"{raw}:factor"] = raw, np.array(factor, np.float32)
    return [helper.make_node("Mul", [raw, f"{raw}:factor"], [scores], name)]


def _swapped(wiring: Wiring, last: onnx.NodeProto) -> str | None:
    """Returns the tensor whose last two axes a Reshape, a Transpose and this Reshape only swap."""
    middle = wiring.writer(last.input[0], "Transpose") if kind_of(last) == "Reshape" else None
    first = wiring.writer(middle.input[0], "Reshape") if middle else None
    if not (middle and first) or attributes_of(middle).get("perm") != [0, 2, 1]:
        return None
    before, flat, after = map(wiring.sizes, (first.input[0], first.output[0], last.output[0]))
    is_swap = len(before) == 4 and all(before) and after == (*before[:2], before[3], before[2])
    return first.input[0] if is_swap and flat[1:] == before[2:] else None
