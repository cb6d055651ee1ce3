"""A GPU's memory, through cuda-bindings."""

from typing import Any, Dict, Tuple

import numpy as np


def checked(reply: Tuple[Any, ...]) -> Any:
    if int(reply[0]):
        raise RuntimeError(f"CUDA reports {reply[0]!r}")
    return reply[-1]


class Gpu:
    """A CUDA stream, and a buffer for each name."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import runtime
        except ImportError:
            from cuda import cudart as runtime  # type: ignore[no-redef,unused-ignore]
        self.cuda, self.copies = runtime, runtime.cudaMemcpyKind
        checked(runtime.cudaSetDevice(0))
        self.stream = int(checked(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)))
        self.buffers: Dict[str, Tuple[int, int]] = {}

    def address(self, name: str, size: int = 1) -> int:
        """Returns the address of a buffer that has at least `size` bytes."""
        if name in self.buffers and self.buffers[name][1] < size:
            checked(self.cuda.cudaFree(self.buffers.pop(name)[0]))
        if name not in self.buffers:
            self.buffers[name] = int(checked(self.cuda.cudaMalloc(max(size, 1)))), max(size, 1)
        return self.buffers[name][0]

    def upload(self, name: str, values: Any) -> int:
        values, address = np.ascontiguousarray(values), self.address(name, values.nbytes)
        self.copy(address, values.ctypes.data, values.nbytes, self.copies.cudaMemcpyHostToDevice)
        return address

    def download(self, name: str, shape: Any, dtype: Any) -> Any:
        values = np.empty(shape, dtype)
        self.copy(values.ctypes.data, self.address(name), values.nbytes, self.copies.cudaMemcpyDeviceToHost)
        return values

    def copy(self, target: int, source: int, size: int, kind: Any) -> None:
        checked(self.cuda.cudaMemcpyAsync(target, source, size, kind, self.stream))
        self.wait()

    def wait(self) -> None:
        checked(self.cuda.cudaStreamSynchronize(self.stream))
