"""Rules for the source that import-linter cannot state."""

import ast

import pytest

from bench.agent.backends import BUILT_IN
from tests.support.helpers import ROOT

PACKAGE = ROOT / "bench"
TEXTS = ("warning", "reason", "message", "error")
# These turn another program's messages into causes, since that program gives nothing else.
TRANSLATORS = {"agent/backends", "devices/launchers.py", "frontends/onnx/probe.py"}


def conditions_in(source):
    """Gives each comparison, and each call that tests a text, as its parts."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            yield node, [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith"):
            yield node, [node.func.value, *node.args]


def literals(parts):
    for part in parts:
        for one in getattr(part, "elts", [part]):
            if isinstance(one, ast.Constant) and isinstance(one.value, str):
                yield one.value


def names_a_backend(node, parts):
    return any(text.removesuffix("-rtx") in BUILT_IN for text in literals(parts))


def reads_a_message(node, parts):
    is_search = isinstance(node, ast.Call) or isinstance(node.ops[0], ast.In | ast.NotIn)
    haystack = ast.unparse(parts[0] if isinstance(node, ast.Call) else parts[-1])
    return is_search and (haystack.endswith(TEXTS) or haystack.startswith("str(error"))


@pytest.mark.parametrize(
    ("rule", "example", "allowed"),
    [
        (names_a_backend, 'found.backend in ("tensorrt", "x")', {"agent/backends"}),
        (reads_a_message, "any(EDGE in warning for warning in all)", TRANSLATORS),
    ],
)
def test_no_code_branches_on_a_backend_s_name_or_a_message_s_text(rule, example, allowed):
    assert any(rule(*found) for found in conditions_in(example))
    breaches = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if not path.relative_to(PACKAGE).as_posix().startswith(tuple(allowed))
        for node, parts in conditions_in(path.read_text())
        if rule(node, parts)
    ]
    assert not breaches
