"""The runtimes' defaults and counters, where they would give another figure than the one asked for."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.agent.backends import onnxruntime_cpu
from bench.agent.backends.openvino_chips import CounterProfiler
from bench.agent.engine_files import openvino_cache_header
from bench.agent.scenarios.drivers import median_layer_times
from bench.agent.wire import Message
from bench.running.building import _is_weight_only
from tests.support import onnx_nets
from tests.support.helpers import write
from tests.support.modules import run_one
from tests.support.quantizing import BLOCKS, in_8_bits

ROUNDING = 1e-5  # 8-bit activations are off by about 5e-3


def weight_only_int8():
    text = "(float[8,256] x) => (float[8,128] y) { d = DequantizeLinear<axis=1>(w, s)  y = MatMul(x, d) }"
    weights = np.random.default_rng(0).integers(-127, 128, (256, 128), np.int8)
    return onnx_nets.from_text(text, w=weights, s=np.full(128, 0.01, "f4"))


def in_openvino(program):
    """Runs a user's own program, without the model converter, which reports usage over the network."""
    start = "import sys; sys.modules['openvino.tools.ovc'] = None; import openvino; core = openvino.Core()\n"
    return subprocess.check_output([sys.executable, "-c", start + program], text=True).strip()


def test_onnx_runtime_leaves_the_activations_of_a_weight_only_file_alone():
    result = run_one(weight_only_int8(), profile=True)
    assert result.accuracy.error < ROUNDING
    assert len(result.layers) == 1 and "NBits" not in result.layers[0].name  # dequantised once, on loading
    options = onnxruntime.SessionOptions()
    for key, value in bench.engine(result, "out", force=True).manifest["needs"]["load_options"].items():
        options.add_session_config_entry(key, value)
    inputs = bench.load_workload("net.onnx").inputs(1)
    weights = onnx.numpy_helper.to_array(onnx.load("net.onnx").graph.initializer[0])
    (found,) = onnxruntime.InferenceSession("out/net.onnx", options).run(None, inputs)
    np.testing.assert_allclose(found, inputs["x"] @ (0.01 * weights), atol=1e-3)


def test_onnx_runtime_leaves_them_alone_beside_4_bit_weights():
    text = """(float[8,256] x) => (float[8,128] y) {
        d = DequantizeLinear<axis=0, block_size=32>(w, s)  y = MatMul(x, d)
    }"""
    weights = np.random.default_rng(0).integers(-8, 8, (256, 128)).astype(ml_dtypes.int4)
    result = run_one(onnx_nets.from_text(text, opset=21, w=weights, s=np.full((8, 128), 0.01, "f4")))
    assert result.precision == "int4" and result.accuracy.error < ROUNDING


def test_a_file_that_quantises_its_activations_keeps_its_integer_kernels():
    stored = in_8_bits(bench.load_workload(write(BLOCKS), "seeded"), "cpu", "int8").to_model()
    result = run_one(onnx_nets.save(stored), profile=True)
    assert not _is_weight_only(bench.load_workload("net.onnx").summary())
    assert result.outcome == "pass" and any(layer.precision == "int8" for layer in result.layers)


def test_openvino_leaves_them_alone_also_in_the_engine_that_is_shipped(openvino):
    result = run_one(weight_only_int8(), devices="openvino")
    assert result.accuracy.error < ROUNDING
    needs = bench.engine(result, "out", force=True).manifest["needs"]
    assert needs["load_options"] == {"INFERENCE_PRECISION_HINT": "f32"}
    engine = "core.import_model(open('out/net.blob', 'rb').read(), 'CPU')"
    assert in_openvino(f"print({engine}.get_property('DYNAMIC_QUANTIZATION_GROUP_SIZE'))") == "0"

    asked = run_one(weight_only_int8(), devices="openvino", options="dynamic_quantization=on")
    bench.engine(asked, "out", force=True)
    assert in_openvino(f"print({engine}.get_property('DYNAMIC_QUANTIZATION_GROUP_SIZE'))") != "0"


@pytest.mark.parametrize(
    ("spec", "flag"),
    [
        ({"precision": "fp16"}, "True"),
        ({"precision": "fp32"}, None),
        ({"precision": "fp16", "settings": ["provider_options=trt_fp16_enable:False"]}, "False"),
    ],
)
def test_onnx_runtime_s_tensorrt_provider_is_allowed_fp16(spec, flag, monkeypatch):
    """No build of ONNX Runtime with that provider runs without a GPU, so only its options are seen."""
    given_options = {}

    def session(model, options, names, provider_options):
        given_options.update(provider_options[0])
        return SimpleNamespace(get_providers=lambda: names, disable_fallback=list, get_outputs=list)

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # so that the backend's own setting of it is undone
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["TensorrtExecutionProvider"])
    monkeypatch.setattr("onnxruntime.InferenceSession", session)
    backend = onnxruntime_cpu.OnnxRuntimeBackend({"provider": "tensorrt"})
    backend.build(Message(spec, {}, b"graph"))
    assert given_options.get("trt_fp16_enable") == flag and "keep_fp32" in backend.abilities().refusals
    assert not backend.abilities().has_profiler


class Counted:
    """A request whose counters are as on OpenVINO's CPU: whole means, and "not run" for a mean of 0."""

    def __init__(self, **cold_and_warm_us):
        self._layers, self._runs = cold_and_warm_us, 0

    def infer(self, share_outputs):
        self._runs += 1
        self.profiling_info = []
        for name, (cold, warm) in self._layers.items():
            mean = (cold + warm * (self._runs - 1)) // self._runs
            time = SimpleNamespace(total_seconds=lambda mean=mean: mean / 1e6)
            entry = SimpleNamespace(node_name=name, real_time=time, status=mean > 0, EXECUTED=True)
            self.profiling_info.append(entry)


@given(st.integers(0, 10**6), st.integers(1, 10**5), st.sampled_from([0, 60]))
def test_openvino_s_layer_times_leave_out_the_cold_run(extra_us, warm_us, seconds):
    request = Counted(brief=(9, 0), fused=(0, 0), conv=(warm_us + extra_us, warm_us))
    times = dict(median_layer_times(CounterProfiler(request, "cpu"), seconds))
    assert times["conv"] == pytest.approx(warm_us / 1000, abs=0.004) and "fused" not in times


def test_openvino_s_counters_are_still_means_of_all_runs(openvino):
    """A mean of n runs, times n, never falls by more than its rounding. One run's time would, by chance."""
    program = """
request = core.compile_model("net.onnx", "CPU", {"PERF_COUNT": True}).create_infer_request()
for count in range(1, 201):
    request.infer()
    print(count * max(one.real_time.microseconds for one in request.profiling_info))
"""
    weight_only_int8()
    assert (np.diff(np.int64(in_openvino(program).split())) >= -np.arange(2, 201)).all()


def test_a_blob_from_openvino_s_cache_runs_or_gets_its_true_cause(openvino):
    reference = weight_only_int8()
    in_openvino(
        "for mode in ('OPTIMIZE_SPEED', 'OPTIMIZE_SIZE'):\n"
        "    core.compile_model('net.onnx', 'CPU', {'CACHE_DIR': mode, 'CACHE_MODE': mode})"
    )
    whole, weightless = (next(Path(f"OPTIMIZE_{mode}").glob("*.blob")) for mode in ("SPEED", "SIZE"))
    result = run_one(whole, reference=reference, devices="openvino", profile=True)
    assert result.accuracy.error < ROUNDING and result.layers[0].ms > 0
    content = whole.read_bytes()
    causes = {
        "holds no weights": weightless.read_bytes(),
        "cut short": content[: len(content) // 2],
        "from the cache of OpenVINO 12": content.replace(b'ie_version="', b'ie_version="1'),
    }
    for said, content in causes.items():
        assert said in run_one(write(content, "a.blob"), reference=reference, devices="openvino").reason


@pytest.mark.parametrize(("alignment", "padded_to"), [("", 0), ('header_size_alignment="4096"', 4096)])
def test_the_padding_after_a_cached_blob_s_header_is_skipped(alignment, padded_to):
    header = f'<?xml version="1.0"?><compiled_blob ie_version="2025.4" {alignment}/>\n'.encode()
    content = header.ljust(padded_to, b"\0") + b"\0engine"
    assert openvino_cache_header(content) == ("2025.4", len(content) - len(b"\0engine"))
