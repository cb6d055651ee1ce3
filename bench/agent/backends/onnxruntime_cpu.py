"""The backend for ONNX Runtime on the CPU."""

import json
import os
import tempfile
import time
from functools import partial
from typing import Any, Callable, Dict, List, Optional, Tuple

from .. import hardware
from ..errors import Unsupported
from ..wire import Arrays, Fields, Message
from .base import MAX_NAME, Abilities, Backend, CpuEngine, Engine, Profiler, import_runtime
from .onnxruntime_limits import limit_behind

_KERNEL_EVENT = "_kernel_time"
_NEWEST_OPSETS = {"1.10": 15, "1.11": 16}  # of the last releases for JetPack 4
_PRECISIONS = {"float": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8"}


class OnnxRuntimeEngine(CpuEngine):
    def __init__(self, session: Any, facts: Fields, reopen: Optional[Callable[[str], Any]] = None) -> None:
        self._session, self._reopen = session, reopen
        self._names = [output.name for output in session.get_outputs()]
        self.facts = facts

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._names, self._session.run(self._names, inputs)))

    def profiler(self) -> Profiler:
        assert self._reopen
        return _SessionProfiler(self._reopen, self._inputs, self.facts)


class _SessionProfiler(Profiler):
    """Profiles in a separate InferenceSession, because profiling can be enabled only when creating one."""

    def __init__(self, reopen: Callable[[str], Any], inputs: Arrays, facts: Fields) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._session = reopen(os.path.join(self._folder.name, "profile"))
        self._inputs, self._facts = inputs, facts

    def run(self) -> None:
        self._session.run(None, self._inputs)

    def finish(self) -> List[Tuple[str, List[float]]]:
        with self._folder, open(self._session.end_profiling(), encoding="utf-8") as file:
            events = [event for event in json.load(file) if event["name"].endswith(_KERNEL_EVENT)]
        times: Dict[str, List[float]] = {}
        layers = {}
        for event in events:
            name = event["name"][: -len(_KERNEL_EVENT)][:MAX_NAME]
            times.setdefault(name, []).append(event["dur"] / 1000)
            # Skip scalar inputs, because a quantisation scale may come before the data.
            inputs = event["args"].get("input_type_shape", [])
            kind = next((kind for tensor in inputs for kind, shape in tensor.items() if shape), "")
            layers[name] = {"name": name, "nodes": [], "precision": _PRECISIONS.get(kind)}
        self._facts["layers"] = list(layers.values())
        return list(times.items())


class OnnxRuntimeBackend(Backend):
    runs_only_what_the_host_can = True

    def __init__(self, options: Fields) -> None:
        self._runtime = import_runtime("onnxruntime", "ONNX Runtime", "Run `pip install onnxruntime` there.")

    def abilities(self) -> Abilities:
        return Abilities(
            "onnxruntime",
            self._runtime.__version__,
            precisions=["fp32", "int8"],
            emulated=["fp16"],
            has_profiler=True,
            lowers_to=_NEWEST_OPSETS.get(self._runtime.__version__.rpartition(".")[0]),
            details={"threads": hardware.usable_cores()},
        )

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
        if path and request.fields.get("external"):
            size += os.path.getsize(os.path.join(os.path.dirname(path), request.fields["external"]))
        facts = {"bytes": size, "build_seconds": time.perf_counter() - start}
        return OnnxRuntimeEngine(session, facts, open_session)

    def _open(self, model: Any, as_written: Optional[bool], profile_prefix: str) -> Any:
        try:
            return self._session(model, as_written, profile_prefix, True)
        except Exception as error:
            # x64quantprecision makes the weights unsigned, and no kernel takes those with signed inputs.
            if "Failed to find kernel for Q" not in str(error):
                raise
            return self._session(model, as_written, profile_prefix, False)

    def _session(self, model: Any, as_written: Optional[bool], profile_prefix: str, is_exact: bool) -> Any:
        options = self._runtime.SessionOptions()
        # By default ONNX Runtime counts all the machine's cores, even if this process may use only a few.
        options.intra_op_num_threads = hardware.usable_cores()
        options.log_severity_level = 3
        # Without VNNI, x86's quickest 8-bit products saturate at 16 bits and give wrong sums.
        options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
        if as_written:
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Packing would copy the weights, and a reference is not timed.
            options.add_session_config_entry("session.disable_prepacking", "1")
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, profile_prefix
        return self._runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
