"""Runs a shipped model on llama.cpp's C library."""

import ctypes
import os
import runpy
from typing import Any, List

import numpy as np

from bench.agent.llamacpp_home import home, library_in

from .settings import CACHE_TYPE, CHIP, ENGINE, FLASH_ATTENTION, FOLDER, THREADS


class Decoder:
    """llama.cpp's structs change between builds, so c_headers.py reads them from the library's headers."""

    def __init__(self) -> None:
        folder = home()
        if not library_in(folder).exists():
            raise ImportError(f"there is no {library_in(folder)}")
        names = ("llama.h", "ggml.h", "ggml-backend.h")
        text = "".join((folder / "include" / name).read_text("utf-8", "replace") for name in names)
        self.headers = runpy.run_path(str(FOLDER / "c_headers.py"))["Headers"](text)
        self.library, self.context = ctypes.CDLL(str(library_in(folder))), None
        self.functions: Any = {}
        self.logger = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(self.log)
        self.call("llama_log_set", self.logger, None)
        for place in (library_in(folder).parent, folder / "bin"):
            if not self.device("CPU"):  # some builds keep their kernels in libraries that are loaded later
                self.call("ggml_backend_load_all_from_path", os.fsencode(str(place)))
        self.call("llama_backend_init")
        gpu = (self.device("GPU") or self.device("IGPU")) if CHIP == "gpu" else None
        if CHIP == "gpu" and not gpu:
            raise RuntimeError("this build of llama.cpp finds no GPU")
        settings, self.devices = self.call("llama_model_default_params"), (ctypes.c_void_p * 2)(gpu, None)
        settings.devices, settings.n_gpu_layers = ctypes.addressof(self.devices), 9999 if gpu else 0
        self.model = self.call("llama_model_load_from_file", os.fsencode(str(FOLDER / ENGINE)), settings)
        if not self.model:
            raise RuntimeError("llama.cpp refuses it")
        self.vocabulary = self.call("llama_vocab_n_tokens", self.call("llama_model_get_vocab", self.model))

    def call(self, name: str, *arguments: Any) -> Any:
        if name not in self.functions:
            self.functions[name] = function = getattr(self.library, name)
            function.restype, function.argtypes = self.headers.signature(name)
        return self.functions[name](*arguments)

    def log(self, level: int, text: bytes, data: Any) -> None:
        if level == self.headers.constant("GGML_LOG_LEVEL_ERROR"):
            os.write(2, text)

    def device(self, kind: str) -> Any:
        kind_number = self.headers.constant("GGML_BACKEND_DEVICE_TYPE_" + kind)
        return self.call("ggml_backend_dev_by_type", kind_number)

    def start(self, capacity: int, encoder_input: Any = None) -> None:
        if self.context:
            self.call("llama_free", self.context)
        settings = self.call("llama_context_default_params")
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.type_k = settings.type_v = self.headers.constant(CACHE_TYPE)
        settings.flash_attn_type = self.headers.constant(FLASH_ATTENTION)
        self.context = self.call("llama_init_from_model", self.model, settings)
        if not self.context:
            raise RuntimeError("llama.cpp could not make its cache")

    def feed(self, tokens: List[int], position: int) -> Any:
        """Runs tokens that have `position` others before them, and returns the logits of the last."""
        ids = np.array(tokens, np.int32)
        if self.call(
            "llama_decode", self.context, self.call("llama_batch_get_one", ids.ctypes.data, len(ids))
        ):
            raise RuntimeError("llama.cpp could not decode")
        address = self.call("llama_get_logits_ith", self.context, -1)
        return np.array((ctypes.c_float * self.vocabulary).from_address(address))
