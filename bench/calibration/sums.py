"""Leaves out of a range the values that the ReLU after a residual add discards.

The last convolution of a block often has negative values that are several times as large as any that count.
"""

from collections.abc import Mapping

import numpy as np

from bench.core.graph import Array, Graph
from bench.precision.wiring import Wiring, kind_of


def partners_of(graph: Graph) -> dict[str, str]:
    """Returns the other term, for each tensor that is read only as a term of a rectified sum."""
    wiring, partners = Wiring(graph), {}
    for node in wiring.nodes:
        is_rectified = kind_of(node) == "Add" and wiring.activated(node.output[0]) != node.output[0]
        if is_rectified and wiring.sizes(node.input[0]) == wiring.sizes(node.input[1]) != ():
            for name, other in (node.input, node.input[::-1]):
                if wiring.only_reader(name):
                    partners[name] = other
    return partners


def that_count(values: Mapping[str, Array], name: str, partners: Mapping[str, str]) -> Array:
    """Returns a tensor's values, each raised as far as it can be without changing the rectified sum."""
    if name not in partners:
        return values[name]
    return np.asarray(np.maximum(values[name], np.minimum(-values[partners[name]], 0)))
