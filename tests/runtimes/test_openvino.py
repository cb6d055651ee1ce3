"""Real OpenVINO, on this machine's CPU."""

import sys
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.agent import hardware
from bench.core import external
from bench.core.options import BuildOptions
from bench.devices.config import add_device, find_device
from bench.devices.connection import Connection, spec_for
from bench.precision import at_precision
from tests.support import onnx_nets
from tests.support.helpers import TINY, assert_holds, cli, write
from tests.support.merging import merged, own_cases
from tests.support.quantizing import BLOCKS

pytestmark = pytest.mark.usefixtures("openvino")


def test_every_layer_holds():
    cases = list(own_cases())
    graph = at_precision(merged(cases), "fp32")
    with Connection(find_device("openvino")) as device:
        device.build(graph, **spec_for(graph.sha256(), BuildOptions(), [], "cases"))
        outputs = device.infer({f"{c.name}/{name}": v for c in cases for name, v in c.inputs.items()})
    for case in cases:
        assert_holds({name: outputs[f"{case.name}/{name}"] for name in case.expected}, case.expected)


def test_the_layers_run_in_the_precision_of_the_cell():
    results = bench.run(write(BLOCKS), devices="openvino", precisions=["fp32", "int8", "bf16", "fp16"])
    assert [result.outcome for result in results[:2]] == ["pass", "pass"]
    for result in results:
        assert result.outcome in ("pass", "unsupported"), result.reason
        if result.outcome == "pass":
            assert {layer.precision for layer in result.layers if "last" in layer.sources} == {
                result.precision
            }
    assert results[0].accuracy.error < 1e-5


def test_int8_sums_do_not_saturate():
    """Large inputs times large weights overflow the 16-bit sums of an x86 CPU without VNNI."""
    text = "(float[1,64,4,4] x) => (float[1,32,4,4] y) { r = Relu(x)  y = Conv(r, w) }"
    net = onnx_nets.from_text(text, w=np.ones((32, 64, 1, 1), "f4"))
    (result,) = bench.run(net, devices="openvino", precisions="int8", inputs="x=0.9..1", calibrator="max")
    assert result.outcome == "unchecked" and result.accuracy.error < 0.01
    assert result.quantization.weight_bits == (7 if hardware.saturates_8_bit_sums() else None)


def test_a_second_run_loads_the_same_engine_and_threads_are_obeyed():
    first, second = (bench.run(write(TINY), devices="openvino", threads=1)[0] for _ in range(2))
    assert (first.engine.cached, second.engine.cached, second.threads) == (False, True, 1)
    assert first.engine.sha256 == second.engine.sha256


def test_an_operator_that_it_lacks_is_named():
    net = onnx_nets.from_text("(float[1,2,3,3] x) => (float[1,2] y) { y = Det(x) }")
    (result,) = bench.run(net, devices="openvino")
    assert result.status == "unsupported" and "Det" in result.reason and ".cpp" not in result.reason


def test_a_missing_chip_is_an_error_that_lists_the_chips():
    done = cli("run", write(TINY), "--device", "openvino", "--option", "chip=NPU.7")
    assert done.returncode == 2 and 'no chip "npu.7" here, only cpu' in done.stderr


def test_its_usage_reporting_is_never_imported():
    write("open('reported', 'w')", "spy/openvino_telemetry/__init__.py")
    add_device("it", {"backend": "openvino", "launch": "env PYTHONPATH=spy", "python": sys.executable})
    assert bench.run(write(TINY), devices="it")[0].outcome == "pass"
    assert not Path("reported").exists()


def test_it_diagnoses_and_sweeps():
    assert bench.diagnose(write(BLOCKS), device="openvino").verdict == "pass"
    assert {one.verdict for one in bench.sweep("global-pooling", device="openvino").outcomes} <= {
        "pass",
        "invalid",
    }


@pytest.mark.parametrize("device", ["openvino", "cpu"])
def test_a_net_with_external_weights_runs_and_is_shipped_whole(device, monkeypatch):
    monkeypatch.setattr(external, "MAX_WHOLE_BYTES", 1000)
    (result,) = bench.run(write(BLOCKS), weights="seeded", devices=device, builds=2)
    assert result.outcome == "pass" and len(result.builds.engines) == 2, result.reason
    assert any(file.suffix == ".weights" for file in bench.engine(result, "out").files)
    assert bench.run("out/net.onnx", devices="cpu")[0].outcome == "pass"
