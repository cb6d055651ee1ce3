"""ONNX Runtime on the CPU."""

import os
import time
from typing import Any

from .. import hardware
from ..wire import Arrays, Fields, Message
from .base import Backend, CpuEngine, Engine, import_runtime


class OnnxRuntimeEngine(CpuEngine):
    def __init__(self, session: Any, facts: Fields) -> None:
        self._session = session
        self._names = [output.name for output in session.get_outputs()]
        self.facts = facts

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._names, self._session.run(self._names, inputs)))


class OnnxRuntimeBackend(Backend):
    def __init__(self, options: Fields) -> None:
        self._runtime = import_runtime("onnxruntime", "ONNX Runtime", "Run `pip install onnxruntime` there.")

    def describe(self) -> Fields:
        return {
            "name": "onnxruntime",
            "version": self._runtime.__version__,
            "kind": "cpu",
            "opset": 13,
            "precisions": ["fp32"],
            "details": {"threads": hardware.usable_cores()},
        }

    def build(self, request: Message) -> Engine:
        options = self._runtime.SessionOptions()
        # By itself it counts the machine's cores, even where this process may use only a few.
        options.intra_op_num_threads = hardware.usable_cores()
        options.log_severity_level = 3
        if request.fields.get("as_written"):
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        start = time.perf_counter()
        path = request.fields.get("path")
        session = self._runtime.InferenceSession(
            path or request.payload, options, providers=["CPUExecutionProvider"]
        )
        size = os.path.getsize(path) if path else len(request.payload)
        facts = {"bytes": size, "build_seconds": time.perf_counter() - start}
        return OnnxRuntimeEngine(session, facts)
