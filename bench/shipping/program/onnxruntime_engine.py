"""Runs a shipped engine on ONNX Runtime."""

import os
from typing import Any, Dict, List

import numpy as np

from .settings import (
    ENCODER,
    ENGINE,
    FOLDER,
    HAS_PROVIDER,
    IS_8_BIT,
    IS_ON_NVIDIA,
    LOAD_OPTIONS,
    OPTIMIZATION,
    PROVIDER,
    PROVIDER_OPTIONS,
    THREADS,
)


def has_exact_8_bit_sums() -> bool:
    """An x86 CPU without VNNI saturates its quickest 8-bit products."""
    if not os.path.exists("/proc/cpuinfo"):
        return False
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    return "sse2" not in flags or not flags.isdisjoint(["avx512_vnni", "avx_vnni", "amx_int8"])


def open_session(name: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if IS_ON_NVIDIA:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or fp32 would be computed in TF32
    import onnxruntime

    path = os.fsencode(FOLDER / name).decode()  # it takes UTF-8, whatever the locale is
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if THREADS:
        options.intra_op_num_threads = THREADS
    if OPTIMIZATION:
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, OPTIMIZATION)
    if LOAD_OPTIONS:
        for key, value in LOAD_OPTIONS.items():
            options.add_session_config_entry(key, value)
    if IS_8_BIT:
        options.add_session_config_entry("session.x64quantprecision", "0" if has_exact_8_bit_sums() else "1")
        try:
            session = onnxruntime.InferenceSession(path, options, [PROVIDER], [PROVIDER_OPTIONS])
        except Exception:  # the exact kernels do not take signed inputs
            options.add_session_config_entry("session.x64quantprecision", "0")
            session = onnxruntime.InferenceSession(path, options, [PROVIDER], [PROVIDER_OPTIONS])
    else:
        session = onnxruntime.InferenceSession(path, options, [PROVIDER], [PROVIDER_OPTIONS])
    if HAS_PROVIDER:  # noqa: SIM102
        if PROVIDER not in session.get_providers():  # it would carry on with the CPU
            raise RuntimeError(f"{PROVIDER} did not start")
    return session


class Engine:
    def __init__(self) -> None:
        self.session = open_session(ENGINE)

    def run(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        names = [port.name for port in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, inputs)))


class Decoder:
    def __init__(self) -> None:
        self.step = open_session(ENGINE)
        self.shapes = {port.name: port.shape for port in self.step.get_inputs()}
        self.past = [name for name in self.shapes if name.startswith("past.")]
        if ENCODER:
            self.encoder = open_session(ENCODER)

    def start(self, capacity: int, encoder_input: Any = None) -> None:
        """Empties the cache. A graph that takes `position` has room for all the tokens from the start."""
        import onnxruntime

        self.inputs = {}
        for name in self.past:
            _, heads, _, width = self.shapes[name]
            zeros = np.zeros((1, heads, capacity if "position" in self.shapes else 0, width), np.float32)
            self.inputs[name] = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
        if ENCODER:
            for index, tensor in enumerate(self.encoder.run(None, {"encoder_input": encoder_input})):
                self.inputs[f"crossed.{index}"] = onnxruntime.OrtValue.ortvalue_from_numpy(tensor)

    def feed(self, tokens: List[int], position: int) -> Any:
        """Runs tokens that have `position` others before them, and returns the logits of the last."""
        binding, is_in_place = self.step.io_binding(), "position" in self.shapes
        ids, place = np.array([tokens], np.int64), np.array(position, np.int64)
        binding.bind_cpu_input("input_ids", ids)
        if is_in_place:
            binding.bind_cpu_input("position", place)
        for name, value in self.inputs.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("logits")
        for name in self.past:
            if is_in_place:
                binding.bind_ortvalue_output(name.replace("past", "present"), self.inputs[name])
            else:
                binding.bind_output(name.replace("past", "present"))
        self.step.run_with_iobinding(binding)
        logits, *present = binding.get_outputs()
        if not is_in_place:
            self.inputs.update(zip(self.past, present))
        return logits.numpy()[0].copy()
