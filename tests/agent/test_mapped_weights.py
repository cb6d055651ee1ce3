"""A process whose load time is not recorded opens a large network by mapping its matrices."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bench.core.graph import sha256_of
from bench.devices.config import Device
from bench.devices.connection import Connection

RANDOM = np.random.default_rng(0)
FIRST, SECOND = RANDOM.normal(size=(2, 512, 512)).astype("f4")
BIAS, X = RANDOM.normal(size=(2, 1, 512)).astype("f4")
PRODUCTS = [
    helper.make_node("Gemm", ["x", "first", "bias"], ["hidden"], transB=1),
    helper.make_node("MatMul", ["hidden", "second"], ["y"]),
]


def stored_net(connection, nodes):
    def port(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    weights = {"first": FIRST, "bias": BIAS, "second": SECOND}
    graph = helper.make_graph(
        nodes,
        "net",
        [port("x")],
        [port(nodes[-1].output[0])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    chunks = [model.SerializeToString()]
    connection.store(chunks, sha256_of(chunks), "net", lambda done, total: None)
    return sha256_of(chunks)


def open_afresh(connection, sha256, is_load_timed):
    """Returns the engine's facts, its outputs, and the load time that its timing reports."""
    connection.renew()
    facts = connection.build_from((), stored=sha256, graph_sha256=sha256, is_load_timed=is_load_timed)
    connection.infer({"x": X})
    phases, outputs = connection.measure("repeat", 0.001, sensors=False)
    return facts, outputs, phases["inference"]["load_seconds"]


@pytest.fixture
def connection(request):
    python = request.getfixturevalue(request.param) if getattr(request, "param", None) else None
    with Connection(Device("it", backend="onnxruntime", python=python)) as connection:
        yield connection


@pytest.mark.parametrize(
    "connection", [None, pytest.param("python36", marks=pytest.mark.python36)], indirect=True
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what stays mapped")
def test_the_quick_way_gives_the_same_engine_and_claims_no_load_time(connection):
    sha256 = stored_net(connection, PRODUCTS)
    usual_facts, usual_outputs, usual_seconds = open_afresh(connection, sha256, is_load_timed=True)
    facts, outputs, seconds = open_afresh(connection, sha256, is_load_timed=False)
    assert usual_seconds > 0 and seconds is None
    assert (facts["sha256"], facts["bytes"]) == (sha256, usual_facts["bytes"])
    np.testing.assert_array_equal(outputs["y"], usual_outputs["y"])
    np.testing.assert_allclose(outputs["y"], (X @ FIRST.T + BIAS) @ SECOND, atol=1e-2)
    assert not list(Path(os.environ["XDG_CACHE_HOME"], "bench").glob("*.partial"))


def test_weights_that_would_be_shared_between_processes_are_loaded_in_the_usual_way(connection):
    sha256 = stored_net(connection, [*PRODUCTS, helper.make_node("Add", ["y", "second"], ["sum"])])
    _, outputs, seconds = open_afresh(connection, sha256, is_load_timed=False)
    assert seconds > 0
    np.testing.assert_allclose(outputs["sum"], (X @ FIRST.T + BIAS) @ SECOND + SECOND, atol=1e-2)
