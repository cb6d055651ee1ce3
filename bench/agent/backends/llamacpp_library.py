"""Opens llama.cpp's C library. Its structs change between builds, so they are read from its own headers."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any, List

from ..errors import Failure
from ..llamacpp_home import HEADERS, INSTALL, VARIABLE, library_in
from .c_headers import Headers, NotUnderstood

_HEADER_FILES = ("llama.h", "ggml.h", "ggml-backend.h")
# The functions that are called, and how many arguments each is given.
_FUNCTIONS = {
    "ggml_backend_dev_backend_reg": 1,
    "ggml_backend_dev_by_type": 1,
    "ggml_backend_dev_description": 1,
    "ggml_backend_dev_memory": 3,
    "ggml_backend_load_all_from_path": 1,
    "ggml_backend_reg_get_proc_address": 2,
    "ggml_threadpool_params_default": 1,
    "ggml_version": 0,
    "llama_attach_threadpool": 3,
    "llama_backend_init": 0,
    "llama_context_default_params": 0,
    "llama_decode": 2,
    "llama_free": 1,
    "llama_get_logits": 1,
    "llama_get_memory": 1,
    "llama_init_from_model": 2,
    "llama_log_set": 2,
    "llama_max_parallel_sequences": 0,
    "llama_memory_clear": 2,
    "llama_model_default_params": 0,
    "llama_model_free": 1,
    "llama_model_get_vocab": 1,
    "llama_model_load_from_file": 2,
    "llama_n_seq_max": 1,
    "llama_n_threads": 1,
    "llama_print_system_info": 0,
    "llama_vocab_n_tokens": 1,
}
_FIELDS = {
    "llama_model_params": "devices n_gpu_layers",
    "llama_context_params": "n_ctx n_batch n_seq_max n_threads n_threads_batch flash_attn_type "
    "type_k type_v swa_full",
    "llama_batch": "n_tokens token pos n_seq_id seq_id logits",
}
_Logger = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


class Library:
    """`c` has the functions. The library's log is hidden, but for the errors that `cause` returns."""

    def __init__(self, folder: Path) -> None:
        self.path, self._folder = library_in(folder), folder
        if not self.path.exists():
            raise Failure(f"llama.cpp is not installed in {folder}. {INSTALL}")
        # It would otherwise start a debugger when it aborts, and bury its own last words.
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")
        try:
            self.headers = Headers(
                "".join((folder / HEADERS / name).read_text("utf-8", "replace") for name in _HEADER_FILES)
            )
            self.c: Any = ctypes.CDLL(str(self.path))
            self._declare()
            self._require_defaults()
            self._error_level = self.headers.constant("GGML_LOG_LEVEL_ERROR")
        except (OSError, AttributeError, NotUnderstood) as error:
            raise Failure(
                f"the llama.cpp in {folder} cannot be used: {error}. Delete that folder, or set {VARIABLE} "
                f"to another. {INSTALL}"
            ) from None
        self._errors: List[str] = []
        self._logger = _Logger(self._log)
        self.c.llama_log_set(self._logger, None)
        for place in (self.path.parent, folder / "bin"):
            if not self.device("CPU"):  # some builds keep their kernels in libraries that are loaded later
                self.c.ggml_backend_load_all_from_path(os.fsencode(str(place)))
        if not self.device("CPU"):
            raise Failure(f"the llama.cpp in {folder} has no kernels for this CPU. Delete it. {INSTALL}")
        self.c.llama_backend_init()

    @property
    def version(self) -> str:
        """The library does not know its own build's number in every build, but the names of its files do."""
        packages = [path.name for path in self._folder.glob("conda-meta/llama.cpp-*.json")]
        found = re.search(r"(?:cpp-|\.so\.(?:0\.0\.)?)(\d[\d.]*)", (*packages, self.path.resolve().name)[0])
        return found.group(1) if found else "ggml " + self.c.ggml_version().decode()

    @property
    def features(self) -> List[str]:
        """The instruction sets and options that the CPU's kernels were compiled with, such as AVX2."""
        return re.findall(r"(\w+) = 1\b", self.c.llama_print_system_info().decode().rpartition("CPU :")[2])

    def device(self, kind: str) -> Any:
        """Returns the first device of the kind CPU, GPU or IGPU, or None."""
        return self.c.ggml_backend_dev_by_type(self.headers.constant("GGML_BACKEND_DEVICE_TYPE_" + kind))

    def cpu_function(self, name: str, result: Any) -> Any:
        """Returns a function of the CPU's kernels that takes one pointer."""
        kernels = self.c.ggml_backend_dev_backend_reg(self.device("CPU"))
        address = self.c.ggml_backend_reg_get_proc_address(kernels, name.encode())
        return ctypes.CFUNCTYPE(result, ctypes.c_void_p)(address)

    def cause(self) -> str:
        """Returns the errors that were logged since the last call."""
        lines, self._errors = self._errors, []
        causes = [re.sub(r"^\w+: ", "", " ".join(line.split())).rstrip(".") for line in lines]
        return "; ".join(causes[:2])[:1000] or "it gave no reason"

    def _log(self, level: int, text: bytes, data: Any) -> None:
        if level == self._error_level:
            self._errors.append(text.decode(errors="replace"))

    def _declare(self) -> None:
        for name, count in _FUNCTIONS.items():
            function = getattr(self.c, name)
            function.restype, function.argtypes = self.headers.signature(name)
            if len(function.argtypes) != count:
                raise NotUnderstood(f"{name} takes other arguments than in the builds that bench knows")
        for name, fields in _FIELDS.items():
            missing = [field for field in fields.split() if not hasattr(self.headers.struct(name), field)]
            if missing:
                raise NotUnderstood(f"its {name} has no {missing[0]}")

    def _require_defaults(self) -> None:
        """Looks for known values along the struct, which the headers of another build would misplace."""
        kind, function = self.headers.struct("llama_context_params"), self.c["llama_context_default_params"]
        # The library's struct may be the larger, and must have room.
        fields = [("usual", kind), ("beyond", ctypes.c_char * 4096)]
        function.restype = type("Roomy", (ctypes.Structure,), {"_fields_": fields})
        usual, half = function().usual, self.headers.constant("GGML_TYPE_F16")
        found = (usual.n_seq_max, usual.flash_attn_type, usual.type_k, usual.type_v, usual.offload_kqv)
        expected = (1, self.headers.constant("LLAMA_FLASH_ATTN_TYPE_AUTO"), half, half, True)
        if found != expected or not 0 < usual.n_threads == usual.n_threads_batch:
            raise NotUnderstood("its headers are not those of its library")
