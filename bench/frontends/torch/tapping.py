"""Runs a module while noting the tensors that pass between its submodules.

The export and the reference both run through `Tapped`, so a tensor has the same name on both sides.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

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
            yield from tensors_in(
                part, f"{name}_{key}" if name else str(key), in_objects, (*above, id(value))
            )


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
            if (first := (self._earlier or {}).get(key)) and first not in taps:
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
            note(stem(path) + f":{index}" * bool(index), path, tensor)

    with ExitStack() as hooks:
        for path, module in root.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(before, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(after, path)))
        yield
