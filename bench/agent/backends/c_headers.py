"""Reads C declarations from a library's own headers, so that ctypes never guesses a struct's layout."""

import ctypes
import re
from typing import Any, Dict, List, Tuple

_SCALARS: Dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "int8_t": ctypes.c_int8,
    "uint8_t": ctypes.c_uint8,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
}
_NAMED = re.compile(r"\s*([\w\s*]+?[\s*])(\w+)\s*(?:\[(\w+)\])?\s*")  # a type, a name, and any array's size


class NotUnderstood(Exception):
    """A declaration is missing, or is of a form that is not read here."""


class Headers:
    """It reads plain structs, enums and functions, and refuses all else, such as unions and bit fields."""

    def __init__(self, text: str) -> None:
        self._text = re.sub(r"//[^\n]*|/\*.*?\*/|\bconst\b", "", text, flags=re.DOTALL)
        self._structs: Dict[str, Any] = {}

    def signature(self, function: str) -> Tuple[Any, List[Any]]:
        """Returns the types of an exported function's result and of its arguments."""
        result, arguments = self._find(rf"_API\s([\w\s*]+?)\b{function}\s*\(([^()]*)\)", function)
        parts = [] if arguments.strip() in ("", "void") else arguments.split(",")
        return self._type(result), [self._field(part)[1] for part in parts]

    def struct(self, name: str) -> Any:
        if name not in self._structs:
            (body,) = self._find(rf"struct\s+{name}\s*\{{([^{{}}]*)\}}", f"struct {name}")
            fields = [self._field(part) for part in body.split(";") if part.strip()]
            # With no other slots, setting a field that the struct lacks is an error.
            self._structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        return self._structs[name]

    def constant(self, name: str) -> int:
        """Returns the value of a member of an enum."""
        (members,) = self._find(rf"enum\s+\w+\s*\{{([^{{}}]*\b{name}\b[^{{}}]*)\}}", name)
        value = -1
        for member in members.split(","):
            found = re.fullmatch(r"\s*(\w+)\s*(?:=\s*(-?\d+)\s*)?", member)
            if not found:
                break
            value = int(found.group(2) or value + 1)
            if found.group(1) == name:
                return value
        raise NotUnderstood(f"the value of {name} is not a plain number")

    def _field(self, declaration: str) -> Tuple[str, Any]:
        found = _NAMED.fullmatch(declaration)
        if not found:
            raise NotUnderstood(f'"{" ".join(declaration.split())}" is not a plain declaration')
        kind, name, size = self._type(found.group(1)), found.group(2), found.group(3)
        if size and not size.isdigit():
            (size,) = self._find(rf"#define\s+{size}\s+(\d+)\s", size)
        return name, kind * int(size) if size else kind

    def _type(self, spelling: str) -> Any:
        words = spelling.replace("*", " * ").split()
        name = words[-1]
        if name == "*":
            return ctypes.c_char_p if words == ["char", "*"] else ctypes.c_void_p
        if words[:-1] == ["enum"]:
            return ctypes.c_int
        if words[:-1] == ["struct"]:
            return self.struct(name)
        if len(words) > 1:
            raise NotUnderstood(f'"{" ".join(words)}" is not a known type')
        if name in _SCALARS:
            return _SCALARS[name]
        if re.search(rf"typedef[^;]*\(\s*\*\s*{name}\s*\)", self._text):
            return ctypes.c_void_p
        alias = re.search(rf"typedef\s([\w\s*]+?)\b{name}\s*;", self._text)
        return self._type(alias.group(1)) if alias else self.struct(name)

    def _find(self, pattern: str, name: str) -> Tuple[str, ...]:
        found = re.search(pattern, self._text)
        if not found:
            raise NotUnderstood(f"{name} is not declared in a known form")
        return found.groups()
