"""Rebuilds the user's functions from the source and the values that the host has sent.

bench/frontends/functions.py writes what this reads.
"""

import importlib
import sys
import traceback
import types
from contextlib import suppress
from functools import reduce
from typing import Any, Dict, List

from ..errors import Failure
from ..wire import Arrays, Fields
from .values import Unpacker

MAKER = "__make"  # a function's source defines this, which returns the function and a setter of its closure


class Code(Unpacker):
    """The functions of one application. `objects` has what they may share, or what holds itself."""

    def __init__(self, objects: List[Any], arrays: Arrays) -> None:
        super().__init__(arrays)
        self._objects = objects
        self._made: Dict[int, Any] = {}
        self._places: Dict[
            str, Fields
        ] = {}  # each function's file and lines, by the name it was compiled under

    def function_of(self, stage: Fields) -> Any:
        try:
            function = self.unpack(stage["function"])
            for module, name, value in stage["globals"]:
                setattr(self.unpack(module), name, self.unpack(value))
            for name in stage["submodules"]:
                with suppress(ImportError):  # its library may have moved it, and the stage may not need it
                    importlib.import_module(name)
        except Exception as error:
            raise Failure(f'the stage "{stage["name"]}" cannot be loaded: {self.cause_of(error)}') from None
        return function

    def cause_of(self, error: BaseException) -> str:
        """Returns the first line of an error, with the line of the user's file that led to it."""
        if isinstance(error, Failure):
            return str(error)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame[0] in self._places]
        place = f", at {self._place(frames[-1][0], frames[-1][1])}" if frames else ""
        words = str(error).strip().partition("\n")[0][:300].rstrip(".")
        cause = f"{type(error).__name__}: {words}".rstrip(": ") + place
        if isinstance(error, ImportError):
            return f"{cause}. Install it there, or import it at the top of the file if it is your own."
        return f"{cause}. Correct that line." if place else f"{cause}."

    def _place(self, label: str, line: int) -> str:
        found = self._places[label]
        return f"{found['file']}:{found['lines'][min(line, len(found['lines'])) - 1]}"

    def _unpack_object(self, number: int) -> Any:
        if number not in self._made:
            kind, fields = self._objects[number]
            getattr(self, "_make_" + kind)(number, fields)
        return self._made[number]

    def _unpack_import(self, module: str, names: List[str]) -> Any:
        return reduce(getattr, names, importlib.import_module(module))

    def _unpack_call(self, function: Any, arguments: List[Any], keywords: Fields) -> Any:
        return self.unpack(function)(*self._unpack_list(arguments), **self._each(keywords))

    def _make_value(self, number: int, packed: Any) -> None:
        self._made[number] = self.unpack(packed)

    def _make_module(self, number: int, name: str) -> None:
        self._made[number] = types.ModuleType(name)

    def _make_function(self, number: int, fields: Fields) -> None:
        label = f"<stage code {number}>"
        found: Fields = {}
        self._places[label] = fields
        try:
            exec(compile(fields["source"], label, "exec"), vars(self.unpack(fields["module"])), found)
        except SyntaxError as error:
            raise Failure(
                f"{self._place(label, error.lineno or 1)} is too new for Python {sys.version.split()[0]} "
                f"({error.msg}). Write that line in an older way."
            ) from None
        function, set_closure = found[MAKER]()
        self._made[number] = function
        set_closure(self._unpack_list(fields["closure"]))
        for name, value in self._each(fields["attributes"]).items():
            setattr(function, name, value)

    def _make_class(self, number: int, fields: Fields) -> None:
        self._made[number] = kind = type(fields["name"], self._unpack_tuple(fields["bases"]), {})
        for name, value in self._each(fields["members"]).items():
            setattr(kind, name, value)

    def _make_instance(self, number: int, fields: Fields) -> None:
        self._made[number] = instance = object.__new__(self.unpack(fields["class"]))
        vars(instance).update(self._each(fields["attributes"]))

    def _each(self, named: Fields) -> Fields:
        return {name: self.unpack(value) for name, value in named.items()}
