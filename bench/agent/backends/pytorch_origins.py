"""Divides a program's nodes among the layers of its engine, and says what kind of work each layer does.

Inductor's comments name too many nodes, such as those of an earlier kernel or of the call that a copy is for,
and they lose those that it folds. So a node goes to the first layer that needs it and could have computed it.
"""

import re
from collections import Counter, defaultdict
from typing import Any, Dict, List, Sequence, Set

from ..wire import Fields
from .pytorch_costs import ATTENTION

_PRODUCT = re.compile(
    r"conv(\dd|_transpose|olution)|linear|matmul|(b|add|baddb)?mm($|_activation)|einsum|scaled_dot_product"
)
# ONNX's words for operators. A layer is named after the first of these that it has.
_TYPES = {
    "softmax": "Softmax",
    "layer_norm": "LayerNormalization",
    "group_norm": "GroupNormalization",
    "max_pool": "MaxPool",
    "adaptive_avg_pool": "GlobalAveragePool",
    "avg_pool": "AveragePool",
    "mean": "ReduceMean",
    "upsample": "Resize",
    "embedding": "Gather",
    "batch_norm": "BatchNormalization",
    "cat": "Concat",
    "hardswish": "HardSwish",
    "hardsigmoid": "HardSigmoid",
}
_COPIES = ("contiguous", "reshape", "flatten", "permute", "transpose", "clone")


def _operator(node: Any) -> str:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")
    return "batch_norm" if name.startswith("native_batch_norm") else name  # as --rewrite leaves it


def _is_product(node: Any) -> bool:
    return bool(_PRODUCT.match(_operator(node)))


def _is_view(node: Any) -> bool:
    return getattr(node.target, "is_view", False) or _operator(node) in ("dropout", "getitem")


def type_of(nodes: Sequence[Any]) -> str:
    names = [_operator(node) for node in sorted(nodes, key=_is_view)]
    for start, word in _TYPES.items():
        if any(name.startswith(start) for name in names):
            return word
    if not names or names[0] in _COPIES:
        return "Transpose"
    return "Cast" if names[0] == "to" else names[0].title().replace("_", "")


class Origins:
    def __init__(self, graph: Any) -> None:
        self._nodes: Dict[Any, int] = {}  # the order of those that depend on an input; the rest are folded
        self._by_name: Dict[str, Any] = {}
        counts: Dict[str, int] = Counter()
        for node in graph.nodes:
            if node.op == "call_function":
                # PyTorch 2.11 names its own copy of each node after the operator, and later ones keep ours.
                stem = getattr(node.target, "__name__", "").replace(".", "_").lower()
                self._by_name.setdefault(f"{stem}_{counts[stem]}" if counts[stem] else stem, node)
                counts[stem] += 1
                if any(own.op == "placeholder" or own in self._nodes for own in node.all_input_nodes):
                    self._nodes[node] = len(self._nodes)
            self._by_name[node.name] = node

    def divide(self, layers: Sequence[Fields], comments: Sequence[Sequence[str]]) -> None:
        """Fills in each layer's `nodes`, and its `type` unless it has one, which only a product does."""
        listed = [[self._by_name[name] for name in own if name in self._by_name] for own in comments]
        owners: Dict[Any, int] = {}
        passed: Set[Any] = set()
        for index, layer in enumerate(layers):
            if layer.get("type"):
                owners.update(dict.fromkeys(self._products(layer, listed[index], owners, passed), index))
        mentioned = {node for own in listed for node in own}
        for product, index in list(owners.items()):  # a BatchNorm that no kernel names has been folded
            for user in product.users:
                if _operator(user) == "batch_norm" and user not in mentioned:
                    owners[user] = index
        # No layer before this one can have computed the node.
        earliest: Dict[Any, int] = defaultdict(int)
        for node in self._nodes:
            earliest[node] = max([owners.get(node, 0), *(earliest[own] for own in node.all_input_nodes)])
        done: Set[Any] = set()
        for index, layer in enumerate(layers):
            products = [node for node, owner in owners.items() if owner == index]
            own = [
                node for node in self._behind([*listed[index], *products], done) if earliest[node] <= index
            ]
            done.update(own)
            if not layer.get("type"):
                layer["type"] = type_of(own)
                if any(_is_product(node) and node not in owners for node in own):
                    layer["macs"] = None  # Inductor turns a small product into a plain sum
                if not own and listed[index] and earliest[listed[index][-1]] <= index:
                    layer["type"] = "Add" if _is_product(listed[index][-1]) else type_of(listed[index][-1:])
            # A kernel with no node of its own prepares or finishes the work of one.
            named = [node for node in own if not _is_view(node)] or own or listed[index][-1:]
            layer["nodes"] = [node.name for node in named]

    def _behind(self, nodes: Sequence[Any], done: Set[Any]) -> List[Any]:
        """Returns these nodes and all that they depend on, in order, apart from those that are done."""
        found, pending = set(), list(nodes)
        while pending:
            node = pending.pop()
            if node in self._nodes and node not in done and node not in found:
                found.add(node)
                pending += node.all_input_nodes
        return sorted(found, key=self._nodes.__getitem__)

    def _products(
        self, layer: Fields, listed: List[Any], owners: Dict[Any, int], passed: Set[Any]
    ) -> List[Any]:
        """Returns the products that a layer computes. `passed` gains all the nodes that lead to them."""
        free = [node for node in self._behind(listed, passed) if _is_product(node) and node not in owners]
        if not free:  # a fusion lost every name, so take the next in order
            free = [n for n in self._nodes if _is_product(n) and n not in owners and n not in passed][:1]
        own = free[-1:]
        if own and layer["type"] == ATTENTION and "scaled_dot" not in _operator(own[0]):
            own = free[-2:]
        elif own and _operator(own[0]) == "linear":  # linear layers on the same input may have been merged
            values = own[0].args[0]
            same = [user for user in values.users if _operator(user) == "linear" and user not in owners]
            if (layer.get("macs") or 0) >= sum(map(_linear_macs, same)):
                own = same
        passed.update(self._behind(own, passed))
        return own


def _linear_macs(node: Any) -> float:
    """With a range of sizes, the program does not say how many rows there are."""
    values, result = (getattr(own.meta.get("val"), "shape", [None]) for own in (node.args[0], node))
    macs = 1.0
    for size in (values[-1], *result):
        macs *= size if isinstance(size, int) else float("inf")
    return macs
