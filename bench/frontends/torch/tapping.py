"""Names the tensors that pass between a module's submodules, in PyTorch and in its exported graph.

The export and the reference both run through `Tapped`, so a tensor has the same name on both sides.
A node is called LAYER/OPERATOR. The graph's outputs are the network's own, followed by its taps.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from bench.core.graph import Graph, all_nodes, downstream, live_nodes, reads
from bench.frontends.base import with_tensor_names
from bench.frontends.torch.network import Network, Note

MARK = "@"  # starts the name of a tap, which therefore differs from every output's name


def tensors_in(
    value: object, name: str = "", in_objects: bool = False, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors inside nested tuples, mappings and dataclasses, each with the keys that lead to it.

    With `in_objects`, it also looks in the attributes of any other object, such as a distribution.
    """
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in above:
        for key, part in _parts_of(value, in_objects):
            path = f"{name}_{key}" if name else str(key)
            yield from tensors_in(part, path, in_objects, (*above, id(value)))


def _parts_of(value: Any, in_objects: bool) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, type | nn.Module | ModuleType) or not (in_objects or is_dataclass(value)):
        return ()
    if isinstance(value, Iterator) or (isinstance(value, Set) and any(tensors_in(list(value)))):
        raise TypeError(
            f"it returns a {type(value).__name__}, but its outputs must be in a tuple, list, dict or object"
        )
    if isinstance(value, ValuesView):
        return enumerate(value)
    state = object.__getstate__(value)  # the attributes, paired with the slots if it has any
    tables: Any = state if isinstance(state, tuple) else (state,)
    return [pair for table in tables if table for pair in table.items()]


class Tapped(nn.Module):
    """Returns the network's outputs by name, and then the taps in the order in which they were computed."""

    def __init__(
        self,
        network: Network,
        wanted: Collection[str] = (),
        earlier: Mapping[str, str] | None = None,
        copies_outputs: bool = True,
    ) -> None:
        """It keeps the taps in `wanted`.

        Given the `origins` of an earlier run, it also keeps each tensor that is new here or was new there.
        """
        super().__init__()
        self.net, self.training = network.module, False
        self._network, self._wanted = network, frozenset(wanted)
        self._earlier, self._copies_outputs = earlier, copies_outputs
        # These are functions, since the exporter undoes changes to a module's attributes.
        layers, origins, distinct = dict[str, str](), dict[str, str](), set[str]()
        self.origins: Callable[[], dict[str, str]] = lambda: origins  # the first tap of each tap's tensor
        self.distinct: Callable[[], set[str]] = lambda: distinct  # the taps that were new in the earlier run
        self.layers: Callable[[], dict[str, str]] = lambda: layers

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        network, taps = self._network, dict[str, Tensor]()
        seen = {(id(tensor), tensor._version): ("", tensor) for tensor in tensors}

        def note(name: str, layer: str, tensor: Tensor) -> None:
            if not tensor.is_floating_point() or tensor.is_nested:
                return
            key = MARK + name
            self.origins()[key] = seen.setdefault((id(tensor), tensor._version), (key, tensor))[0]
            # The first tap of that tensor may be in a module that this run does not call.
            first = self._earlier.get(key) if self._earlier else None
            if first and first not in taps:
                self.distinct().add(key)
            is_new = self._earlier is not None and self.origins()[key] == key
            if is_new or key in self.distinct() or key in self._wanted:
                taps[key] = tensor.clone()  # a later layer may work in place
                self.layers()[key] = layer

        self.layers().clear()
        inputs = dict(zip(network.ports, tensors, strict=True))
        if network.call_noting:
            result = network.call_noting(self.net, inputs, note)
        elif self._wanted or self._earlier is not None:
            with _hooked(self.net, note):
                result = network.call(self.net, inputs)
        else:
            result = network.call(self.net, inputs)
        outputs: dict[str, Tensor] = {}
        for name, tensor in tensors_in(result, in_objects=True):
            outputs[_output_name(name, inputs, outputs)] = tensor.clone() if self._copies_outputs else tensor
        ordered = dict.fromkeys(outputs, "") | self.layers()
        self.layers().clear()
        self.layers().update(ordered)
        return outputs | taps


def _output_name(name: str, inputs: Collection[str], taken: Collection[str]) -> str:
    is_usable = name[:1].isalpha() and name not in inputs
    name = name if is_usable else f"output_{name}".rstrip("_")
    while name in taken:  # {"a_b": x, "a": {"b": y}} has the same name twice
        name += "_"
    return name


@contextmanager
def _hooked(root: nn.Module, note: Note) -> Iterator[None]:
    """Notes each submodule's outputs, and its inputs, which the module that called it computed."""
    calls, callers = Counter[str](), [""]

    def stem(path: str) -> str:
        return path if calls[path] == 1 else f"{path}#{calls[path]}"

    def before(path: str, module: nn.Module, arguments: Any, keywords: Any) -> None:
        calls[path] += 1
        for index, (_, tensor) in enumerate(tensors_in((arguments, keywords))):
            note(f"{stem(path)}:input{index or ''}", callers[-1], tensor)
        callers.append(path)

    def after(path: str, module: nn.Module, arguments: Any, result: object) -> None:
        callers.pop()
        for index, (_, tensor) in enumerate(tensors_in(result)):
            note(_indexed(stem(path), index), path, tensor)

    with ExitStack() as hooks:
        for path, module in root.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(before, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(after, path)))
        yield


def _indexed(name: str, index: int) -> str:
    return f"{name}:{index}" if index else name


def layer_of(node: onnx.NodeProto) -> str:
    return node.name.rpartition("/")[0]


def taps_of(graph: Graph) -> dict[str, str]:
    """Returns the name that the module's side gives each tap, by the graph's name for it."""
    return {value.name: value.doc_string for value in graph.skeleton.graph.output if value.doc_string}


def labelled(graph: Graph, layers: Mapping[str, str], distinct: Collection[str], root: str) -> Graph:
    """`layers` gives the module behind each of the graph's outputs and taps, in their order.

    `distinct` has the taps that PyTorch computes anew. Each stays, even if the export made it a mere copy.
    """
    source = graph.skeleton.graph
    inputs = [value.name for value in source.input]
    copies = {node.output[0]: node.input[0] for node in source.node if node.op_type == "Identity"}

    def original(name: str) -> str:
        while name in copies:
            name = copies[name]
        return name

    ends = {key: original(value.name) for key, value in zip(layers, source.output, strict=True)}
    outputs = [key for key in ends if not key.startswith(MARK)]
    nodes = [
        _renamed(node, {n: original(n) for n in reads(node)})
        for node in source.node
        if node.op_type != "Identity"
    ]
    nodes, needed = live_nodes(nodes, (ends[key] for key in outputs))
    varying, pending = downstream(nodes, inputs) & needed, dict(enumerate(nodes))
    makers = {name: index for index, node in pending.items() for name in node.output}
    owned: list[tuple[str, onnx.NodeProto]] = []
    keys: dict[str, str] = {}  # the tap or output that each tensor stands for
    latest: dict[str, str] = {}  # the last copy of each tensor
    for key in [*(key for key in ends if key not in outputs and ends[key] in varying), *outputs]:
        tensor = ends[key]
        owned += ((layers[key] or root, node) for node in _take_behind(tensor, pending, makers))
        current = latest.get(tensor, tensor)
        is_free = current not in keys or (key in outputs and keys[current] not in outputs)
        if is_free and (current in makers or current in keys):
            keys[current] = key
        elif key in distinct or key in outputs:
            latest[tensor] = copy = f"{key}:copy"
            owned.append((layers[key] or root, helper.make_node("Identity", [current], [copy])))
            keys[copy] = key
    return _assembled(graph, owned, keys, outputs)


def _take_behind(
    tensor: str, pending: dict[int, onnx.NodeProto], makers: Mapping[str, int]
) -> list[onnx.NodeProto]:
    taken, wanted = {}, [tensor]
    while wanted:
        index = makers.get(wanted.pop(), -1)
        if index in pending:
            taken[index] = node = pending.pop(index)
            wanted += reads(node)
    return [taken[index] for index in sorted(taken)]


def _assembled(
    graph: Graph, owned: list[tuple[str, onnx.NodeProto]], keys: Mapping[str, str], outputs: list[str]
) -> Graph:
    source = graph.skeleton.graph
    taken = {*outputs, *(value.name for value in source.input), *graph.weights}
    taken.update(tensor.name for tensor in source.initializer)
    names = {tensor: key if key[1:] in taken else key.removeprefix(MARK) for tensor, key in keys.items()}
    counts = Counter[str]()
    for layer, node in owned:
        stem = f"{layer}/{node.op_type}"
        counts[stem] += 1
        node.name = stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"
        for index, name in enumerate(node.output):
            if name:
                names.setdefault(name, _indexed(node.name, index))
    taps = [(names[tensor], key) for tensor, key in keys.items() if key not in outputs]
    ports = [onnx.ValueInfoProto(name=name) for name in outputs]
    ports += (onnx.ValueInfoProto(name=name, doc_string=key) for name, key in taps)
    nodes = [_renamed(node, names) for _, node in owned]
    return graph.with_ports(source.input, ports).rewritten(nodes, graph.weights)


def _renamed(original: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    node = with_tensor_names(original, names)
    for inner in all_nodes([node]):
        inner.ClearField("metadata_props")  # the exporter's notes hold this machine's paths
    return node
