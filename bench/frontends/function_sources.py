"""Finds a Python function's source, and rewrites it so that it can be compiled apart from its file."""

import ast
import linecache
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from bench.agent.applications.code import MAKER

Definition = ast.FunctionDef | ast.Lambda


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def definition_of(code: CodeType) -> Definition | None:
    try:
        tree = ast.parse(_text_of(code))
    except SyntaxError:
        tree = ast.Module([], [])
    found = [node for node in ast.walk(tree) if isinstance(node, Definition) and _is_source_of(node, code)]
    return found[-1] if found else None  # the innermost


def _text_of(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        command = sys.orig_argv[-len(sys.argv)]
        return command if code in codes_in(compile(command, "<string>", "exec")) else ""
    return "".join(linecache.getlines(code.co_filename))


def _is_source_of(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    # A line may have several lambdas, so this one's body must hold all the instructions.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and d and c is not None]
    is_within = all(start <= first and last <= end for first, last in spans)
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and is_within


def source_of(definition: Definition, closure: list[str]) -> tuple[str, list[int]]:
    """Returns the source of `MAKER` for a function, and the line in the user's file of each of its lines.

    Decorators and defaults have been evaluated, and annotations may be too new for the device.
    """
    body = definition.body
    body = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
    names = ", ".join(closure)
    maker = ast.parse(
        f"def {MAKER}():\n"
        f" {''.join(f'{name} = ' for name in closure)}None\n"
        f" def __function(): pass\n"
        f" def __set(__values): {f'nonlocal {names}; [{names}] = __values' if closure else 'pass'}\n"
        f" return __function, __set"
    )
    for node in ast.walk(maker):
        vars(node)["lineno"] = definition.lineno
    function: Any = maker.body[0].body[1]  # type: ignore[attr-defined]
    function.args, function.body = definition.args, body
    function.args.args[:0], function.args.posonlyargs = function.args.posonlyargs, []
    function.args.defaults, function.args.kw_defaults = [], [None] * len(function.args.kwonlyargs)
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    source = ast.unparse(maker)
    statements = (
        [n for n in ast.walk(tree) if isinstance(n, ast.stmt)] for tree in (ast.parse(source), maker)
    )
    origins = {sent.lineno: own.lineno for sent, own in zip(*statements, strict=True)}
    return source, [origins.get(line, definition.lineno) for line in range(1, source.count("\n") + 2)]
