"""The backend for llama.cpp, which generates tokens from GGUF files on a CPU or a GPU."""

import ctypes
import os
import re
import tempfile
from typing import ClassVar, Dict, Mapping, Tuple, cast

from .. import hardware
from ..errors import Failure, Unsupported
from ..llamacpp_home import INSTALL, INT4_SCHEMES, VARIABLE, home
from ..wire import MAIN, Fields, Message
from . import settings
from .base import Abilities, Backend, Engine, file_facts
from .decoding import Decoder, Sizes
from .llamacpp_decoder import GgufModel, LlamaDecoder
from .llamacpp_library import Library
from .settings import Setting

_FORMAT = "gguf"
_PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
_ONLY_GENERATES = (
    "llama.cpp only generates tokens, and this network runs in one pass. Choose another --device"
)
_ALL_LAYERS = 9999


class LlamaCppBackend(Backend):
    setup_advice = (
        "Run `pip install 'archbench[llamacpp]'`, then `bench install-llamacpp`. It needs a C++ compiler.",
        f"To use a build that you have, set {VARIABLE} to the folder that has its bin, include and lib.",
    )
    settings: ClassVar[Mapping[str, Setting]] = {
        "chip": settings.matching("cpu|gpu", "cpu or gpu", is_device_key=True, in_lower_case=True),
        "scheme": settings.one_of(*INT4_SCHEMES),
        "importance": settings.switch(),
        "flash_attention": settings.switch(),
    }

    @classmethod
    def wants_nvidia_gpus(cls, options: Fields) -> bool:
        return bool(options.get("chip") == "gpu")

    @staticmethod
    def inspect(options: Fields) -> Dict[str, Tuple[bool, str]]:
        try:
            return {"llama.cpp": (True, Library(home()).version)}
        except Failure as failure:
            return {"llama.cpp": (False, str(failure))}

    def __init__(self, options: Fields) -> None:
        self._library, self._gpu = Library(home()), None
        if options.get("chip") == "gpu":
            self._gpu = self._library.device("GPU") or self._library.device("IGPU")
            if not self._gpu:
                raise Failure(
                    f"the llama.cpp in {home()} finds no GPU. Delete that folder, and run "
                    "`CMAKE_ARGS=-DGGML_CUDA=ON bench install-llamacpp`, or change `chip`."
                )
            self.gpu_address = "llamacpp-gpu"

    def abilities(self) -> Abilities:
        library, features = self._library, self._library.features
        details = {"ggml": library.c.ggml_version().decode(), "kernels": " ".join(features)}
        attention = ("flash_attention=off",)  # by default it is on wherever it can be
        return Abilities(
            "llamacpp",
            library.version,
            kind="gpu" if self._gpu else "cpu",
            precisions=(),
            refusals=dict.fromkeys((*_PRECISIONS, "tf32", "fp8"), _ONLY_GENERATES),
            graph=_FORMAT,
            opset=None,
            options=("threads",),
            gpu=self._gpu_facts() if self._gpu else {},
            details=dict(details, threads=hardware.usable_cores()),
            title="llama.cpp",
            checks=(("library", f"{library.path}, with {details['kernels']}"),),
            adopts=(_FORMAT,),
            build_settings=("scheme", "importance"),
            generates=_FORMAT,
            generation_precisions=_PRECISIONS,
            generation_tunings={
                **dict.fromkeys(("fp16", "bf16", "int8"), attention),
                "int4": ("scheme=q4_0", "scheme=q4_k_m", *attention),
            },
        )

    def build(self, request: Message) -> Engine:
        if request.fields.get("path"):
            return self._opened(request.fields["path"], request)
        with tempfile.NamedTemporaryFile(suffix="." + _FORMAT) as file:  # it stays mapped once it is deleted
            file.write(request.payload)
            file.flush()
            return self._opened(file.name, request)

    def adopt(self, request: Message) -> Engine:
        return self.build(request)

    def decoder(self, engines: Mapping[str, Engine], sizes: Sizes, spec: Fields) -> Decoder:
        return LlamaDecoder(cast(GgufModel, engines[MAIN]), sizes, spec)

    def _opened(self, path: str, request: Message) -> Engine:
        library = self._library
        parameters, devices = library.c.llama_model_default_params(), (ctypes.c_void_p * 2)(self._gpu, None)
        parameters.devices = ctypes.addressof(devices)  # it would otherwise use every GPU that it finds
        parameters.n_gpu_layers = _ALL_LAYERS if self._gpu else 0
        handle = library.c.llama_model_load_from_file(os.fsencode(path), parameters)
        if not handle:
            cause = library.cause()
            unknown = re.search(r"unknown model architecture: '(.*?)'", cause)
            if unknown:
                raise Unsupported(f'llama.cpp {library.version} lacks the architecture "{unknown.group(1)}"')
            raise Failure(
                f"llama.cpp {library.version} could not load the model: {cause}. The file is damaged, or is "
                "for another release."
            )
        threads = request.fields.get("threads") or hardware.usable_cores()
        facts = dict(file_facts(request, _FORMAT), bytes=os.path.getsize(path), threads=threads)
        if not self._gpu and "avx2" in hardware.cpu_flags() and "AVX2" not in library.features:
            facts["warning"] = (
                "This build of llama.cpp does not use the CPU's AVX2, so it is slower than llama.cpp can be. "
                f"Unset {VARIABLE}, or delete its folder. {INSTALL}"
            )
        return GgufModel(library, handle, facts)

    def _gpu_facts(self) -> Fields:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._library.c.ggml_backend_dev_memory(self._gpu, ctypes.byref(free), ctypes.byref(total))
        name = self._library.c.ggml_backend_dev_description(self._gpu).decode(errors="replace")
        return {"gpu": name, "gpu_memory_bytes": total.value}
