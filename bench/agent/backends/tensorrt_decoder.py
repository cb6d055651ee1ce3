"""Generates with TensorRT engines of fixed sizes. All that a step reads and writes stays on the device.

An engine may not write over its own input. So the state, which is the tokens, the position and the cache,
has two sides, and each step reads one and writes the other.
"""

from typing import Any, List, Mapping, Optional, Sequence, Union

import numpy as np

from ..cuda import Buffer, Cuda, CudaGraph, Memory
from ..wire import MAIN, Arrays, Fields
from .base import Engine
from .decoding import (
    CROSSED,
    ENCODER,
    ENCODER_INPUT,
    LOGITS,
    NEXT,
    PADDING,
    PAST,
    POSITION,
    PROMPT,
    TOKENS,
    Decoder,
    Sizes,
)
from .tensorrt_calls import Calls
from .tensorrt_engine import OnStream, new_context, scratch_bytes

Tensors = Mapping[str, Union[Buffer, Memory]]
_HIDDEN = -3e4  # added to the attention's scores for padding; it leaves room for a score in fp16


class Part(Engine):
    """One of a decoder's engines. The decoder gives it its buffers."""

    def __init__(self, engine: Any, facts: Fields) -> None:
        self.engine, self.facts = engine, facts

    def memory_bytes(self) -> int:
        return int(self.facts["bytes"])

    def close(self) -> None:
        self.engine = None


class _Pass:
    """An engine on one set of tensors. It has a context of its own, as each CUDA graph needs."""

    def __init__(self, cuda: Cuda, calls: Calls, logger: Any, engine: Any, tensors: Tensors) -> None:
        self.scratch_bytes, self._logger = scratch_bytes(engine), logger
        addresses = {port.name: tensors[port.name].address for port in calls.ports(engine)}
        self._execute = calls.bind(new_context(calls.trt, logger, engine), addresses, cuda.stream)
        self._launch_kernels()  # the first run does set-up that cannot be captured
        cuda.synchronize()
        self.graph: Optional[CudaGraph] = cuda.capture(self._launch_kernels)

    def enqueue(self) -> None:
        if self.graph is None:
            self._launch_kernels()
        else:
            self.graph.replay()

    def close(self) -> None:
        if self.graph is not None:
            self.graph.discard()
        del self._execute

    def _launch_kernels(self) -> None:
        if not self._execute():
            raise self._logger.failure("run the engine")


class TensorRTDecoder(OnStream, Decoder):
    """The main engine is the step. A prompt that the prompt's engine was not built for goes step by step."""

    def __init__(
        self, cuda: Cuda, calls: Calls, logger: Any, engines: Mapping[str, Any], sizes: Sizes
    ) -> None:
        Decoder.__init__(self, sizes)
        self._cuda = cuda
        self._buffers: List[Buffer] = []
        self._memories: List[Memory] = []
        self._passes: List[_Pass] = []
        ports = {port.name: port for engine in engines.values() for port in calls.ports(engine)}
        # What the engines share, beside the state. Only the host's inputs and the logits have a copy there.
        self._visible = {
            name: self._allocate(ports[name].shape, ports[name].dtype)
            for name in (PROMPT, ENCODER_INPUT, PADDING, LOGITS)
            if name in ports
        }
        crossed = {name: self._reserve(port.size) for name, port in ports.items() if name.startswith(CROSSED)}
        state = [name for name in ports if name in (TOKENS, POSITION) or name.startswith(PAST)]
        self._sides = [{name: self._reserve(ports[name].size) for name in state} for _ in range(2)]

        def bound(name: str, reads: Tensors, writes: Tensors) -> _Pass:
            tensors = {**self._visible, **crossed, **reads, **{NEXT + key: writes[key] for key in writes}}
            self._passes.append(_Pass(cuda, calls, logger, engines[name], tensors))
            return self._passes[-1]

        first, second = self._sides
        self._encoder = bound(ENCODER, {}, {}) if ENCODER in engines else None
        self._steps = [bound(MAIN, first, second), bound(MAIN, second, first)]
        self._whole_prompt = bound(PROMPT, {}, first) if PROMPT in engines else None
        self.method = "cuda-events, graph replay" if self._steps[0].graph else "cuda-events"

        # These two have a row for each position, so that one copy moves a token of the whole batch.
        self._fed, self._chosen = (self._allocate((sizes.capacity + 1, sizes.batch), "int32") for _ in "ab")
        self._forced, self._length = self._allocate([sizes.batch], "int32"), self._allocate([1], "int32")
        self._side = self._count = self._prompt_tokens = 0

    def set_inputs(self, inputs: Arrays) -> None:
        self.wait()  # an upload that is still queued reads the host's copy
        tokens = inputs[TOKENS]
        self._prompt_tokens = tokens.shape[1]
        self._upload(self._length, self._prompt_tokens)
        if self._is_one_pass:
            self._upload(self._visible[PROMPT], tokens)
        else:
            self._upload(self._fed, np.resize(tokens.T, self._fed.host.shape))
        if PADDING in self._visible:
            rows, length = inputs[ENCODER_INPUT], self._visible[ENCODER_INPUT].host.shape[1]
            self._upload(self._visible[PADDING], np.where(np.arange(length) < rows.shape[1], 0, _HIDDEN))
            padded = np.pad(rows, [(0, 0), (0, length - rows.shape[1])], "edge")
            self._upload(self._visible[ENCODER_INPUT], padded)
        elif self._encoder:
            self._upload(self._visible[ENCODER_INPUT], inputs[ENCODER_INPUT])

    def prefill(self) -> None:
        self._side = self._count = 0
        if self._encoder:
            self._encoder.enqueue()
        if self._whole_prompt and self._is_one_pass:
            self._whole_prompt.enqueue()
            self._set(POSITION, self._length.address)
        else:
            for memory in self._sides[0].values():
                self._cuda.fill(memory)
            for place in range(self._prompt_tokens):
                self._set(TOKENS, self._fed.address + place * self._forced.host.nbytes)
                self._advance()
        self._keep_tokens()

    def step(self) -> None:
        self._advance()
        self._keep_tokens()

    def force(self, tokens: Any) -> None:
        self.wait()
        self._upload(self._forced, tokens)
        self._set(TOKENS, self._forced.address)

    def logits(self) -> Any:
        return self._downloaded(self._visible[LOGITS]).astype(np.float32)

    def tokens(self) -> Any:
        return np.array(self._downloaded(self._chosen)[: self._count].T, np.int64, order="C")

    def memory_bytes(self) -> int:
        """Returns all but the engines' own sizes, which the parts report."""
        sizes = [buffer.host.nbytes for buffer in self._buffers] + [memory.size for memory in self._memories]
        return int(sum(sizes) + sum(one.scratch_bytes for one in self._passes))

    def close(self) -> None:
        self.wait()
        for one in self._passes:
            one.close()
        for buffer in self._buffers:
            self._cuda.release(buffer)
        for memory in self._memories:
            memory.free()

    @property
    def _is_one_pass(self) -> bool:
        return self._whole_prompt is not None and self._prompt_tokens == self.sizes.prompt_tokens

    def _advance(self) -> None:
        self._steps[self._side].enqueue()
        self._side = 1 - self._side

    def _set(self, name: str, source: int) -> None:
        """Copies from an address on the device to what the next step reads."""
        target = self._sides[self._side][name]
        self._cuda.copy(target.address, source, target.size)

    def _keep_tokens(self) -> None:
        source = self._sides[self._side][TOKENS]
        self._cuda.copy(self._chosen.address + self._count * source.size, source.address, source.size)
        self._count += 1

    def _allocate(self, shape: Sequence[int], dtype: str) -> Buffer:
        self._buffers.append(self._cuda.allocate(shape, dtype))
        self._upload(self._buffers[-1], 0)
        return self._buffers[-1]

    def _reserve(self, size: int) -> Memory:
        self._memories.append(self._cuda.reserve(size))
        self._cuda.fill(self._memories[-1])
        return self._memories[-1]

    def _upload(self, buffer: Buffer, values: Any) -> None:
        buffer.host[...] = values
        self._cuda.upload(buffer)

    def _downloaded(self, buffer: Buffer) -> Any:
        self._cuda.download(buffer)
        self.wait()
        return buffer.host
