"""The import's graphs, run by real TensorRT on a real GPU."""

import pytest

from bench.devices.config import Device
from bench.devices.connection import Connection
from bench.precision import at_precision
from tests.support.helpers import assert_holds
from tests.support.merging import merged, own_cases, shared_cases

PARTS = 3


def wrong_cases(python, cases):
    graph = at_precision(merged(cases), "fp32")
    with Connection(Device("gpu", python=python)) as gpu:
        gpu.build(graph, graph_sha256=graph.sha256(), precision="fp32", effort="quick")
        outputs = gpu.infer({f"{case.name}/{name}": v for case in cases for name, v in case.inputs.items()})
    wrong = {}
    for case in cases:
        try:
            assert_holds({name: outputs[f"{case.name}/{name}"] for name in case.expected}, case.expected)
        except AssertionError as error:
            wrong[case.name] = " ".join(str(error).split())[:300]
    return wrong


@pytest.mark.parametrize("part", range(PARTS))
def test_the_shared_cases_hold(gpu_python, shared, part):
    assert wrong_cases(gpu_python, list(shared_cases(shared))[part::PARTS]) == {}


@pytest.mark.parametrize("part", range(PARTS))
def test_every_layer_holds(gpu_python, part):
    assert wrong_cases(gpu_python, list(own_cases())[part::PARTS]) == {}
