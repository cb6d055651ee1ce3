import os
from types import SimpleNamespace

import fake_device

cudaStreamNonBlocking = 1
cudaMemcpyKind = SimpleNamespace(
    cudaMemcpyHostToDevice=1, cudaMemcpyDeviceToHost=2, cudaMemcpyDeviceToDevice=3
)
cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)
_COPIES = {1: fake_device.copy, 2: fake_device.copy, 3: fake_device.copy_within}
_MAJOR, _MINOR = fake_device.CAPABILITY
_MEMORY = int(os.environ.get("FAKE_GPU_GIB", 2)) * 2**30
_PROPERTIES = SimpleNamespace(name=b"Fake GPU\0\0", major=_MAJOR, minor=_MINOR, totalGlobalMem=_MEMORY)


def _succeeding(call):
    return lambda *arguments: (0, call(*arguments))


def cudaMemGetInfo():
    return 0, 2**30, 2**31


def cudaStreamBeginCapture(stream, mode):
    fake_device.captured = []
    return (0,)


def cudaStreamEndCapture(stream):
    graph, fake_device.captured = fake_device.captured, None
    return 0, graph


cudaSetDevice = cudaGraphDestroy = cudaGraphExecDestroy = _succeeding(lambda _: None)
cudaStreamCreateWithFlags = _succeeding(lambda flags: 1)
cudaGetDeviceProperties = _succeeding(lambda index: _PROPERTIES)
cudaDeviceGetPCIBusId = _succeeding(lambda size, index: fake_device.PCI_ADDRESS.encode() + b"\0 ")
cudaDriverGetVersion = _succeeding(lambda: 10020)
cudaMalloc = cudaMallocHost = _succeeding(fake_device.allocate)
cudaFree = cudaFreeHost = _succeeding(fake_device.memory.pop)
cudaMemcpyAsync = _succeeding(lambda target, source, size, kind, stream: _COPIES[kind](target, source, size))
cudaMemsetAsync = _succeeding(lambda address, byte, size, stream: fake_device.fill(address, byte, size))
cudaStreamSynchronize = _succeeding(lambda stream: fake_device.synchronize())
cudaEventCreate = _succeeding(fake_device.Event)
cudaEventRecord = _succeeding(lambda event, stream: event.record())
cudaEventElapsedTime = _succeeding(lambda start, end: end.time_since(start))
cudaGraphInstantiateWithFlags = _succeeding(lambda graph, flags: list(graph))
cudaGraphLaunch = _succeeding(lambda graph, stream: fake_device.queue.extend(graph))
