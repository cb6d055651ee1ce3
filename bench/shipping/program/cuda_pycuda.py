"""A GPU's memory, through pycuda."""

import atexit
from typing import Any, Dict, Tuple

import numpy as np


class Gpu:
    """A CUDA stream, and a buffer for each name."""

    def __init__(self) -> None:
        from pycuda import driver

        driver.init()
        device = driver.Device(0)
        if hasattr(device, "retain_primary_context"):  # which is the one that TensorRT uses
            context = device.retain_primary_context()
            context.push()
        else:
            context = device.make_context()
        atexit.register(context.pop)
        self.cuda, self.queue = driver, driver.Stream()
        self.stream = int(self.queue.handle)
        self.buffers: Dict[str, Tuple[Any, int]] = {}

    def address(self, name: str, size: int = 1) -> int:
        """Returns the address of a buffer that has at least `size` bytes."""
        if name not in self.buffers or self.buffers[name][1] < size:
            self.buffers[name] = self.cuda.mem_alloc(max(size, 1)), max(size, 1)
        return int(self.buffers[name][0])

    def upload(self, name: str, values: Any) -> int:
        values, address = np.ascontiguousarray(values), self.address(name, values.nbytes)
        self.cuda.memcpy_htod_async(address, values, self.queue)
        self.wait()
        return address

    def download(self, name: str, shape: Any, dtype: Any) -> Any:
        values = np.empty(shape, dtype)
        self.cuda.memcpy_dtoh_async(values.reshape(-1), self.address(name), self.queue)
        self.wait()
        return values

    def wait(self) -> None:
        self.queue.synchronize()
