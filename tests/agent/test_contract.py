"""What every backend must do. Each is held to the abilities that it declares."""

import numpy as np
import onnx.parser
import pytest

import bench
from bench.agent.backends import BUILT_IN
from bench.converters.base import Variant
from bench.converters.table import ANY, CONVERTERS, convert
from bench.core.graph import sha256_of
from bench.core.options import PRECISIONS, BuildOptions
from bench.devices.config import add_device, find_device
from bench.devices.connection import Connection, describe, spec_for
from bench.precision.targets import Target
from tests.support.helpers import TINY, data, run_onnx, write
from tests.support.modules import model_file

pytestmark = pytest.mark.slow

CASES = [
    "onnxruntime",
    "openvino",
    "pytorch",
    "caffe",
    "litert",
    "ncnn",
    "evaluator",
    "pytorch cuda",
    "tensorrt",
    "tensorrt 8.2.1",
    "tensorrt 8.6.1",
    "tensorrt 10.3.0",
]


MARKS = {
    "litert": pytest.mark.litert,
    "ncnn": pytest.mark.ncnn,
    "caffe": pytest.mark.caffe,
    "tensorrt": pytest.mark.gpu,
    "pytorch cuda": pytest.mark.gpu,
}


@pytest.fixture(params=[pytest.param(case, marks=MARKS.get(case, ())) for case in CASES])
def device(request):
    """A version means the stand-in for that TensorRT."""
    backend, _, version = request.param.partition(" ")
    if backend == "pytorch":
        request.getfixturevalue("torch_gpu" if version else "torch")
        return "torch-cuda" if version else "torch"
    if version:
        return request.getfixturevalue("fake_gpu")(version=version, env="FAKE_LAYERS=1")
    if part := {"evaluator": "plugin", "openvino": "openvino", "litert": "litert", "ncnn": "ncnn"}.get(
        backend
    ):
        request.getfixturevalue(part)
    python = {"caffe": "caffe_python", "tensorrt": "gpu_python"}.get(backend)
    add_device("it", {"backend": backend} | ({"python": request.getfixturevalue(python)} if python else {}))
    return "it"


def net_for(device):
    # On TINY's own picture, every layer may take less than one tick of a profiler's clock.
    larger = TINY.replace(data(1, 3, 8, 8), data(1, 3, 48, 48))
    return model_file() if device.startswith("torch") else write(larger)


def test_every_built_in_backend_is_a_case():
    assert set(BUILT_IN) - set(CASES) == {"llamacpp"}  # which only generates, and has tests of its own


def test_an_engine_computes_is_timed_and_does_what_it_declares(device):
    net = bench.load_workload(net_for(device))
    (output,) = net.summary().outputs
    graph = net.frontend.graph(2)
    spec = spec_for(graph.sha256(), BuildOptions(effort="quick"), [], "tiny")
    with Connection(find_device(device)) as connection:
        found = connection.description
        assert "fp32" in found.precisions and set(found.precisions) <= set(PRECISIONS)
        assert set(found.options) <= set(spec)
        assert connection.load(**spec) is None
        if found.graph == "onnx":
            facts = connection.build(graph, **spec)
        elif (ANY, found.graph) in CONVERTERS:
            variant = Variant(net, BuildOptions(), 2, net.summary(2))
            source = convert(variant, Target.of(found), lambda done, total: None).main
            connection.store_files(source.files, source.sha256, "tiny", lambda done, total: None)
            stored = {"stored": source.sha256, "external": source.files.weights_name}
            facts = connection.build_from((), **spec | stored | source.fields)
        else:
            facts = connection.build_program(net.frontend.program(found.graph, 2))
        assert facts["bytes"] > 0

        for seed in ("", "/other"):
            inputs = net.inputs(2, seed)
            expected = run_onnx(graph.to_model(), inputs)[output]

            def assert_right(outputs, expected=expected):
                np.testing.assert_allclose(outputs[output], expected, rtol=1e-4, atol=1e-6)

            assert_right(connection.infer(inputs))

        phases, left = connection.measure("repeat", 0.02, sensors=False)
        figures = phases["inference"]
        assert_right(left)
        assert min(figures["samples_ms"]) <= figures["median_ms"] <= max(figures["samples_ms"])
        assert len(figures["samples_ms"]) >= 5
        if found.has_streams:
            for own in connection.time_streams(2, 0.02)[1]:
                assert_right(own)
        if found.has_profiler:
            assert sum(ms for _, ms in connection.profile(0.02).times) > 0
            assert_right(connection.infer(inputs))
        connection.release()
        assert (connection.load(**spec) is not None) == found.caches_engines


OPEN = """<ir_version: 7, opset_import: ["" : 13]>
open (float[batch, length, 2] x, float[2] shift) => (float[batch, length, 2] y, float[batch, 2] top) {
    y = Add(x, shift)
    top = ReduceMax<axes = [1], keepdims = 0>(y)
}"""


def test_an_engine_for_a_range_is_right_after_every_change_of_shape(device):
    model = [onnx.parser.parse_model(OPEN).SerializeToString()]
    spec = spec_for(sha256_of(model), BuildOptions(effort="quick"), [], "open")
    spec["ranges"] = {"x": [[1, 2, 2], [2, 4, 2], [3, 9, 2]], "shift": [[2]] * 3}
    random = np.random.default_rng(0)
    with Connection(find_device(device)) as connection:
        found = connection.description
        if not found.takes_ranges or found.graph != "onnx":
            pytest.skip("this backend builds no range from ONNX")
        connection.build_from(model, **spec)
        for shape in [(2, 4, 2), (3, 9, 2), (1, 2, 2), (3, 5, 2), (2, 4, 2)]:
            inputs = {"x": random.random(shape, "f4"), "shift": random.random(2, "f4")}
            every = [connection.infer(inputs), connection.measure("repeat", 0.01, sensors=False)[1]]
            every += connection.time_streams(2, 0.01)[1] if found.has_streams else []
            for outputs in every:
                np.testing.assert_allclose(outputs["y"], inputs["x"] + inputs["shift"], rtol=1e-6)
                np.testing.assert_array_equal(outputs["top"], outputs["y"].max(axis=1))
        if found.caches_engines:
            assert connection.load(**spec)
            spec["ranges"]["x"][1] = [3, 4, 2]
            assert connection.load(**spec) is None


def test_each_precision_passes_if_it_is_declared_and_is_unsupported_if_not(device, monkeypatch):
    described = {}

    def remember(link, device, machine):
        described[device.name] = describe(link, device, machine)
        return described[device.name]

    monkeypatch.setattr("bench.devices.connection.describe", remember)
    tried = ["fp32", "fp16", "int8"]
    keywords = {"precisions": tried, "batches": 2, "effort": "quick", "profile": True}
    results = bench.run(net_for(device), devices=device, **keywords)
    found = described[device]
    offered = set(found.precisions) - set(found.refusals)
    assert [result.outcome for result in results] == [
        "pass" if p in offered else "unsupported" for p in tried
    ]
    costs = results[0].engine
    assert costs.bytes and costs.first_inference_ms and costs.load_seconds
    is_warned = any("--effort changed nothing" in warning for warning in results[0].warnings)
    assert is_warned == ("effort" not in found.options)
    conv = "stem.0" if device.startswith("torch") else "conv"
    assert any(conv in layer.sources and layer.ms for layer in results[0].layers or ()) == found.has_profiler
