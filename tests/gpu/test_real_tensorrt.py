"""The import's graphs, run by real TensorRT on a real GPU."""

from dataclasses import replace

import pytest

import bench
from bench.agent.wire import MAIN
from bench.converters.table import convert
from bench.core.external import files_of
from bench.core.options import BuildOptions
from bench.devices.config import Device, add_device
from bench.devices.connection import Connection, spec_for
from bench.precision import at_precision
from bench.precision.quantize import quantized
from bench.running import host
from tests.support.helpers import assert_holds, write
from tests.support.merging import merged, own_cases, shared_cases
from tests.support.quantizing import BLOCKS

PARTS = 3


def wrong_cases(python, cases):
    graph = at_precision(merged(cases), "fp32")
    with Connection(Device("gpu", python=python)) as gpu:
        gpu.build(graph, **spec_for(graph.sha256(), BuildOptions(effort="quick"), [], "cases"))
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


def test_int8_passes_and_one_wrong_scale_fails(gpu_python, monkeypatch):
    add_device("gpu", {"python": gpu_python})
    options = {"devices": "gpu", "precisions": "int8", "effort": "quick"}
    (honest,) = bench.run(write(BLOCKS), **options, profile=True, streams=2, builds=2)
    assert honest.outcome == "pass", honest.reason
    assert any({"last", "sum"} <= set(layer.sources) and layer.precision == "int8" for layer in honest.layers)

    def broken(cell, *rest):
        converted = convert(cell, *rest)
        scheme = converted.scheme
        wrong = replace(scheme, ranges={**scheme.ranges, "sum": scheme.ranges["sum"] / 8})
        graph = quantized(at_precision(cell.workload.frontend.graph(1, logits=True), "int8"), wrong)
        return replace(
            converted, engines={MAIN: replace(converted.main, files=files_of(graph), sha256=graph.sha256())}
        )

    monkeypatch.setattr(host, "convert", broken)
    assert bench.run(write(BLOCKS), **options)[0].outcome == "fail"


def test_an_int8_input_and_merged_branches_hold(gpu_python):
    add_device("gpu", {"python": gpu_python})
    options = {"precisions": "int8", "effort": "quick", "rewrite": "branches", "streams": 2}
    (built,) = bench.run(write(BLOCKS), devices="gpu", options={"input_type": "int8"}, **options)
    assert built.outcome == "pass" and built.engine.input_scales, built.reason


@pytest.mark.parametrize("layout", ["linear", "hwc8", "chw2"])
def test_settings_hold_and_the_engine_runs_again_from_its_file(gpu_python, layout):
    add_device("gpu", {"python": gpu_python})
    chosen = {"input_type": "fp16", "output_type": "fp16", "input_layout": layout}
    chosen |= {"workspace": 256, "sparsity": True, "aux_streams": 1}
    options = {"precisions": "fp16", "effort": "quick", "streams": 2, "rate": 100, "duration": 0.5}
    (built,) = bench.run(write(BLOCKS), weights="seeded", devices="gpu", options=chosen, **options)
    assert built.outcome == "pass", built.reason
    (again,) = bench.run(bench.engine(built, "out").path, reference=write(BLOCKS), devices="gpu")
    assert (again.outcome, again.engine.sha256) == ("pass", built.engine.sha256), again.reason
