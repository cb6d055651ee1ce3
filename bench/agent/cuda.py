"""Wraps the few CUDA calls that the agent needs, using either pycuda or cuda-bindings."""

import copy
import ctypes
import importlib
import os
from typing import Any, Callable, List, NamedTuple, Optional, Sequence, Tuple, Type, Union

import numpy as np

from . import remedies
from .errors import Failure
from .wire import Fields

_COPIED_BYTES, _COPIES = 2**30, 20  # far more than any GPU's cache holds


class Buffer(NamedTuple):
    """A tensor on the device, with a pinned copy on the host."""

    address: int
    host: Any
    handle: Any  # what the binding needs in order to free it


class Memory(NamedTuple):
    """Memory on the device alone."""

    address: int
    size: int
    free: Callable[[], Any]


class CudaGraph(NamedTuple):
    replay: Callable[[], Any]
    discard: Callable[[], Any]


class _Binding:
    """Holds one GPU and one CUDA stream. Copies and events are queued on that stream.

    The two bindings have the same methods, and `Cuda` stands for either.
    """

    _sibling: Any = None

    def __init__(self) -> None:
        self.events: List[Any] = []  # kept for the stream's next engine
        self.stream = self._open_stream()

    def sibling(self) -> Any:
        """Returns a binding for the same GPU with another stream. Repeated calls return the same object."""
        if self._sibling is None:
            other = copy.copy(self)
            _Binding.__init__(other)
            self._sibling = other
        return self._sibling

    def _open_stream(self) -> int:
        raise NotImplementedError


def _count(shape: Sequence[int]) -> int:
    return int(np.prod(shape, dtype=np.int64))


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class PyCuda(_Binding):
    name = "pycuda"

    def __init__(self) -> None:
        self._driver = driver = importlib.import_module("pycuda.driver")
        driver.init()
        self._device = driver.Device(0)
        # TensorRT uses the primary context, so a new context would hold a second copy of every kernel.
        if hasattr(self._device, "retain_primary_context"):  # from pycuda 2020.1
            self._context = self._device.retain_primary_context()
            self._context.push()
        else:
            self._context = self._device.make_context()
        super().__init__()

    def _open_stream(self) -> int:
        self._stream = self._driver.Stream()
        return int(self._stream.handle)

    def describe(self) -> Fields:
        return {
            "gpu": self._device.name(),
            "compute_capability": "{}.{}".format(*self._device.compute_capability()),
            "gpu_memory_bytes": self._device.total_memory(),
            "cuda_driver": _dotted(self._driver.get_driver_version()),
        }

    def pci_address(self) -> str:
        return str(self._device.pci_bus_id())

    def free_memory(self) -> int:
        return int(self._driver.mem_get_info()[0])

    def allocate(self, shape: Sequence[int], dtype: Any) -> Buffer:
        host = self._driver.pagelocked_empty(_count(shape), dtype).reshape(shape)
        allocation = self._driver.mem_alloc(host.nbytes)
        return Buffer(int(allocation), host, allocation)

    def release(self, buffer: Buffer) -> None:
        buffer.handle.free()

    def reserve(self, size: int) -> Memory:
        allocation = self._driver.mem_alloc(size)
        return Memory(int(allocation), size, allocation.free)

    def fill(self, memory: Memory, byte: int = 0) -> None:
        self._driver.memset_d8_async(memory.address, byte, memory.size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        """Copies from one address on the device to another."""
        self._driver.memcpy_dtod_async(target, source, size, self._stream)

    def upload(self, buffer: Buffer) -> None:
        self._driver.memcpy_htod_async(buffer.address, buffer.host, self._stream)

    def download(self, buffer: Buffer) -> None:
        self._driver.memcpy_dtoh_async(buffer.host, buffer.address, self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def new_event(self) -> Any:
        return self._driver.Event()

    def record(self, event: Any) -> None:
        event.record(self._stream)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(end.time_since(start))

    def capture(self, enqueue: Callable[[], None]) -> Optional[CudaGraph]:
        return None  # pycuda has no CUDA graphs


def _checked(result: Tuple[Any, ...]) -> Any:
    status = result[0]
    if int(status):
        raise Failure(f"CUDA reports {getattr(status, 'name', status)}")
    return result[1] if len(result) == 2 else result[1:]


class CudaBindings(_Binding):
    name = "cuda-bindings"

    def __init__(self) -> None:
        try:
            self._api = api = importlib.import_module("cuda.bindings.runtime")
        except ImportError:
            self._api = api = importlib.import_module("cuda.cudart")  # its name up to 12.6
        _checked(api.cudaSetDevice(0))
        super().__init__()

    def _open_stream(self) -> int:
        self._stream = _checked(self._api.cudaStreamCreateWithFlags(self._api.cudaStreamNonBlocking))
        return int(self._stream)

    def describe(self) -> Fields:
        properties = _checked(self._api.cudaGetDeviceProperties(0))
        return {
            "gpu": properties.name.split(b"\0")[0].decode(),
            "compute_capability": f"{properties.major}.{properties.minor}",
            "gpu_memory_bytes": properties.totalGlobalMem,
            "cuda_driver": _dotted(_checked(self._api.cudaDriverGetVersion())),
        }

    def pci_address(self) -> str:
        return str(_checked(self._api.cudaDeviceGetPCIBusId(32, 0)).split(b"\0")[0].decode())

    def free_memory(self) -> int:
        return int(_checked(self._api.cudaMemGetInfo())[0])

    def allocate(self, shape: Sequence[int], dtype: Any) -> Buffer:
        size = _count(shape) * np.dtype(dtype).itemsize
        pinned = int(_checked(self._api.cudaMallocHost(size)))
        memory: Any = (ctypes.c_byte * size).from_address(pinned)
        host = np.frombuffer(memory, dtype).reshape(shape)
        return Buffer(int(_checked(self._api.cudaMalloc(size))), host, pinned)

    def release(self, buffer: Buffer) -> None:
        _checked(self._api.cudaFree(buffer.address))
        _checked(self._api.cudaFreeHost(buffer.handle))

    def reserve(self, size: int) -> Memory:
        address = int(_checked(self._api.cudaMalloc(size)))
        return Memory(address, size, lambda: _checked(self._api.cudaFree(address)))

    def fill(self, memory: Memory, byte: int = 0) -> None:
        _checked(self._api.cudaMemsetAsync(memory.address, byte, memory.size, self._stream))

    def copy(self, target: int, source: int, size: int) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        _checked(self._api.cudaMemcpyAsync(target, source, size, kind, self._stream))

    def upload(self, buffer: Buffer) -> None:
        size, kind = buffer.host.nbytes, self._api.cudaMemcpyKind.cudaMemcpyHostToDevice
        _checked(self._api.cudaMemcpyAsync(buffer.address, buffer.handle, size, kind, self._stream))

    def download(self, buffer: Buffer) -> None:
        size, kind = buffer.host.nbytes, self._api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _checked(self._api.cudaMemcpyAsync(buffer.handle, buffer.address, size, kind, self._stream))

    def synchronize(self) -> None:
        _checked(self._api.cudaStreamSynchronize(self._stream))

    def new_event(self) -> Any:
        return _checked(self._api.cudaEventCreate())

    def record(self, event: Any) -> None:
        _checked(self._api.cudaEventRecord(event, self._stream))

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(_checked(self._api.cudaEventElapsedTime(start, end)))

    def capture(self, enqueue: Callable[[], None]) -> Optional[CudaGraph]:
        """Captures the work that `enqueue` queues as a CUDA graph. Returns None if that is not possible."""
        api = self._api
        mode = api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _checked(api.cudaStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
            is_whole = True
        except Failure:
            is_whole = False  # an engine with loops or data-dependent shapes
        status, graph = api.cudaStreamEndCapture(self._stream)
        if int(status):
            api.cudaGetLastError()
            return None
        executable = _checked(api.cudaGraphInstantiateWithFlags(graph, 0)) if is_whole else None
        _checked(api.cudaGraphDestroy(graph))
        if executable is None:
            return None
        return CudaGraph(
            replay=lambda: _checked(api.cudaGraphLaunch(executable, self._stream)),
            discard=lambda: _checked(api.cudaGraphExecDestroy(executable)),
        )


Cuda = Union[CudaBindings, PyCuda]


def copy_bandwidth(cuda: Cuda) -> float:
    """Returns the bytes a second that a copy within the device moves, counting both reading and writing."""
    size = min(_COPIED_BYTES, cuda.free_memory() // 8)
    source, target, start, end = cuda.reserve(size), cuda.reserve(size), cuda.new_event(), cuda.new_event()
    cuda.fill(source, 0x5A)
    cuda.copy(target.address, source.address, size)
    cuda.record(start)
    for _ in range(_COPIES):
        cuda.copy(target.address, source.address, size)
    cuda.record(end)
    cuda.synchronize()
    source.free()
    target.free()
    return 2 * size * _COPIES * 1000 / cuda.elapsed_ms(start, end)


def choose_gpu(choice: str) -> None:
    """Selects a GPU by its nvidia-smi number or its UUID. Call this before anything initialises CUDA.

    If CUDA_VISIBLE_DEVICES is already set, a number is an index into that list.
    """
    allotted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allotted is None:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    elif choice.isdigit():
        # A job scheduler allotted these GPUs, and any others belong to someone else.
        gpus = [gpu for gpu in allotted.split(",") if gpu]
        if int(choice) >= len(gpus):
            raise Failure(
                f'there is no GPU {choice} among those of CUDA_VISIBLE_DEVICES="{allotted}". Change `gpu` in '
                "devices.toml; it counts from 0."
            )
        choice = gpus[int(choice)]
    os.environ["CUDA_VISIBLE_DEVICES"] = choice


def open_cuda(wanted: Optional[str] = None) -> Cuda:
    """Opens the `wanted` CUDA binding, or by default the first that works.

    cuda-bindings is tried first, because pycuda cannot capture CUDA graphs.
    """
    problems = []
    bindings: Sequence[Type[Cuda]] = (CudaBindings, PyCuda)
    for binding in bindings:
        if wanted in (None, binding.name):
            try:
                return binding()
            except Exception as error:
                problems.append(f"{binding.name}: {error}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    which = "no GPU can be" if visible is None else f'GPU "{visible}" cannot be'
    raise Failure(f"{which} reached ({'; '.join(problems)}). {remedies.for_the_binding()}")
