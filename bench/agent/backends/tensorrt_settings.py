"""TensorRT's keys for --option, and what each does to a build."""

import ctypes
import hashlib
import os
from typing import Any, Dict, List, Mapping

from ..errors import Failure, Unsupported
from . import settings
from .tensorrt_layouts import LAYOUTS, LINEAR

SETTINGS = {
    "workspace": settings.mebibytes(),
    "sparsity": settings.switch(),
    "aux_streams": settings.whole_number(64),
    # The host writes the types into the graph, since newer TensorRT takes them from nowhere else.
    "input_type": settings.one_of("fp32", "fp16", "int8"),
    "output_type": settings.one_of("fp32", "fp16"),
    "input_layout": settings.one_of(LINEAR, *LAYOUTS),
    "output_layout": settings.one_of(LINEAR, *LAYOUTS),
    "plugins": settings.matching(
        r"[^,]+(,[^,]+)*", "the libraries' paths on the device, with commas between"
    ),
}

REWRITES = ("attention", "gelu", "linear", "resizes")

# What `bench tune` tries, most promising first.
TUNINGS = (
    "input_type=int8",
    "input_type=fp16 output_type=fp16",
    "input_type=fp16 input_layout=hwc8",
    "aux_streams=0",
    "aux_streams=4",
)
LIKELY_TUNINGS = ("input_type=int8", "input_type=fp16 output_type=fp16")
GENERATION_TUNINGS = ("aux_streams=0",)


def refusals(trt: Any) -> Dict[str, str]:
    has = {
        "sparsity": hasattr(trt.BuilderFlag, "SPARSE_WEIGHTS"),
        "aux_streams": hasattr(trt.IBuilderConfig, "max_aux_streams"),
    }
    return {key: f"TensorRT {trt.__version__} has no {key}" for key in has if not has[key]}


def apply(trt: Any, config: Any, network: Any, chosen: Mapping[str, str]) -> None:
    if "workspace" in chosen:
        limit_workspace(trt, config, int(chosen["workspace"]) * 2**20)
    if chosen.get("sparsity") == settings.ON:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if "aux_streams" in chosen:
        config.max_aux_streams = int(chosen["aux_streams"])
    for side in ("input", "output"):
        if chosen.get(side + "_layout", LINEAR) != LINEAR:
            tensors = map(getattr(network, "get_" + side), range(getattr(network, f"num_{side}s")))
            _lay_out(trt, list(tensors), side, chosen[side + "_layout"])


def limit_workspace(trt: Any, config: Any, size: int) -> None:
    if hasattr(config, "set_memory_pool_limit"):
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size)
    else:
        config.max_workspace_size = size


def _lay_out(trt: Any, tensors: List[Any], side: str, layout: str) -> None:
    axes = LAYOUTS[layout].sides + 2
    suited = [t for t in tensors if len(t.shape) == axes and t.dtype in (trt.float32, trt.float16, trt.int8)]
    if not suited:
        raise Unsupported(f"the layout {layout} is for floats of {axes} axes, and no {side} is")
    if not hasattr(trt.TensorFormat, layout.upper()):
        raise Unsupported(f"TensorRT {trt.__version__} has no layout {layout}")
    for tensor in suited:
        tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, layout.upper()))


def load_plugins(chosen: Mapping[str, str]) -> List[str]:
    """Loads the plugin libraries, which register themselves, and returns the hash of each."""
    hashes = []
    for name in chosen["plugins"].split(",") if "plugins" in chosen else ():
        path = os.path.abspath(os.path.expanduser(name.strip()))
        try:
            with open(path, "rb") as file:
                hashes.append(hashlib.sha256(file.read()).hexdigest())
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise Failure(
                f"--option plugins: {name} cannot be loaded ({error.strerror or error}). Give the library's "
                "path on the device."
            ) from None
    return hashes
