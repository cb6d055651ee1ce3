"""A make-believe GPU. Work waits in a queue until someone synchronises, as it may on a real one."""

import ctypes
import os

import numpy as np

CAPABILITY = tuple(map(int, os.environ.get("FAKE_CAPABILITY", "6.2").split(".")))
# Tests that run side by side must not share a GPU's lock.
PCI_ADDRESS = (
    "fake" + os.environ.get("PYTEST_XDIST_WORKER", "") + ":" + os.environ.get("CUDA_VISIBLE_DEVICES", "0")
)
BANDWIDTH = 5e10  # bytes a second, read and written
memory = {}
queue = []
captured = None
clock_ms = 0.0


def allocate(size):
    block = ctypes.create_string_buffer(size)
    memory[ctypes.addressof(block)] = block
    return ctypes.addressof(block)


def view(address, shape, dtype):
    return np.frombuffer(memory[address], dtype, int(np.prod(shape))).reshape(shape)


def enqueue(work):
    (queue if captured is None else captured).append(work)


def fill(address, byte, size):
    enqueue(lambda: ctypes.memset(address, byte, size))


def copy_within(target, source, size):
    """Takes the time of BANDWIDTH, and is checked against the ends of its blocks."""
    for address in (target, source):
        assert any(start <= address <= start + len(block) - size for start, block in memory.items())

    def work():
        global clock_ms
        clock_ms += 2 * size * 1000 / BANDWIDTH
        if size < 2**24:  # only a measure of the bandwidth is larger, and nobody reads that
            ctypes.memmove(target, source, size)

    enqueue(work)


def copy(target, source, size):
    enqueue(lambda: ctypes.memmove(target, source, size))


def synchronize():
    assert captured is None, "synchronised while capturing"
    while queue:
        queue.pop(0)()


class Event:
    def record(self, stream=None):
        self.at = None
        enqueue(lambda: setattr(self, "at", clock_ms))

    def time_since(self, start):
        return self.at - start.at
