"""Finds the GELUs of a graph, and writes them in the forms that runtimes fuse."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Graph, node_name
from bench.precision.half import is_kept
from bench.precision.wiring import PART, Wiring, kind_of

_CONSTANTS = {"half": 0.5, "one": 1.0, "cubic": 0.044715, "slope": math.sqrt(2 / math.pi)}


@dataclass(frozen=True)
class Gelu:
    """The product of `values`, `half` and `gate`, where the gate is 1 plus an Erf or a Tanh."""

    values: str
    half: str
    gate: str
    curve: onnx.NodeProto  # the Erf or the Tanh
    inner: onnx.NodeProto  # the first of the two multiplications


def gelu_ending_in(wiring: Wiring, last: onnx.NodeProto) -> Gelu | None:
    """Exporters multiply the three factors in any order."""
    for outer, product in _both_ways(last, "Mul"):
        inner = wiring.writer(product, "Mul") if wiring.only_reader(product) else None
        factors = [outer, *inner.input] if inner else []
        halves = [name for name in factors if _equals(wiring, name, 0.5)]
        gates = [(name, curve) for name in factors if (curve := _curve_in(wiring, name))]
        if inner and len(halves) == len(gates) == 1:
            (gate, curve), (half,) = gates[0], halves
            return Gelu(next(name for name in factors if name not in (half, gate)), half, gate, curve, inner)
    return None


def with_gelus_halved_last(graph: Graph) -> Graph:
    """TensorRT fuses an exact GELU only in this order."""
    wiring, nodes = Wiring(graph), []
    for node in wiring.nodes:
        gelu = gelu_ending_in(wiring, node)
        if gelu and _is_free_and_exact(wiring, gelu, node) and gelu.half not in node.input:
            whole = f"{gelu.inner.output[0]}:x"
            nodes += [
                helper.make_node("Mul", [gelu.values, gelu.gate], [whole], gelu.inner.name),
                helper.make_node("Mul", [whole, gelu.half], node.output, node.name),
            ]
        else:
            nodes.append(node)
    return graph.rewritten(nodes, graph.weights)


def with_tanh_gelus(graph: Graph, apart: Container[str] = ()) -> Graph:
    """Replaces each exact GELU by the usual approximation, which is never off by more than 0.0005.

    TensorRT computes that inside the product before it, at almost no cost.
    """
    if not any(node.op_type in ("Erf", "Gelu") for node in graph.skeleton.graph.node):
        return graph
    wiring, nodes = Wiring(graph), []
    for node in wiring.nodes:
        gelu = gelu_ending_in(wiring, node)
        if gelu and _is_free_and_exact(wiring, gelu, node) and _gates_itself(wiring, gelu):
            nodes += _approximation(gelu.values, node)
        elif kind_of(node) == "Gelu" and not is_kept(node):
            nodes += _approximation(node.input[0], node)
        else:
            nodes.append(node)
    constants = {f"gelu:{name}": np.array(value, np.float32) for name, value in _CONSTANTS.items()}
    return graph.rewritten(nodes, {**graph.weights, **constants})


def _approximation(x: str, last: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns 0.5x × (tanh(slope x × (cubic x² + 1)) + 1). TensorRT knows it only in a few such orders."""
    nodes: list[onnx.NodeProto] = []

    def add(kind: str, *inputs: str) -> str:
        part = f"{PART}{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [last.output[0] + part], node_name(last) + part))
        return last.output[0] + part

    growth = add("Add", add("Mul", add("Mul", x, "gelu:cubic"), x), "gelu:one")
    gate = add("Add", add("Tanh", add("Mul", add("Mul", x, "gelu:slope"), growth)), "gelu:one")
    halved = add("Mul", x, "gelu:half")
    return [*nodes, helper.make_node("Mul", [halved, gate], last.output, node_name(last))]


def _is_free_and_exact(wiring: Wiring, gelu: Gelu, last: onnx.NodeProto) -> bool:
    nodes = (gelu.curve, wiring.nodes[wiring.writers[gelu.gate]], gelu.inner, last)
    return gelu.curve.op_type == "Erf" and not any(map(is_kept, nodes))


def _gates_itself(wiring: Wiring, gelu: Gelu) -> bool:
    """Returns whether the Erf reads the GELU's own values divided by the root of 2."""
    scaling = wiring.writer(gelu.curve.input[0], "Div", "Mul")
    if not scaling or is_kept(scaling):
        return False
    if scaling.op_type == "Div":
        return scaling.input[0] == gelu.values and _equals(wiring, scaling.input[1], math.sqrt(2))
    pairs = _both_ways(scaling, "Mul")
    return any(values == gelu.values and _equals(wiring, by, math.sqrt(0.5)) for values, by in pairs)


def _curve_in(wiring: Wiring, gate: str) -> onnx.NodeProto | None:
    for curve, one in _both_ways(wiring.writer(gate, "Add"), "Add"):
        if _equals(wiring, one, 1):
            return wiring.writer(curve, "Erf", "Tanh")
    return None


def _both_ways(node: onnx.NodeProto | None, kind: str) -> Iterator[tuple[str, str]]:
    if node and kind_of(node) == kind:
        first, second = node.input
        yield from ((first, second), (second, first))


def _equals(wiring: Wiring, name: str, number: float) -> bool:
    """A constant with axes could add some to the result, so only a scalar counts."""
    constant = wiring.weights.get(name)
    return constant is not None and not constant.ndim and math.isclose(constant, number, rel_tol=1e-4)
