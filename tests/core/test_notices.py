"""A warning is one member of `Warn`, and keeps its kind on the way to the terminal."""

import ast
import copy
from dataclasses import replace
from pathlib import Path
from string import Formatter

import bench
from bench.cli.results import print_results
from bench.core.notices import Warn
from bench.results.sharing import shareable
from tests.support.helpers import ROOT, TINY, write
from tests.support.made_up import made_up


def test_every_warning_is_used_and_is_given_exactly_its_values():
    used = set()
    for path in (ROOT / "bench").rglob("*.py"):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "Warn." in text else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("Warn."):
                used.add(kind := Warn[node.func.attr])
                fields = {field for _, field, _, _ in Formatter().parse(kind.words) if field}
                assert {keyword.arg for keyword in node.keywords} == fields, f"{path}:{node.lineno}"
    assert used == set(Warn.__members__.values())


def test_a_result_has_the_kind_and_its_file_has_the_words():
    (result,) = bench.run(write(TINY), devices="cpu", streams=2)
    (warning,) = (one for one in result.warnings if one.kind is Warn.NO_EFFECT)
    assert warning == "onnxruntime has no streams, so --streams changed nothing."
    assert copy.deepcopy(warning).values["flag"] == "--streams"
    assert bench.load_results("results") == [result]


def test_taking_out_a_home_folder_keeps_the_kind():
    warning = Warn.UNUSED_ARRAY(path="/home/someone/x.npz", name="{y}")
    (shared,) = shareable(replace(made_up("net", 1), warnings=[warning])).warnings
    assert shared.kind is Warn.UNUSED_ARRAY and shared.startswith('~/x.npz: "{y}"')


def test_a_warning_that_differs_only_in_its_numbers_is_said_once(capsys):
    results = []
    for number in range(6):
        noisy = Warn.PROCESSES_DIFFER(spread=f" It lies between {number} and 9 ms.")
        own = Warn.NO_EFFECT(reason="It is so", flag=f"--flag-{number % 2}")
        results.append(replace(made_up(f"net{number}", 1), warnings=[noisy, own]))
    print_results(results, [Path()], stderr=False)
    said = capsys.readouterr().err
    assert said.count("differs between processes") == 1 and "and 5 more: The median differs" in said
    assert said.count("--flag-0") == said.count("--flag-1") == 1
    print_results(results[:1], [Path()], stderr=False)
    assert "between 0 and 9 ms" in capsys.readouterr().err
