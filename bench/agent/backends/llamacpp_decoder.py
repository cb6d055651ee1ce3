"""Generates with llama.cpp. Each row of a batch is a sequence, with a cache of its own."""

import ctypes
import math
from typing import Any

import numpy as np

from ..errors import Failure, Unsupported
from ..wire import Arrays, Fields
from . import settings
from .base import Engine
from .decoding import TOKENS, HostDecoder, Sizes
from .llamacpp_library import Library

_CACHE_STEP = 256  # llama.cpp takes a sequence's cache in whole multiples of this many positions


class GgufModel(Engine):
    def __init__(self, library: Library, handle: int, facts: Fields) -> None:
        self.library, self.handle, self.facts = library, handle, facts

    def close(self) -> None:
        self.library.c.llama_model_free(self.handle)


class Batch:
    """The same number of tokens for each row, in the arrays that llama.cpp reads."""

    def __init__(self, library: Library, rows: int, length: int) -> None:
        self.tokens = np.zeros((rows, length), np.int32)
        self.positions = np.tile(np.arange(length, dtype=np.int32), (rows, 1))
        self._wants_logits = (self.positions == length - 1).astype(np.int8)
        self._rows, self._ones = np.arange(rows, dtype=np.int32), np.ones(rows * length, np.int32)
        addresses = [self._rows[row:].ctypes.data for row in range(rows)]
        self._row_of_each = np.repeat(np.array(addresses, np.uintp), length)
        self.struct = library.headers.struct("llama_batch")(
            n_tokens=rows * length,
            token=self.tokens.ctypes.data,
            pos=self.positions.ctypes.data,
            n_seq_id=self._ones.ctypes.data,
            seq_id=self._row_of_each.ctypes.data,
            logits=self._wants_logits.ctypes.data,
        )


class LlamaDecoder(HostDecoder):
    def __init__(self, model: GgufModel, sizes: Sizes, spec: Fields) -> None:
        super().__init__(sizes)
        self._library, self._c, threads = model.library, model.library.c, model.facts["threads"]
        most = self._c.llama_max_parallel_sequences()
        if sizes.batch > most:
            raise Unsupported(f"llama.cpp generates at most {most} rows at once. Give a smaller --batch")
        self._context = self._c.llama_init_from_model(model.handle, self._parameters(spec, threads))
        if not self._context:
            raise Failure(f"llama.cpp could not make its cache: {self._library.cause()}.")
        taken = self._c.llama_n_seq_max(self._context), self._c.llama_n_threads(self._context)
        if taken != (sizes.batch, threads):
            raise Failure("llama.cpp did not take its settings. Check that its headers are its library's.")
        # Without a pool, a build that lacks OpenMP would start its threads again for each token.
        pool_settings = self._c.ggml_threadpool_params_default(threads)
        new_pool = self._library.cpu_function("ggml_threadpool_new", ctypes.c_void_p)
        self._pool = new_pool(ctypes.byref(pool_settings))
        self._c.llama_attach_threadpool(self._context, self._pool, None)
        self._cache = self._c.llama_get_memory(self._context)
        self._vocabulary = self._c.llama_vocab_n_tokens(self._c.llama_model_get_vocab(model.handle))
        self._logits_type = ctypes.c_float * (sizes.batch * self._vocabulary)
        self._step = Batch(self._library, sizes.batch, 1)

    def set_inputs(self, inputs: Arrays) -> None:
        super().set_inputs(inputs)
        self._first = Batch(self._library, *inputs[TOKENS].shape)
        self._first.tokens[...] = inputs[TOKENS]

    def feed_prompt(self, prompt: Arrays) -> Any:
        self._c.llama_memory_clear(self._cache, False)
        return self._decode(self._first)

    def feed_token(self, tokens: Any, position: int) -> Any:
        self._step.tokens[:, 0] = tokens
        self._step.positions.fill(position)
        return self._decode(self._step)

    def close(self) -> None:
        self._c.llama_free(self._context)
        self._library.cpu_function("ggml_threadpool_free", None)(self._pool)

    def _decode(self, batch: Batch) -> Any:
        if self._c.llama_decode(self._context, batch.struct):
            raise Failure(f"llama.cpp could not decode: {self._library.cause()}.")
        logits = self._logits_type.from_address(self._c.llama_get_logits(self._context))  # waits for a GPU
        return np.frombuffer(logits, np.float32).reshape(-1, self._vocabulary)

    def _parameters(self, spec: Fields, threads: int) -> Any:
        constant, chosen, rows = self._library.headers.constant, settings.chosen(spec), self.sizes.batch
        parameters = self._c.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = (
            rows * math.ceil(self.sizes.capacity / _CACHE_STEP) * _CACHE_STEP
        )
        parameters.n_seq_max = rows
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.swa_full = False  # a layer with a sliding window then keeps only that window
        if spec["precision"] == "fp32":
            parameters.type_k = parameters.type_v = constant("GGML_TYPE_F32")
        # Its flash attention rounds the keys and values to fp16.
        if spec["precision"] == "fp32" or chosen.get("flash_attention") == settings.OFF:
            parameters.flash_attn_type = constant("LLAMA_FLASH_ATTN_TYPE_DISABLED")
        elif chosen.get("flash_attention") == settings.ON:
            parameters.flash_attn_type = constant("LLAMA_FLASH_ATTN_TYPE_ENABLED")
        return parameters
