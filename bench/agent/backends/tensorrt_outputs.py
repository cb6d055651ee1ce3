"""An output whose size depends on the data, such as the boxes that NMS keeps. This needs TensorRT 8.5."""

from typing import Any, List, Tuple

import numpy as np

from ..cuda import Buffer, Cuda


class VaryingOutput:
    """TensorRT asks `allocator` for room during each inference, and then tells it the shape."""

    def __init__(self, trt: Any, cuda: Cuda, dtype: str) -> None:
        self._cuda, self._dtype = cuda, np.dtype(dtype)
        self._buffers: List[Buffer] = []  # queued work may still use one that has been outgrown
        self._shape: Tuple[int, ...] = (0,)
        methods = {"reallocate_output": self._room, "notify_shape": self._note}
        self.allocator = type("Allocator", (trt.IOutputAllocator,), methods)()

    def download(self) -> None:
        for buffer in self._buffers[-1:]:
            self._cuda.download(buffer)

    def values(self) -> Any:
        """After a download has been waited for."""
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
