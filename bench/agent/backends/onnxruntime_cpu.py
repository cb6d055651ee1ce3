"""ONNX Runtime on the CPU."""

import json
import os
import tempfile
import time
from functools import partial
from statistics import median
from typing import Any, Callable, Dict, List, Optional, Tuple

from .. import hardware
from ..errors import Unsupported
from ..wire import Arrays, Fields, Message
from .base import MAX_NAME, Backend, CpuEngine, Engine, import_runtime
from .onnxruntime_limits import limit_behind

_KERNEL_EVENT = "_kernel_time"
_PROFILED_RUNS = 10
_PRECISIONS = {"float": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8"}


class OnnxRuntimeEngine(CpuEngine):
    def __init__(self, session: Any, facts: Fields, reopen: Optional[Callable[[str], Any]] = None) -> None:
        self._session, self._reopen = session, reopen
        self._names = [output.name for output in session.get_outputs()]
        self.facts = facts

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._names, self._session.run(self._names, inputs)))

    def profile(self, seconds: float) -> List[Tuple[str, float]]:
        """In a session of its own, since profiling is chosen when one opens."""
        assert self._reopen
        with tempfile.TemporaryDirectory() as folder:
            session, start = self._reopen(os.path.join(folder, "profile")), time.perf_counter()
            for run in range(_PROFILED_RUNS):
                if run < 2 or time.perf_counter() - start < seconds:
                    session.run(self._names, self._inputs)
            with open(session.end_profiling(), encoding="utf-8") as file:
                events = [event for event in json.load(file) if event["name"].endswith(_KERNEL_EVENT)]
        times: Dict[str, List[float]] = {}
        layers = {}
        for event in events:
            name = event["name"][: -len(_KERNEL_EVENT)][:MAX_NAME]
            times.setdefault(name, []).append(event["dur"] / 1000)
            # Scales have no axes, and may come first.
            inputs = event["args"].get("input_type_shape", [])
            kind = next((kind for tensor in inputs for kind, shape in tensor.items() if shape), "")
            layers[name] = {"name": name, "nodes": [], "precision": _PRECISIONS.get(kind)}
        self.facts["layers"] = list(layers.values())
        return [(name, median(taken[1:] or taken)) for name, taken in times.items()]


class OnnxRuntimeBackend(Backend):
    def __init__(self, options: Fields) -> None:
        self._runtime = import_runtime("onnxruntime", "ONNX Runtime", "Run `pip install onnxruntime` there.")

    def describe(self) -> Fields:
        return {
            "name": "onnxruntime",
            "version": self._runtime.__version__,
            "kind": "cpu",
            "opset": 13,
            "precisions": ["fp32", "int8"],
            "details": {"threads": hardware.usable_cores()},
        }

    def build(self, request: Message) -> Engine:
        start = time.perf_counter()
        path = request.fields.get("path")
        open_session = partial(self._open, path or request.payload, request.fields.get("as_written"))
        try:
            session = open_session("")
        except Exception as error:  # its errors share no other base class
            limit = limit_behind(str(error))
            if limit:
                raise Unsupported(limit) from None
            raise
        size = os.path.getsize(path) if path else len(request.payload)
        facts = {"bytes": size, "build_seconds": time.perf_counter() - start}
        return OnnxRuntimeEngine(session, facts, open_session)

    def _open(self, model: Any, as_written: Optional[bool], profile_prefix: str) -> Any:
        try:
            return self._session(model, as_written, profile_prefix, True)
        except Exception as error:
            # That setting makes the weights unsigned, and no kernel pairs those with signed values.
            if "Failed to find kernel for Q" not in str(error):
                raise
            return self._session(model, as_written, profile_prefix, False)

    def _session(self, model: Any, as_written: Optional[bool], profile_prefix: str, is_exact: bool) -> Any:
        options = self._runtime.SessionOptions()
        # By itself it counts the machine's cores, even where this process may use only a few.
        options.intra_op_num_threads = hardware.usable_cores()
        options.log_severity_level = 3
        # Without VNNI, x86's quickest 8-bit products saturate at 16 bits and give wrong sums.
        options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
        if as_written:
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        return self._runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
