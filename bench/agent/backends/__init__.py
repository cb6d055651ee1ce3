"""The runtimes that a device can offer."""

from typing import List, Tuple

from .. import hardware
from ..errors import Failure
from ..wire import Fields
from .base import Backend
from .caffe_cpu import CaffeBackend
from .onnxruntime_cpu import OnnxRuntimeBackend
from .tensorrt_gpu import TensorRTBackend

_BACKENDS = {"tensorrt": TensorRTBackend, "onnxruntime": OnnxRuntimeBackend, "caffe": CaffeBackend}


def open_backend(name: str, options: Fields) -> Tuple[Backend, List[str]]:
    """The backend, and what the user should know about the choice."""
    if name != "auto":
        return _BACKENDS[name](options), []
    try:
        return TensorRTBackend(options), []
    except Failure as failure:
        note = "This machine has an NVIDIA GPU, but the CPU is being measured, because {}".format(failure)
        try:
            return OnnxRuntimeBackend(options), [note] if hardware.describe()["has_nvidia_gpu"] else []
        except Failure:
            raise failure from None
