"""A source with no ONNX graph, and a cell of several engines."""

from dataclasses import replace

import numpy as np
import pytest

import bench
from bench.agent.wire import MAIN
from bench.converters.base import Converted, EngineSource
from bench.converters.table import CONVERTERS
from bench.core.external import files_of
from bench.devices.connection import Connection
from bench.frontends.base import Frontend
from bench.frontends.onnx.probe import Probe
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import TINY, load


class Graphless(Frontend):
    """Knows its sizes, its right answers and Caffe's form of itself, as a .gguf or .tflite file might."""

    format, title, reference_name = "opaque", "Opaque", "opaque"

    def __init__(self, inner):
        self.inner = inner
        self.summary, self.fingerprint, self.program = inner.summary, inner.fingerprint, inner.program

    def reference(self, batch):
        return Probe(self.inner.graph(batch)).run


def graphless(workload):
    return replace(workload, frontend=Graphless(workload.frontend))


@pytest.fixture
def two_engines(monkeypatch):
    """Declares a converter that gives the net at its own batch size, and a second engine at another."""

    def convert(variant, target, progress):
        graphs = {
            name: variant.workload.frontend.inner.graph(batch)
            for name, batch in ((MAIN, variant.batch), ("step", 5))
        }
        return Converted(
            {name: EngineSource(files_of(graph), graph.sha256()) for name, graph in graphs.items()}
        )

    monkeypatch.setitem(CONVERTERS, ("opaque", "onnx"), convert)


def test_a_backend_that_needs_a_graph_finds_the_source_unsupported():
    (result,) = bench.run(graphless(load(TINY)), devices="cpu")
    assert result.status == "unsupported" and "Opaque gives none" in result.reason


def test_a_backend_with_its_own_format_runs_it(caffe_device):
    (result,) = bench.run(graphless(load(TINY)), devices="caffe")
    assert (result.outcome, result.accuracy.reference) == ("pass", "opaque")


@pytest.mark.parametrize(
    "command",
    [
        lambda net: bench.export(net, "net.onnx"),
        lambda net: bench.diagnose(net),
        lambda net: bench.calibrate(net, "net.scales"),
        lambda net: bench.run(net, devices="cpu", precisions="fp16", keep_fp32="fc"),
    ],
)
def test_what_needs_a_graph_says_so(command):
    with pytest.raises(bench.BenchError, match="graph"):
        command(graphless(load(TINY)))


@pytest.mark.slow
def test_every_engine_of_a_converter_is_there_in_each_process_and_the_cell_is_scored(
    two_engines, monkeypatch
):
    monkeypatch.setenv("BENCH_CPU_PROCESSES", "2")
    measure, rows = Connection.measure, []

    def also_running_the_step(connection, *arguments, **keywords):
        rows.append(len(connection.infer({"data": np.ones((5, 3, 8, 8), np.float32)}, "step")["fc"]))
        return measure(connection, *arguments, **keywords)

    colour_set()
    net = colour_net(8, 8)
    workload = bench.load_workload(net["workloads"], net["weights"], preprocess="raw")
    (plain,) = bench.run(workload, devices="cpu", timeout=60)
    monkeypatch.setattr(Connection, "measure", also_running_the_step)
    (result,) = bench.run(graphless(workload), devices="cpu", data="set", save_outputs="outputs")
    assert (result.outcome, result.accuracy.top1) == ("pass", 100)
    assert rows[:2] == [5, 5] and result.engine.bytes == 2 * plain.engine.bytes
