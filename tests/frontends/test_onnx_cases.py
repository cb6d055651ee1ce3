"""ONNX's own operator tests, as files that a user might bring. BENCH_ONNX_CASES sets how many are drawn."""

import os
import random
import re
import warnings
from functools import cache

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import bench

pytestmark = pytest.mark.slow

_COUNT = int(os.environ.get("BENCH_ONNX_CASES", 60))
_TRUE_CAUSES = (
    "is not a tensor of plain numbers",
    "only plain numbers can be checked",
    "only tensors can be checked",
    "no value can be guessed for the input",
    "has no CPU kernel",
    "this ONNX Runtime reads up to",
    "sizes that the file leaves open",
    "the graph has no input",
    "the net itself gives NaN",
    "ONNX Runtime does not support this net",
)


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = sorted(collect_testcases(None), key=lambda case: case.name)
    return random.Random(0).sample(found, len(found))


@pytest.mark.parametrize("index", range(_COUNT))
def test_a_case_passes_or_is_refused_for_its_true_cause(index):
    case = cases()[index % len(cases())]
    onnx.save(case.model, "case.onnx")
    try:
        (result,) = bench.run("case.onnx", devices="cpu")
    except bench.BenchError as error:
        assert any(cause in str(error) for cause in _TRUE_CAUSES), case.name
    else:
        is_random = result.outcome == "unchecked" and re.search("draws random numbers", str(result.warnings))
        is_lacking = result.outcome == "unsupported" and "has no CPU kernel" in result.reason
        assert result.outcome in ("pass", "vacuous") or is_random or is_lacking, (case.name, result.reason)
