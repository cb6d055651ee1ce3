"""TensorRT on a GPU."""

import hashlib
import time
from typing import Any, List, Optional

from ..cache import Cache, key_of
from ..cuda import open_cuda
from ..wire import Fields, Message
from . import tensorrt_builder as building
from .base import Backend, Engine, import_runtime
from .tensorrt_calls import choose_calls
from .tensorrt_engine import TensorRTEngine

_REMEDY = (
    "Run `pip install tensorrt cuda-bindings`, or on a Jetson point the device's `python` at JetPack's own. "
    "`--device cpu` needs no TensorRT."
)


class TensorRTBackend(Backend):
    def __init__(self, options: Fields) -> None:
        self._trt = trt = import_runtime(options.get("tensorrt_module") or "tensorrt", "TensorRT", _REMEDY)
        self._cuda = open_cuda(options.get("cuda"))
        self._calls = choose_calls(trt, options.get("tensorrt_api"))
        self._logger = building.make_logger(trt)
        self._runtime = trt.Runtime(self._logger)
        self._builder = trt.Builder(self._logger)
        self._cache = Cache(options.get("cache"))
        self._gpu = self._cuda.describe()
        # All that an engine is tied to.
        self._platform = [trt.__name__, trt.__version__, self._gpu]
        self._events: List[Any] = []

    def describe(self) -> Fields:
        trt = self._trt
        is_rtx = trt.__name__ != "tensorrt"
        has_fp16 = getattr(self._builder, "platform_has_fast_fp16", True)
        return {
            "name": "tensorrt-rtx" if is_rtx else "tensorrt",
            "version": trt.__version__,
            "kind": "gpu",
            "gpu": self._gpu,
            "opset": 11 if trt.__version__.startswith(("7.0", "7.1")) and not is_rtx else 13,
            "precisions": ["fp32", "fp16"] if has_fp16 else ["fp32"],
            "details": {
                "cuda_binding": self._cuda.name,
                "api": self._calls.name,
                "strongly_typed": building.is_strongly_typed(trt),
                "has_builder_levels": building.has_builder_levels(trt),
            },
        }

    def load(self, recipe: Fields) -> Optional[Engine]:
        plan = self._cache.get(self._engine_file(recipe))
        return None if plan is None else self._start(plan, {"cached": True})

    def build(self, request: Message) -> Engine:
        recipe, trt, builder = request.fields, self._trt, self._builder
        start = time.perf_counter()
        del self._logger.errors[:]
        network, parser = building.parse(trt, self._logger, builder, request.payload)
        # A Jetson's GPU shares its memory with everything else, so leave half.
        workspace = self._cuda.free_memory() // 2
        config = building.configure(trt, builder, recipe["precision"], recipe["effort"], workspace)
        timings_file = key_of(self._platform, recipe["effort"]) + ".timings"
        timings = building.attach_timing_cache(config, self._cache.get(timings_file))
        plan = building.build_plan(self._logger, builder, network, config)
        seconds = time.perf_counter() - start
        if timings is not None:
            self._cache.put(timings_file, memoryview(timings.serialize()))
        del network, parser, config
        warning = self._cache.put(self._engine_file(recipe), plan)
        engine = self._start(plan, {"build_seconds": seconds, "warning": warning})
        if engine is None:
            raise self._logger.failure("load the engine that it built")
        return engine

    def _engine_file(self, recipe: Fields) -> str:
        return (
            key_of(self._platform, recipe["graph_sha256"], recipe["precision"], recipe["effort"]) + ".engine"
        )

    def _start(self, plan: Any, facts: Fields) -> Optional[Engine]:
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            return None
        facts = dict(facts, bytes=memoryview(plan).nbytes, sha256=hashlib.sha256(plan).hexdigest())
        return TensorRTEngine(self._cuda, self._calls, self._logger, engine, self._events, facts)
