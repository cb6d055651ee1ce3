"""Says which parts of `program/` load a result's engine, with which settings, and what they need."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bench.agent.backends import onnxruntime_providers as providers
from bench.agent.backends.pytorch_settings import compiler_options
from bench.agent.backends.settings import OFF, ON
from bench.agent.llamacpp_home import VARIABLE
from bench.agent.wire import MAIN
from bench.core.errors import BenchError
from bench.results.schema import Result
from bench.shipping.decoders import file_of

_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_CORES = {"any": "ANY_CORE", "performance": "PCORE_ONLY", "efficient": "ECORE_ONLY"}


@dataclass(frozen=True)
class Runtime:
    module: str  # the file of `program/` that defines `Engine` and `Decoder`
    packages: list[str]  # for pip
    settings: Mapping[str, Any]
    forms: Mapping[str, str] = field(default_factory=dict)  # another file for any class that has two forms
    note: str = ""  # how to get what pip does not give
    needs_its_release: bool = False
    copied: Mapping[str, str] = field(default_factory=dict)  # modules that go in the folder whole, by file
    renamed: Mapping[str, str] = field(default_factory=dict)  # import statements that differ for this result


def runtime_of(result: Result) -> Runtime | None:
    """Returns None for the engine of a plugin's runtime, which only that plugin can load."""
    # A result from before the type of the file was stored is always TensorRT's.
    describe = _BY_FILE_TYPE.get(result.engine.file_type or "engine")
    return describe(result, result.options or {}) if describe else None


def _pinned(package: str, result: Result, sign: str = "==") -> str:
    """The version comes from a result, which anyone may have written, and goes into a command."""
    version = re.match(r"\d+(\.\d+)*", result.backend.version)
    return f"{package}{sign}{version[0]}" if version else package


def _onnx_runtime(result: Result, options: Mapping[str, Any]) -> Runtime:
    provider = str(result.backend.details.get("provider") or providers.CPU)
    threads, load_options = result.thread_count or 0, dict(result.engine.load_options or {})
    if "spinning" in options:
        load_options["session.intra_op.allow_spinning"] = str(int(options["spinning"] == ON))
    level = _LEVELS.get(options.get("optimization", ""))
    settings = {
        "PROVIDER": provider,
        "HAS_PROVIDER": provider != providers.CPU,
        "PROVIDER_OPTIONS": providers.options_for(
            provider, threads, options.get("provider_options"), result.precision
        ),
        "LOAD_OPTIONS": load_options,
        "OPTIMIZATION": level and f"ORT_{level}",
        "IS_8_BIT": result.is_quantized and result.device.is_cpu,
        "IS_ON_NVIDIA": providers.is_nvidia(provider),
    }
    if provider != providers.CPU and not providers.is_nvidia(provider):
        note = "Install the build of ONNX Runtime that has the provider in run.py."
        return Runtime("onnxruntime_engine", [], settings, note=note)
    package = "onnxruntime" if provider == providers.CPU else "onnxruntime-gpu"
    if result.workload.generates:  # its fused operators are new
        package = _pinned(package, result, ">=")
    return Runtime("onnxruntime_engine", [package], settings)


def _openvino(result: Result, options: Mapping[str, Any]) -> Runtime:
    config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", **(result.engine.load_options or {})}
    if result.device.is_cpu and result.thread_count:
        config |= {"INFERENCE_NUM_THREADS": result.thread_count, "ENABLE_HYPER_THREADING": True}
    if cores := _CORES.get(options.get("cores", "")):
        config["SCHEDULING_CORE_TYPE"] = cores
    if "pinning" in options:
        config["ENABLE_CPU_PINNING"] = options["pinning"] == ON
    settings = {"CHIP": str(result.backend.details.get("chip", "cpu")).upper(), "LOAD_OPTIONS": config}
    return Runtime("openvino_engine", [_pinned("openvino", result)], settings, needs_its_release=True)


def _pytorch(result: Result, options: Mapping[str, Any]) -> Runtime:
    main = (result.engine.parts or {}).get(MAIN)
    compiling = compiler_options(options)
    settings = {
        "CHIP": "cpu" if result.device.is_cpu else "cuda:0",
        "IS_ON_NVIDIA": not result.device.is_cpu,
        "ALLOWS_TF32": result.precision == "tf32",
        "IS_4_BIT": result.precision == "int4",
        "IS_CHANNELS_LAST": options.get("channels_last") == ON,
        "TAKES_FP16": options.get("input_type") == "fp16",
        "GIVES_FP16": options.get("output_type") == "fp16",
        "SKIPS_CUDNN_ATTENTION": options.get("cudnn_attention", ON) != ON,
        "IS_COMPILED": compiling is not None,
        "COMPILER_OPTIONS": compiling or {},
        "CACHE_TYPE": main and main.settings.get("cache_type"),
        "CACHE_SHAPES": main and main.settings.get("cache_shapes"),
    }
    return Runtime("pytorch_engine", [_pinned("torch", result)], settings)


def _tensorrt(result: Result, options: Mapping[str, Any]) -> Runtime:
    details, how = result.backend.details, result.engine.load_options or {}
    settings = {
        "INPUT_SCALES": result.engine.input_scales,
        "PLUGINS": [path.strip() for path in options.get("plugins", "").split(",") if path],
        "PROFILE": int(how["profile"]) if how.get("profile", "").isdecimal() else 0,
        "HAS_PROFILES": "profile" in how,
        "HAS_IMPLICIT_BATCH": "implicit_batch" in how,
        "HAS_LAYOUTS": "layouts" in how or bool({"input_layout", "output_layout"} & options.keys()),
        "IS_ON_THE_DLA": bool(result.engine.dla_layers),
    }
    forms, binding = {}, "cuda-bindings"
    if details.get("api") == "bindings" or "implicit_batch" in how:
        forms["Context"] = "tensorrt_bindings"
    if details.get("cuda_binding") == "pycuda":
        forms["Gpu"], binding = "cuda_pycuda", "pycuda"
    elif cuda := re.match(r"(1[2-9])\.", str(result.device.details.get("cuda_driver"))):
        binding += f"=={cuda[1]}.*"
    elif str(result.device.details.get("cuda_driver")).startswith("11."):
        binding = "cuda-python==11.8.2"
    if result.device.details.get("l4t"):
        note = "TensorRT comes with JetPack: sudo apt-get install python3-libnvinfer"
        return Runtime("tensorrt_engine", [binding], settings, forms, note, needs_its_release=True)
    package = result.backend.name if re.fullmatch(r"tensorrt[\w-]*", result.backend.name) else "tensorrt"
    renamed = {"import tensorrt as trt": f"import {package.replace('-', '_')} as trt"}
    return Runtime(
        "tensorrt_engine",
        [_pinned(package, result) + ".*", binding],
        settings,
        forms,
        needs_its_release=True,
        renamed=renamed,
    )


def _llamacpp(result: Result, options: Mapping[str, Any]) -> Runtime:
    is_exact = result.precision == "fp32"  # its flash attention rounds the keys and values to fp16
    attention = {ON: "ENABLED", OFF: "DISABLED"}.get(OFF if is_exact else options.get("flash_attention", ""))
    settings = {
        "CHIP": "cpu" if result.device.is_cpu else "gpu",
        "CACHE_TYPE": "GGML_TYPE_F32" if is_exact else "GGML_TYPE_F16",
        "FLASH_ATTENTION": f"LLAMA_FLASH_ATTN_TYPE_{attention or 'AUTO'}",
    }
    note = (
        f"Install llama.cpp, as with `conda install -c conda-forge llama.cpp`, and set {VARIABLE} to the "
        "folder that has its include and lib."
    )
    copied = {"c_headers.py": "bench.agent.backends.c_headers"}
    return Runtime("llamacpp_engine", [], settings, note=note, copied=copied)


def _litert(result: Result, options: Mapping[str, Any]) -> Runtime:
    return Runtime("litert_engine", [_pinned("ai-edge-litert", result, ">=")], {})


def _ncnn(result: Result, options: Mapping[str, Any]) -> Runtime:
    blobs: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}
    switches: dict[str, Any] = {}
    for key, text in (result.engine.load_options or {}).items():
        side, _, name = key.partition(" ")
        try:
            blobs.get(side, switches)[name or key] = json.loads(text)
        except ValueError:
            raise BenchError(
                f"The result's load_options are damaged. Run it again: {result.command}"
            ) from None
    weights = file_of(MAIN, "bin") if result.engine.weights_sha256 else os.devnull
    settings = {"WEIGHTS": weights, "BLOBS": blobs, "LOAD_OPTIONS": switches}
    return Runtime("ncnn_engine", [_pinned("ncnn", result, ">=")], settings)


_BY_FILE_TYPE: dict[str, Callable[[Result, Mapping[str, Any]], Runtime]] = {
    "onnx": _onnx_runtime,
    "blob": _openvino,
    "pt2": _pytorch,
    "engine": _tensorrt,
    "gguf": _llamacpp,
    "tflite": _litert,
    "param": _ncnn,
}
