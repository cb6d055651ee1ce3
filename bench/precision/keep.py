"""Marks the nodes that must stay in fp32."""

from collections.abc import Container

import onnx

from bench.core.graph import Graph, node_name
from bench.precision.wiring import editable

_MARK = "bench: keep in fp32"  # it is in the graph, so it is part of the graph's hash


def keep(node: onnx.NodeProto) -> None:
    node.doc_string = _MARK


def is_kept(node: onnx.NodeProto) -> bool:
    return node.doc_string == _MARK


def with_kept(graph: Graph, names: Container[str]) -> Graph:
    marked = editable(graph)
    for node in marked.skeleton.graph.node:
        if node_name(node) in names:
            keep(node)
    return marked


def kept_tensors(graph: Graph) -> list[str]:
    return [name for node in graph.skeleton.graph.node if is_kept(node) for name in node.output]
