"""Rewrites that change how a network is computed for `--rewrite`. All but `gelu` are exact."""

from collections.abc import Callable, Container, Iterable

from bench.core.graph import Graph
from bench.precision.rewrites.attention import with_plain_attention
from bench.precision.rewrites.convolutions import with_early_strides, with_merged_branches
from bench.precision.rewrites.gelu import with_tanh_gelus
from bench.precision.rewrites.linear import with_flat_positions
from bench.precision.rewrites.resizes import with_folded_resizes
from bench.precision.rewrites.shortcuts import with_merged_shortcuts
from bench.precision.wiring import editable

PASSES: dict[str, Callable[[Graph, Container[str]], Graph]] = {
    "attention": with_plain_attention,
    "branches": with_merged_branches,
    "gelu": with_tanh_gelus,
    "linear": with_flat_positions,
    "resizes": with_folded_resizes,
    "strides": lambda graph, apart: with_early_strides(graph),
    "shortcuts": with_merged_shortcuts,  # after `strides`, which takes the stride off a shortcut
}


def rewritten(graph: Graph, names: Iterable[str], apart: Container[str] = ()) -> Graph:
    """Applies the rewrites to a folded fp32 graph. The nodes in `apart` are neither merged nor split."""
    for name in sorted(names, key=list(PASSES).index):
        graph = PASSES[name](graph, apart)
    return graph


def effective_rewrites(graph: Graph) -> list[str]:
    graph = editable(graph)  # without its unused nodes, which only some rewrites would drop
    nodes = list(graph.skeleton.graph.node)
    return [name for name, rewrite in PASSES.items() if list(rewrite(graph, ()).skeleton.graph.node) != nodes]
