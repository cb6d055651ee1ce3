"""Finds ONNX Runtime's execution providers by name, and knows what hardware each runs on."""

import os
from typing import Dict, Optional, Sequence, Tuple

from ..cuda import choose_gpu, open_cuda
from ..errors import Failure
from ..hardware import or_unknown
from ..wire import Fields

CPU = "CPUExecutionProvider"
PRECISIONS = {"cpu": ("fp32", "int8"), "gpu": ("fp32", "fp16"), "npu": ("fp32", "fp16", "int8")}
_NVIDIA = ("cuda", "tensorrt", "nvtensorrtrtx")
_GPUS = (*_NVIDIA, "rocm", "migraphx", "dml", "webgpu")
_NPUS = ("qnn", "vitisai", "cann", "rknpu", "vsinpu", "nnapi", "coreml")


def _short(name: str) -> str:
    return name.lower().replace("executionprovider", "")


def is_nvidia(name: str) -> bool:
    return _short(name) in _NVIDIA


def kind_of(name: str) -> str:
    if _short(name) in _GPUS:
        return "gpu"
    return "npu" if _short(name) in _NPUS else "cpu"


def find(wanted: Optional[str], available: Sequence[str]) -> str:
    """Returns the provider's full name. `wanted` may be in any letter case, and may leave out the ending."""
    for name in available:
        if _short(name) == _short(wanted or CPU):
            return name
    raise Failure(
        f'this ONNX Runtime has no provider "{wanted}", only {", ".join(available)}. Install the package '
        "that has it, such as onnxruntime-gpu, or change `provider`."
    )


def refusals(name: str) -> Dict[str, str]:
    refused = {}
    if kind_of(name) != "cpu":
        refused["threads"] = f"{name} does not run on the CPU"
    if _short(name) == "tensorrt":
        refused["keep_fp32"] = f"{name} chooses the layers that stay in fp32 itself"
    return refused


def options_for(name: str, threads: int, given: Optional[str], precision: Optional[str]) -> Dict[str, str]:
    own = {}
    if _short(name) == "tensorrt" and precision == "fp16":  # TensorRT 8 takes a graph's types only as hints
        own = {"trt_fp16_enable": "True"}
    if _short(name) == "openvino":  # by itself it would choose its own chip, precision and threads
        own = {"device_type": "CPU", "precision": "ACCURACY", "num_of_threads": str(threads)}
    return dict(own, **dict(pair.split(":", 1) for pair in given.split(";"))) if given else own


def open_nvidia_gpu(options: Fields) -> Tuple[Optional[str], Optional[Fields]]:
    """Returns the GPU's address and its facts, which are known only if the device has a CUDA binding."""
    if options.get("gpu") is not None:
        choose_gpu(str(options["gpu"]))
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # these providers would compute fp32 in TF32
    cuda = or_unknown(lambda: open_cuda(options.get("cuda")))
    return (or_unknown(cuda.pci_address) or "integrated", cuda.describe()) if cuda else (None, None)
