"""The backend for TensorRT on a GPU."""

import time
from typing import Any, Callable, ClassVar, Dict, Mapping, Optional

from .. import hardware, remedies
from ..cache import Cache, key_of
from ..cuda import choose_gpu, copy_bandwidth, open_cuda
from ..engine_files import ultralytics_header
from ..errors import Failure
from ..hardware import or_unknown
from ..wire import Fields, Message
from . import tensorrt_builder as building
from . import tensorrt_settings
from .base import Abilities, Backend, Engine, Names, graph_of, import_runtime
from .decoding import Decoder, Sizes
from .settings import Setting, chosen
from .tensorrt_calls import choose_calls
from .tensorrt_decoder import Part, TensorRTDecoder
from .tensorrt_elsewhere import calls_for, how_it_is_called, why_not_loaded
from .tensorrt_engine import TensorRTEngine
from .tensorrt_layers import inspect_layers
from .tensorrt_logs import follow_build, make_logger

_BUILD_RULES = 4  # part of the cache key; increase it when the same request would build a different engine
_WITHOUT_INT8 = ("5.0", "5.2", "5.3", "6.0", "6.2")
_NEEDS = {
    "tf32": "Ampere or later",
    "bf16": "TensorRT 10, and Ampere or later",
    "fp8": "TensorRT 10, and Ada, Hopper or later",
}


def _import_tensorrt(options: Fields) -> Any:
    module = options.get("tensorrt_module") or "tensorrt"
    return import_runtime(
        module, "TensorRT", lambda: remedies.for_tensorrt() + " `--device cpu` needs no TensorRT."
    )


class TensorRTBackend(Backend):
    wants_gpus = True
    settings: ClassVar[Mapping[str, Setting]] = tensorrt_settings.SETTINGS

    def __init__(self, options: Fields) -> None:
        if options.get("gpu") is not None:
            choose_gpu(str(options["gpu"]))
        self._trt = trt = _import_tensorrt(options)
        self._cuda = open_cuda(options.get("cuda"))
        self._calls = choose_calls(trt, options.get("tensorrt_api"))
        self._logger = make_logger(trt)
        # The parser registers the standard plugins only before TensorRT 10, and loading an engine never does.
        trt.init_libnvinfer_plugins(self._logger, "")
        self._runtime = trt.Runtime(self._logger)
        self._builder: Any = None
        self._cache = Cache(options.get("cache"))
        self._gpu = self._cuda.describe()
        # An engine is valid only for this TensorRT release and this GPU.
        self._platform = [trt.__name__, trt.__version__, self._gpu]
        self._dla: Optional[int] = options.get("dla")
        self._board = hardware.describe()["board"]
        self.gpu_address = (None if self._board else or_unknown(self._cuda.pci_address)) or "integrated"

    @staticmethod
    def inspect(options: Fields) -> Fields:
        parts: Dict[str, Callable[[], str]] = {
            "TensorRT": lambda: _import_tensorrt(options).__version__,
            "CUDA binding": lambda: open_cuda(options.get("cuda")).name,
        }
        found = {}
        for topic, check in parts.items():
            try:
                found[topic] = (True, check())
            except Failure as failure:
                found[topic] = (False, str(failure))
        return found

    def abilities(self) -> Abilities:
        trt, precisions = self._trt, self._precisions()
        name = "tensorrt" if trt.__name__ == "tensorrt" else "tensorrt-rtx"
        dla_cores = self._ability("num_DLA_cores", 0)
        limit = ", which replays no CUDA graph" if self._cuda.name == "pycuda" else ""
        floats = tuple(precision for precision in precisions if precision not in ("int8", "fp8"))
        return Abilities(
            name,
            trt.__version__,
            kind="gpu",
            precisions=precisions,
            refusals=dict(self._refusals(name, precisions), **tensorrt_settings.refusals(trt)),
            opset=11 if building.is_before(trt, 7, 2) else 13,
            lowers_to=building.newest_opset(trt),
            misread_in_fp16=building.misread_in_fp16(trt),
            quantized_as="typed" if building.is_strongly_typed(trt) else "flags",
            needs_fp16_tensors=not building.is_strongly_typed(trt),
            options=("effort",) if building.has_builder_levels(trt) else (),
            caches_engines=True,
            has_streams=True,
            has_profiler=True,
            dla_cores=dla_cores,
            telemetry="gpu",
            gpu=self._gpu,
            details={
                "cuda_binding": self._cuda.name,
                "api": self._calls.name,
                "strongly_typed": building.is_strongly_typed(trt),
                "has_builder_levels": building.has_builder_levels(trt),
                "dla_cores": dla_cores,
            },
            title="TensorRT",
            checks=(("CUDA binding", self._cuda.name + limit),),
            adopts=("engine", "plan", "trt"),
            build_settings=tuple(key for key in self.settings if key != "plugins"),
            tunings=tensorrt_settings.TUNINGS,
            likely_tunings=tensorrt_settings.LIKELY_TUNINGS,
            rewrites=tensorrt_settings.REWRITES,
            takes_ranges=self._dla is None,  # the DLA runs only fixed sizes
            # TensorRT 7 has too few operators for a transformer's step.
            generates=None if building.is_before(trt, 8) else "tensorrt",
            generation_precisions=floats,
            generation_tunings=dict.fromkeys(floats, tensorrt_settings.GENERATION_TUNINGS),
        )

    def load(self, spec: Fields) -> Optional[Engine]:
        plan, notes = self._cache.get_engine(self._engine_file(spec))
        if plan is None:
            return None
        facts = {"cached": True, "sha256": notes["sha256"]}
        if self._dla is not None:
            if not notes.get("dla_layers"):
                return None
            facts["dla_layers"] = notes["dla_layers"]
        try:
            return self._start(plan, spec, facts)
        except Exception:  # stale in a way that its key does not show, as after an upgrade of cuDNN
            return None

    def build(self, request: Message) -> Engine:
        spec, trt, builder = request.fields, self._trt, self._started_builder()
        start, engine_file = time.perf_counter(), self._engine_file(spec)
        self._logger.skipped = ""
        del self._logger.errors[:]
        model = spec.get("path") or request.payload
        network, parser = building.parse(trt, self._logger, builder, model, bool(spec.get("external")))
        config = building.configure(trt, builder, spec["precision"], spec["effort"], self._workspace())
        tensorrt_settings.apply(trt, config, network, chosen(spec))
        building.allow_varying_sizes(builder, config, network, spec.get("ranges") or {})
        in_fp32, in_fp16 = (spec.get(key) or [] for key in ("fp32_tensors", "fp16_tensors"))
        building.hold_precisions(trt, config, network, in_fp32, in_fp16)
        facts: Fields = {}
        if self._dla is not None:
            facts["dla_layers"] = building.place_on_dla(trt, config, network, self._dla)
        timings_file = key_of(self._platform, spec["effort"]) + ".timings"
        # A rebuild skips the timing cache, or it would only repeat the first build's choice of kernels.
        timings = None
        if not spec.get("rebuild"):
            timings = building.attach_timing_cache(config, self._cache.get(timings_file))
        follower = follow_build(trt, self._logger, config, network)
        plan = building.build_plan(self._logger, builder, network, config)
        seconds = time.perf_counter() - start
        effort = f"{spec['effort']} effort"
        if timings is not None:
            self._cache.put(timings_file, memoryview(timings.serialize()), {"label": effort})
        del network, parser, config, follower
        facts = self._cache.put_engine(engine_file, plan, facts, f"{spec['label']}, {effort}")
        engine = self._start(plan, spec, dict(facts, build_seconds=seconds))
        if engine is None:
            raise self._logger.failure("load the engine that it built")
        return engine

    def adopt(self, request: Message) -> Engine:
        spec = request.fields
        tensorrt_settings.load_plugins(chosen(spec))
        plan = self._plan_in(graph_of(request))
        start = time.perf_counter()
        engine = self._load_named(plan)
        calls = calls_for(self._calls, engine, spec["shapes"], spec.get("output_shapes") or {})
        started = TensorRTEngine(
            self._cuda,
            calls,
            self._logger,
            engine,
            dict(_facts_of(plan, spec), load_options=how_it_is_called(calls, engine)),
            shapes=spec["shapes"],
            widens=True,
            load_again=lambda: self._load_named(self._plan_in(graph_of(request))),
        )
        started.facts.update(
            load_seconds=time.perf_counter() - start, layers=inspect_layers(self._trt, engine)
        )
        return started

    def decoder(self, engines: Mapping[str, Engine], sizes: Sizes, spec: Fields) -> Decoder:
        parts = {name: part.engine for name, part in engines.items() if isinstance(part, Part)}
        return TensorRTDecoder(self._cuda, self._calls, self._logger, parts, sizes)

    def bandwidth(self) -> float:
        return copy_bandwidth(self._cuda)

    def _plan_in(self, content: bytes) -> bytes:
        notes, offset = ultralytics_header(content)
        if notes.get("dla") is not None and self._dla is None:
            raise Failure(
                "the engine was built for the DLA, so its figures would not be this GPU's. Run it on a "
                "device that has `dla` in devices.toml."
            )
        return content[offset:]

    def _load_named(self, plan: bytes) -> Any:
        """Loads a file that the user named. Only that may hold code, as version-compatible plans do."""
        del self._logger.errors[:]
        engine = self._deserialize(plan, allows_host_code=True)
        if engine is None:
            platform = f"{self._trt.__version__} on {self._gpu['gpu']}"
            cause = why_not_loaded(plan, self._logger.errors, platform)
            raise Failure(f"{self._logger.failure('load the engine')} {cause}")
        return engine

    def _started_builder(self) -> Any:
        """Returns the builder, creating it on first use.

        Creating a builder takes over ten seconds on TensorRT 8.6, and a cached engine does not need one.
        """
        if self._builder is None:
            self._builder = self._trt.Builder(self._logger)
        return self._builder

    def _ability(self, name: str, on_a_recent_pc: Any) -> Any:
        if float(self._gpu["compute_capability"]) >= 7.5 and not self._board:
            return on_a_recent_pc
        return getattr(self._started_builder(), name, on_a_recent_pc)

    def _workspace(self) -> int:
        """Returns half of the free memory, because a Jetson's GPU shares memory with everything else."""
        # On a Jetson, CUDA counts the page cache as used, and receiving a graph has just filled it.
        shared = hardware.memory_bytes("Available") if self._board else None
        return (shared or self._cuda.free_memory()) // 2

    def _precisions(self) -> Names:
        has_fp16 = self._ability("platform_has_fast_fp16", True)
        # A higher compute capability does not imply INT8: 6.1 has it, but a TX2's 6.2 does not.
        has_int8 = self._gpu["compute_capability"] not in _WITHOUT_INT8 and self._ability(
            "platform_has_fast_int8", True
        )
        capability, on_gpu = float(self._gpu["compute_capability"]), self._dla is None
        # TensorRT 8.6 defines FP8 but has no kernels for it. They came after BF16, so test for BF16.
        has_newer_types = hasattr(self._trt.DataType, "BF16") and on_gpu
        offered = {
            "fp32": on_gpu,
            "tf32": on_gpu and capability >= 8.0,
            "fp16": has_fp16,
            "bf16": has_newer_types and capability >= 8.0,
            "int8": has_int8,
            "fp8": has_newer_types and capability >= 8.9,
        }
        return tuple(name for name, has in offered.items() if has)

    def _refusals(self, name: str, offered: Names) -> Dict[str, str]:
        where = "GPU" if self._dla is None else "DLA"
        version = self._trt.__version__
        refusals = {}
        if not building.has_builder_levels(self._trt):
            refusals["effort"] = f"TensorRT {version} has no builder levels"
        if building.is_before(self._trt, 8, 5):
            refusals["pixels"] = (
                f"--in-engine pixels needs the uint8 inputs of TensorRT 8.5, and this is {version}"
            )
        for precision in ("fp32", "tf32", "fp16", "bf16", "int8", "fp8"):
            is_quantized = precision in ("int8", "fp8")
            if precision not in offered:
                refusals[precision] = f"{name} has no fast {precision} on this {where}"
                if precision in _NEEDS and where == "GPU":
                    refusals[precision] += f" (it needs {_NEEDS[precision]})"
            elif is_quantized and where == "DLA":
                refusals[precision] = (
                    f"the DLA does not take {precision} as Q/DQ nodes, which is the only form that bench "
                    "writes"
                )
            elif is_quantized and building.is_before(self._trt, 8):
                refusals[precision] = (
                    f"{precision} with a scale for each channel needs TensorRT 8, and this is {version}"
                )
        return refusals

    def _engine_file(self, spec: Fields) -> str:
        parts = [_BUILD_RULES, self._platform, spec["graph_sha256"], spec["options_sha256"]]
        plugins = tensorrt_settings.load_plugins(chosen(spec))
        if spec.get("ranges"):
            parts.append(spec["ranges"])
        return key_of(*parts, self._dla is not None, spec.get("rebuild") or 0, *plugins) + ".engine"

    def _deserialize(self, plan: Any, allows_host_code: bool = False) -> Any:
        if self._dla is not None:
            self._runtime.DLA_core = self._dla
        if hasattr(self._runtime, "engine_host_code_allowed"):  # from TensorRT 8.6
            self._runtime.engine_host_code_allowed = allows_host_code
        with self._logger.listening():
            return self._runtime.deserialize_cuda_engine(plan)

    def _start(self, plan: Any, spec: Fields, facts: Fields) -> Optional[Engine]:
        start = time.perf_counter()
        engine = self._deserialize(plan)
        if engine is None:
            return None
        facts = dict(facts, **_facts_of(plan, spec))
        if spec.get("is_part"):
            return Part(engine, dict(facts, load_seconds=time.perf_counter() - start))
        started = TensorRTEngine(
            self._cuda,
            self._calls,
            self._logger,
            engine,
            facts,
            shapes={name: most for name, (_, _, most) in (spec.get("ranges") or {}).items()},
            widens="output_type" in chosen(spec),
            load_again=lambda: self._deserialize(engine.serialize()),
        )
        facts.update(load_seconds=time.perf_counter() - start, layers=inspect_layers(self._trt, engine))
        return started


def _facts_of(plan: Any, spec: Fields) -> Fields:
    return {
        "bytes": memoryview(plan).nbytes,
        "file_type": "engine",
        "input_scales": spec.get("input_scales") or {},
    }
