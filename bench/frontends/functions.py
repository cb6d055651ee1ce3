"""Packs the user's functions for a device, which has neither bench nor their file, and an older Python.

A function of the user's goes as its source, with the values that it uses as they are now. A library's goes by
its name. Nothing else of the file is sent, so its imports and its other code do not matter there.
bench/agent/applications/code.py reads what this writes.
"""

import ast
import dataclasses
import dis
import functools
import inspect
import re
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bench.agent.applications.values import NotPlain, Packer
from bench.agent.wire import Fields
from bench.core.errors import BenchError
from bench.frontends.function_sources import codes_in, definition_of, source_of
from bench.frontends.torch.naming import is_module

_LIBRARIES = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"), "<frozen")
_NO_MEMBERS = re.compile(
    "__(dict|weakref|module|doc|annotations|match_args|dataclass_.*|static_attributes)__"
)
Call = tuple[Any, list[Any], Mapping[str, Any]]
# How to make each of these types again: what to call, with its arguments and keywords.
_CALLS: dict[Any, Callable[[Any], Call]] = {
    functools.partial: lambda own: (functools.partial, [own.func, *own.args], own.keywords),
    MethodType: lambda own: (functools.partial, [own.__func__, own.__self__], {}),
    staticmethod: lambda own: (staticmethod, [own.__func__], {}),
    classmethod: lambda own: (classmethod, [own.__func__], {}),
    property: lambda own: (property, [own.fget, own.fset], {}),
    np.dtype: lambda own: (np.dtype, [own.str], {}),
    PurePath: lambda own: (Path, [str(own)], {}),
    re.Pattern: lambda own: (re.compile, [own.pattern, int(own.flags)], {}),
    slice | range: lambda own: (type(own), [own.start, own.stop, own.step], {}),
    set | frozenset: lambda own: (type(own), [sorted(own, key=repr)], {}),
    complex: lambda own: (complex, [own.real, own.imag], {}),
    deque: lambda own: (deque, [list(own), own.maxlen], {}),
    defaultdict: lambda own: (defaultdict, [own.default_factory, dict(own)], {}),
    OrderedDict: lambda own: (OrderedDict, [dict(own)], {}),
    SimpleNamespace: lambda own: (SimpleNamespace, [], vars(own)),
    np.random.RandomState: lambda own: (_random_state, [own.get_state()], {}),
}


def _random_state(state: Any) -> Any:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


class _Unsendable(Exception):
    """The message says what a value is, and the remedy. `names` lead to the value from the stage."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.names: list[str] = []


class CodePacker(Packer):
    """Packs the functions of one pipeline. What two of them share here, they share on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: list[Any] = []
        self._numbers: dict[int, tuple[int, object]] = {}  # by id, with the object to keep that id taken
        self._modules: dict[int, ModuleType] = {}  # those that the functions use, by id
        self._attributes: set[str] = set()  # the names that the functions take from anything
        self._sent: set[tuple[int, str]] = set()
        self._cells: dict[int, bool] = {}  # whether each variable of a closure is assigned to
        self._globals: list[Any] = []

    def stage_of(self, name: str, function: Any) -> Fields:
        self._globals, submodules = [], list[str]()
        try:
            packed = self.pack(function)
            while self._add_attributes(submodules):
                pass
        except _Unsendable as problem:
            what = f"it uses `{problem.names[0]}`, which is" if problem.names else "it is"
            raise BenchError(f'the stage "{name}" cannot be sent to a device, as {what} {problem}.') from None
        except RecursionError:
            raise BenchError(
                f'the stage "{name}" uses a list or a dict that holds itself. Undo that.'
            ) from None
        return {
            "function": packed,
            "globals": self._globals,
            "submodules": submodules,
            **_signature(function),
        }

    def pack(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return super().pack(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if is_module(value):
            raise _Unsendable("a PyTorch module. Make that a stage of its own")
        if callable(value) and (named := _as_an_import(value)):
            return named
        if id(value) not in self._numbers:
            number = self._reserve(value)
            self.objects[number] = self._object(value)
        elif isinstance(value, list | dict) and self.objects[self._numbers[id(value)][0]] is None:
            raise RecursionError
        return ["object", self._numbers[id(value)][0]]

    def _reserve(self, value: object) -> int:
        self._numbers[id(value)] = len(self.objects), value
        self.objects.append(None)
        return len(self.objects) - 1

    def _object(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType):
            return ["function", self._function(value)]
        if isinstance(value, type):
            return self._class(value)
        if hasattr(value, "cache_parameters"):  # from functools.lru_cache
            cache = self._call(functools.lru_cache, [], value.cache_parameters())
            return ["value", ["call", cache, [self.pack(value.__wrapped__)], {}]]
        for kind, call in _CALLS.items():
            if isinstance(value, kind):
                return ["value", self._call(*call(value))]
        if isinstance(value, np.ndarray | np.generic | float | bytes | tuple | list | dict):
            try:
                return ["value", super().pack(value)]
            except NotPlain as kind:
                raise _Unsendable(f"an {kind}. Use an array of numbers") from None
        if not _as_an_import(type(value)) and _is_own(type(value)) and hasattr(value, "__dict__"):
            return ["instance", {"class": self.pack(type(value)), "attributes": self._each(vars(value))}]
        remedy = "Convert it with .numpy()" if hasattr(value, "numpy") else "Create it inside the function"
        raise _Unsendable(f"a {type(value).__name__}. {remedy}, or use arrays, numbers and texts")

    def _call(self, function: Any, arguments: list[Any], keywords: Mapping[str, Any]) -> list[Any]:
        return ["call", self.pack(function), list(map(self.pack, arguments)), self._each(keywords)]

    def _each(self, named: Mapping[str, Any]) -> Fields:
        packed = {}
        for name, value in named.items():
            try:
                packed[name] = self.pack(value)
            except _Unsendable as problem:
                problem.names += [] if name.startswith("__") else [name]
                raise
        return packed

    def _class(self, kind: Any) -> list[Any]:
        if hasattr(kind, "_fields"):
            made = self._call(
                _named_tuple, [kind.__name__, kind._fields, list(kind._field_defaults.values())], {}
            )
            return ["value", made]
        if type(kind) is not type or not _is_own(kind):
            raise _Unsendable(f"the class {kind.__name__}. Use a plain class, or plain constants")
        members = {name: own for name, own in vars(kind).items() if not _NO_MEMBERS.fullmatch(name)}
        members.pop("__firstlineno__", None)
        if dataclasses.is_dataclass(kind):  # the methods that it generates have no source
            members = {name: own for name, own in members.items() if not _is_generated(own)}
            members.setdefault("__init__", _initializer(kind))
        bases = list(map(self.pack, kind.__bases__))
        return ["class", {"name": kind.__name__, "bases": bases, "members": self._each(members)}]

    def _module(self, module: ModuleType) -> list[Any]:
        if module.__name__.partition(".")[0] == "bench":
            raise _Unsendable("bench itself, which a device does not have. Use it only outside the stages")
        self._modules[id(module)] = module
        return self._namespace(vars(module)) if _is_own(module) else ["import", module.__name__, []]

    def _namespace(self, names: Fields) -> list[Any]:
        if id(names) not in self._numbers:
            self.objects[self._reserve(names)] = ["module", "stages"]
        return ["object", self._numbers[id(names)][0]]

    def _add_global(self, names: Fields, name: str) -> bool:
        if name not in names or (id(names), name) in self._sent:
            return False
        self._sent.add((id(names), name))
        packed = self._each({name: names[name]})[name]
        self._globals.append([self._namespace(names), name, packed])
        return True

    def _add_attributes(self, submodules: list[str]) -> bool:
        """Adds what the functions may take from a module, and returns whether there was anything new."""
        before = len(self._sent), len(self._modules)
        for module in list(self._modules.values()):
            for name in sorted(self._attributes & vars(module).keys()):
                part = vars(module)[name]
                if _is_own(module):
                    self._add_global(vars(module), name)
                elif isinstance(part, ModuleType) and part.__name__ == f"{module.__name__}.{name}":
                    submodules += [] if id(part) in self._modules else [part.__name__]
                    self._modules[id(part)] = part
        return before != (len(self._sent), len(self._modules))

    def _function(self, function: FunctionType) -> Fields:
        code = function.__code__
        if not (definition := definition_of(code)):
            raise _Unsendable("a function whose source cannot be read. Write it with def, in a .py file")
        closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        assigned = {
            name for node in ast.walk(definition) if isinstance(node, ast.Nonlocal) for name in node.names
        }
        for name, cell in closure.items():
            if id(cell) in self._cells and (self._cells[id(cell)] or name in assigned):
                raise _Unsendable(f"one of two functions that share `nonlocal {name}`. Keep that in a dict")
            self._cells[id(cell)] = name in assigned
        source, lines = source_of(definition, list(closure))
        for inner in codes_in(compile(source, "<stage>", "exec")):
            self._attributes.update(name for name in inner.co_names if not name.startswith("__"))
            for step in dis.get_instructions(inner):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self._add_global(function.__globals__, step.argval)
        values = self._each({name: _content_of(cell) for name, cell in closure.items()})
        own = {name: getattr(function, name) for name in ("__name__", "__defaults__", "__kwdefaults__")}
        own |= {name: value for name, value in vars(function).items() if not name.startswith("__")}
        return {
            "source": source,
            "file": Path(code.co_filename).name,
            "lines": lines,
            "module": self._namespace(function.__globals__),
            "closure": list(values.values()),
            "attributes": self._each(own),
        }

    @property
    def identity(self) -> list[Any]:
        """What decides how the functions compute. Comments and the places in a file do not."""
        return [
            fields | {"file": "", "lines": []} if kind == "function" else fields
            for kind, fields in self.objects
        ]


def _named_tuple(name: str, fields: Any, defaults: Any) -> Any:
    from collections import namedtuple

    kind: Any = namedtuple(name, fields)  # type: ignore[misc]
    kind.__new__.__defaults__ = tuple(defaults)
    return kind


def _is_generated(member: Any) -> bool:
    code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
    return bool(code and (code.co_filename.startswith("<") or "dataclasses" in code.co_filename))


def _initializer(kind: Any) -> Any:
    """Returns a dataclass's __init__ in a form that has a source, since Python 3.6 has no dataclasses."""
    fields = dataclasses.fields(kind)
    names = [own.name for own in fields if own.init]
    makers = {own.name: own.default_factory for own in fields if callable(own.default_factory)}

    def initialize(self: Any, *values: Any, **named: Any) -> None:
        vars(self).update({name: make() for name, make in makers.items()})
        vars(self).update({names[place]: value for place, value in enumerate(values)}, **named)
        getattr(self, "__post_init__", lambda: None)()

    return initialize


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable was never set
        return None


def _is_own(thing: Any) -> bool:
    """Returns whether a module, a class or a function is the user's, rather than an installed library's."""
    if isinstance(thing, FunctionType):
        file = thing.__code__.co_filename
        if str(thing.__globals__.get("__name__")).startswith("bench."):
            return file == __file__  # the few helpers here are sent as the user's functions are
    else:
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
        if module is None or module.__name__ == "__main__":
            return True
        file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "<frozen")
        if not (file.endswith(".py") or Path(file).is_dir()):
            return False
    return not any(place in file for place in _LIBRARIES)


def _as_an_import(value: Any) -> list[Any] | None:
    """Returns the shortest name by which a library gives a function or a class."""
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or (isinstance(value, FunctionType | type) and _is_own(value)):
        return None
    home = str(getattr(value, "__module__", None) or "").split(".")
    likely = [".".join(home[:depth]) for depth in range(1, len(home) + 1)]
    for key in (*likely, *sorted(sys.modules, key=lambda key: (key.startswith("_"), key.count("."), key))):
        module = sys.modules.get(key)
        if isinstance(module, ModuleType) and vars(module).get(name) is value and not _is_own(module):
            if key.partition(".")[0] == "bench":
                raise _Unsendable("a part of bench, which a device does not have. Use it outside the stages")
            return ["import", key, [name]]
    return None


def _signature(function: Any) -> Fields:
    """Returns the parameters that need a value. One with a default keeps it, unless there are no others."""
    try:
        every = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # some functions in C do not say
        return {"parameters": [], "keywords": [], "takes_more": True}
    named = [own for own in every if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    takes_more = any(own.kind is own.VAR_POSITIONAL for own in every)
    needed = [own for own in named if own.default is own.empty] or ([] if takes_more else named[:1])
    return {
        "parameters": [own.name for own in needed if own.kind is not own.KEYWORD_ONLY],
        "keywords": [own.name for own in needed if own.kind is own.KEYWORD_ONLY],
        "takes_more": takes_more,
    }
