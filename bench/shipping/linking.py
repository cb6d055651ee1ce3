"""Copies functions and classes, with all that they use, out of our modules into one plain program.

It reads the modules as text, since the host may lack the runtimes that they import. The copies lose their
annotations, and each `if` on a setting is decided, so that a program has only the lines that it runs.
"""

import ast
import re
import symtable
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError

PROGRAM = "bench.shipping.program"
WIDTH = 110
_SETTINGS = f"{PROGRAM}.settings"
_ROOT = Path(__file__).parents[2]
_FOR_LINTERS = re.compile(r"  # (noqa|type: ignore)\b.*")
_INDENT = "    "


def literal(value: Any) -> str:
    """Returns Python for a JSON value, in ASCII. Whatever a text holds, it stays a text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not abs(value) < float("inf"):
        return f'float("{value}")'
    text = ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and not {'"', "'"} & set(value) else text


def wrapped(start: str, parts: Sequence[str], end: str) -> str:
    """Joins the parts with commas, on more lines if one would be too long. `start` has its indent."""
    line, indent = start + ", ".join(parts) + end, start[: len(start) - len(start.lstrip())]
    if len(line) <= WIDTH or not parts:
        return line
    lines = [f"{indent}{_INDENT}{parts[0]},"]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) + 2 > WIDTH:
            lines.append(f"{indent}{_INDENT}{part},")
        else:
            lines[-1] += f" {part},"
    return "\n".join([start, *lines, indent + end])


class Module:
    def __init__(self, name: str, source: str) -> None:
        self.name, lines = name, source.splitlines()
        self.definitions: dict[str, str] = {}
        self.borrowed: dict[str, tuple[str, str]] = {}  # the module and the name of what it has from ours
        self.imports: dict[str, tuple[str, str]] = {}  # the package of any other, and its import statement
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
                continue
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            text = "\n".join(lines[start - 1 : node.end_lineno])
            self.definitions |= dict.fromkeys(_defined_by(node), text)

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            spelt, name = ast.unparse(alias), alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                self.imports[name] = alias.name.partition(".")[0], f"import {spelt}"
                continue
            origin = resolve_name("." * node.level + (node.module or ""), self.name.rpartition(".")[0])
            if origin.startswith("bench."):
                self.borrowed[name] = origin, alias.name
            else:
                self.imports[name] = origin.partition(".")[0], f"from {origin} import {spelt}"


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]


def source_of(module: str) -> str:
    return _ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")


@cache
def _module(name: str) -> Module:
    return Module(name, source_of(name))


class Linker:
    def __init__(self, settings: Mapping[str, Any], forms: Mapping[str, tuple[str, str]] = {}) -> None:
        """`forms` has the module and the name of what takes the place of a name's usual definition."""
        self._settings, self._forms = settings, dict(forms)
        self._written: dict[str, Module] = {}
        self._origins: dict[str, str] = {}
        self._imports: dict[str, str] = {}
        self._constants: dict[str, None] = {}
        self._blocks: list[str] = []

    def define(self, name: str, source: str) -> None:
        """Puts a module that was written for this program in the place of a name's usual definition."""
        module = self._written[f"{PROGRAM}.{name}"] = Module(f"{PROGRAM}.{name}", source)
        self._forms[name] = module.name, name

    def require(self, module: str) -> None:
        """Imports at the start what a step imports only when it runs, so that its lack is told at once."""
        self._imports[f"import {module}  # the steps use it"] = module

    def add(self, module_name: str, name: str) -> None:
        """Adds a definition, and then all that it uses, so that the program reads from the top down."""
        called = name
        module_name, name = self._forms.get(name, (module_name, name))
        module = self._written.get(module_name) or _module(module_name)
        if name in module.borrowed:
            self.add(*module.borrowed[name])
        elif name in module.imports:
            package, statement = module.imports[name]
            self._imports[statement] = package
        elif name in module.definitions and self._is_new(called, module.definitions[name]):
            text = self._text_of(module, name).replace(f"def {name}(", f"def {called}(", 1)
            is_block = text.startswith(("def ", "class ", "@"))
            if is_block:
                self._blocks.append(text)
            for used in _globals_of(text):
                self.add(module.name, used)
            if is_block:
                return
            # A constant that calls anything follows what it calls.
            if module.name != _SETTINGS and any(
                isinstance(node, ast.Call) for node in ast.walk(ast.parse(text))
            ):
                self._blocks.append(text)
            else:
                self._constants[text] = None

    def program(self, docstring: str, ending: str = "", if_missing: str = "") -> str:
        """Returns the whole text. `if_missing` is the statement to run if a library cannot be imported."""
        statements = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        own = [line for line in statements if self._imports[line] in sys.stdlib_module_names]
        others = [line for line in statements if line not in own]
        constants = sorted(self._constants, key=self._place_among_settings)
        if if_missing:
            others = ["try:", *(_INDENT + line for line in others), "except ImportError as error:"]
            others.append(_INDENT + if_missing)
        parts = [f'"""{docstring}"""', *("\n".join(lines) for lines in (own, constants, others) if lines)]
        return "\n\n\n".join(["\n\n".join(parts), *self._blocks, *filter(None, [ending])]) + "\n"

    def _place_among_settings(self, text: str) -> int:
        names = list(_module(_SETTINGS).definitions)
        name = text.partition(" ")[0]
        return names.index(name) if name in names else len(names)

    def _is_new(self, name: str, text: str) -> bool:
        if self._origins.get(name, text) != text:
            raise BenchError(f'two parts of the program are called "{name}"')
        is_new, self._origins[name] = name not in self._origins, text
        return is_new

    def _text_of(self, module: Module, name: str) -> str:
        text = module.definitions[name]
        if module.name == _SETTINGS and name != "FOLDER":
            value, comment = self._settings[name], "".join(text.partition("  # ")[1:])
            if isinstance(value, Mapping):
                pairs = [f"{literal(key)}: {literal(own)}" for key, own in value.items()]
                return wrapped(f"{name} = {{", pairs, "}" + comment)
            return f"{name} = {literal(value)}{comment}"
        switches = {own for own, (origin, _) in module.borrowed.items() if origin == _SETTINGS}
        text = _decided(text, {name: bool(self._settings.get(name)) for name in switches})
        return _FOR_LINTERS.sub("", _without_annotations(text))


def _globals_of(text: str) -> list[str]:
    """Returns the module's names that the code uses, in the order in which they first appear."""

    def used(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (own.get_name() for own in table.get_symbols() if own.is_global() and own.is_referenced())
        for child in table.get_children():
            yield from used(child)

    names = set(used(symtable.symtable(text, "run.py", "exec")))
    return [name for name in dict.fromkeys(re.findall(r"\w+", text)) if name in names]


def _decided(text: str, switches: Mapping[str, bool]) -> str:
    """Puts the branch that is taken in the place of each `if` whose test is one of the switches."""
    for node in ast.walk(ast.parse(text)):
        if not (isinstance(node, ast.If) and isinstance(node.test, ast.Name) and node.test.id in switches):
            continue
        lines, first, end = text.split("\n"), node.lineno - 1, node.end_lineno or 0
        body_end = node.body[-1].end_lineno or 0
        kept = lines[node.lineno : body_end] if switches[node.test.id] else lines[body_end:end]
        if kept and not switches[node.test.id] and kept[0].lstrip().startswith("elif"):
            kept[0] = kept[0].replace("elif", "if", 1)
        else:
            kept = [line.removeprefix(_INDENT) for line in kept[not switches[node.test.id] :]]
        if not lines[first - 1] and not (kept and kept[0]):  # it had an empty line to itself
            first -= 1
        return _decided("\n".join([*lines[:first], *kept, *lines[end:]]), switches)
    return text


def _without_annotations(text: str) -> str:
    lines, tree = text.split("\n"), ast.parse(text)
    fields = [own for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for own in node.body]
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AnnAssign)]
    for node in sorted(nodes, key=lambda node: -node.lineno):
        first, indent = node.lineno - 1, " " * node.col_offset
        if isinstance(node, ast.FunctionDef):
            last = node.returns.end_lineno if node.returns else node.lineno
            lines[first:last] = [wrapped(f"{indent}def {node.name}(", _parameters(node.args), "):")]
        elif node.value:
            annotation = ast.get_source_segment(text, node.annotation)
            lines[first] = lines[first].replace(f": {annotation} =", " =", 1)
        elif node not in fields:
            del lines[first]
    return "\n".join(lines)


def _parameters(arguments: ast.arguments) -> list[str]:
    names, defaults = [own.arg for own in arguments.args], map(_spelt, arguments.defaults)
    plain = len(names) - len(arguments.defaults)
    parts = [*names[:plain], *map("{}={}".format, names[plain:], defaults)]
    if arguments.vararg or arguments.kwonlyargs:
        parts.append("*" + (arguments.vararg.arg if arguments.vararg else ""))
    for own, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parts.append(own.arg + (f"={_spelt(default)}" if default else ""))
    return parts + ([f"**{arguments.kwarg.arg}"] if arguments.kwarg else [])


def _spelt(node: ast.expr) -> str:
    return literal(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
