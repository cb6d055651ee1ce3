"""Handles outputs whose size depends on the data, such as the boxes that NMS keeps. Needs TensorRT 8.5."""

from typing import Any, List, Tuple

import numpy as np

from ..cuda import Buffer, Cuda


class VaryingOutput:
    """Holds the buffers for an output whose size depends on the data.

    During each inference, TensorRT asks `allocator` for memory and then tells it the output's shape.
    """

    def __init__(self, trt: Any, cuda: Cuda, dtype: str) -> None:
        self._cuda, self._dtype = cuda, np.dtype(dtype)
        self._buffers: List[Buffer] = []  # old, smaller buffers are kept, as queued work may still use them
        self._shape: Tuple[int, ...] = (0,)
        methods = {"reallocate_output": self._room, "notify_shape": self._note}
        self.allocator = type("Allocator", (trt.IOutputAllocator,), methods)()

    def download(self) -> None:
        for buffer in self._buffers[-1:]:
            self._cuda.download(buffer)

    def values(self) -> Any:
        """Returns a copy of the output. Call `download` and synchronise the stream first."""
        size = int(np.prod(self._shape)) * self._dtype.itemsize
        content = self._buffers[-1].host[:size] if size else np.zeros(0, "uint8")
        return content.view(self._dtype).reshape(self._shape).copy()

    def forget(self) -> None:
        self._shape = (0,)

    def release(self) -> None:
        while self._buffers:
            self._cuda.release(self._buffers.pop())

    def _room(self, name: str, memory: Any, size: int, alignment: int) -> int:
        if not self._buffers or self._buffers[-1].host.nbytes < size:
            self._buffers.append(self._cuda.allocate([max(size, 1)], "uint8"))
        return self._buffers[-1].address

    def _note(self, name: str, shape: Any) -> None:
        self._shape = tuple(shape[axis] for axis in range(len(shape)))
