"""Traces a module with open sizes, and finds the sizes at which its code would have gone another way.

`torch.export` follows one path through the code, and notes each test of a size as a guard. Most guards are
harmless, such as that of a tensor's being contiguous, so one that fails is only a reason to try that size.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from bench.core.sizes import Range
from bench.frontends.ranges import Axes, Ranges, Sizes
from bench.frontends.torch.network import Network, Tensors

_MOST_SIZES = 2048  # of one range, at which each guard is worked out
_DIAGONAL_STEPS = 16
_FUNCTIONS = dict(SYMPY_INTERP)


@contextmanager
def following(
    root: nn.Module, before_a_move: Callable[[str], None] = lambda layer: None
) -> Iterator[list[str]]:
    """Gives the submodules that are running, innermost last. They stay listed if one raises an error."""
    running = [""]

    def enter(path: str, *rest: object) -> None:
        before_a_move(running[-1])
        running.append(path)

    def leave(*rest: object) -> None:
        before_a_move(running.pop())

    with ExitStack() as hooks:
        for path, module in root.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield running


@dataclass(frozen=True)
class Guard:
    layer: str
    text: str  # in the user's names for the sizes
    broken_at: list[Sizes]  # the cheapest first
    edges: list[Sizes]  # the cheapest of them that are next to a size at which it holds

    @property
    def worth_trying(self) -> list[Sizes]:
        """Two paths may agree at one size by luck, and a third path may start where this one ends."""
        return [*self.broken_at[:2], *(sizes for sizes in self.edges if sizes not in self.broken_at[:2])]


class Tracing:
    """Watches one export of `network`, which must be given `dynamic_shapes`."""

    def __init__(self, network: Network, axes: Axes, ranges: Ranges) -> None:
        self._ports, self._axes, self._ranges = network.ports, axes, ranges
        self._environment: Any = None
        self._names: dict[str, str] = {}  # the range behind each of PyTorch's symbols
        self._layers: dict[Any, str] = {}  # the layer that made each guard
        self.dynamic_shapes = {
            name: dict.fromkeys(axes[name], torch.export.Dim.AUTO) or None for name in network.ports
        }
        noting = network.call_noting and partial(self._call, network.call_noting)
        self.network = replace(network, call=partial(self._call, network.call), call_noting=noting)

    def guards(self) -> list[Guard]:
        """Returns the guards that fail somewhere in the ranges, with the one that fails most often first."""
        self._note("")
        points, found = _points(self._ranges), []
        for test, layer in self._layers.items():
            if not {str(symbol) for symbol in test.free_symbols} <= self._names.keys():
                continue  # it is about the data, which the graph still sees
            text = PythonPrinter().doprint(test)
            holds = partial(self._holds, compile(text, "<guard>", "eval"))
            if broken := [point for point in points if not holds(point)]:
                edges = (point for point in broken if any(map(holds, _neighbours(point, self._ranges))))
                for symbol in sorted(self._names, key=len, reverse=True):
                    text = text.replace(symbol, self._names[symbol])
                found.append(Guard(layer, text, broken, list(islice(edges, 2))))
        return sorted(found, key=lambda guard: -len(guard.broken_at))

    def _call(self, call: Callable[..., object], module: nn.Module, inputs: Tensors, *rest: object) -> object:
        if not self._tie(inputs):
            return call(module, inputs, *rest)
        with following(module, self._note):
            return call(module, inputs, *rest)

    def _tie(self, inputs: Mapping[str, Tensor]) -> bool:
        """Tells PyTorch which axes have one size. Returns whether this is an export and not a plain run."""
        firsts: dict[int | str, Any] = {}
        for name, tensor in inputs.items():
            for axis, own in self._axes[name].items():
                size: Any = tensor.shape[axis]
                if isinstance(size, torch.SymInt):
                    if size.node.shape_env is not self._environment:
                        self._environment, self._names, self._layers = size.node.shape_env, {}, {}
                    self._names[str(size.node._expr)] = own
                    torch._check(firsts.setdefault(self._ports[name].shape[axis], size) == size)
        return bool(firsts)

    def _note(self, layer: str) -> None:
        if environment := self._environment:
            deferred = (one for some in environment.deferred_runtime_asserts.values() for one in some)
            tests = [guard.expr for guard in (*environment.guards, *deferred)]
            # The ONNX exporter keeps no guard of a test that has narrowed a symbol's bounds.
            for symbol, bounds in environment.var_to_range.items():
                if bounds.is_singleton():
                    tests.append(sympy.Eq(symbol, bounds.lower, evaluate=False))
                else:
                    tests += [symbol >= bounds.lower] if isinstance(bounds.lower, sympy.Integer) else []
                    tests += [symbol <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
            for test in tests:
                self._layers.setdefault(test, layer)

    def _holds(self, code: Any, sizes: Sizes) -> bool:
        """The code is PyTorch's own spelling of an expression, which it evaluates in this way too."""
        try:
            return bool(eval(code, _FUNCTIONS, {symbol: sizes[name] for symbol, name in self._names.items()}))
        except (ArithmeticError, ValueError, NameError):
            return False


def _neighbours(point: Sizes, ranges: Ranges) -> Iterator[Sizes]:
    for name, own in ranges.items():
        sizes = (point[name] - 1, point[name] + 1)
        yield from (point | {name: size} for size in sizes if own.least <= size <= own.most)


def _points(ranges: Ranges) -> list[Sizes]:
    """Returns every size of each range with the others at their least, and some sizes of all together."""
    least = {name: own.least for name, own in ranges.items()}
    points = [least | {name: size} for name, own in ranges.items() for size in _sizes_in(own)]
    for step in range(1, _DIAGONAL_STEPS + 1):
        points.append({n: r.least + (r.most - r.least) * step // _DIAGONAL_STEPS for n, r in ranges.items()})
    distinct = {tuple(point.values()): point for point in points}
    return [distinct[sizes] for sizes in sorted(distinct, key=math.prod)]


def _sizes_in(own: Range) -> list[int]:
    step = (own.most - own.least) // _MOST_SIZES | 1  # an odd step meets every remainder of a stride
    return [*range(own.least, own.most, step), own.most]
