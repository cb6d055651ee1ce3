"""replay_loop.py ENGINE INPUTS.npz SECONDS: a plain loop of CUDA graph launches, by the wall clock."""

import importlib
import json
import sys
import time
from typing import Any

import numpy as np

trt = importlib.import_module("tensorrt")
cuda = importlib.import_module("cuda.bindings.runtime")


def checked(result: Any) -> Any:
    if int(result[0]):
        sys.exit(f"CUDA reports {result[0]}")
    return result[-1]


def main(plan: str, inputs_file: str, seconds: str) -> None:
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    with open(plan, "rb") as file:
        engine = runtime.deserialize_cuda_engine(file.read())
    context, inputs = engine.create_execution_context(), np.load(inputs_file)
    stream = checked(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking))
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        values = inputs[name] if name in inputs else np.zeros(tuple(engine.get_tensor_shape(name)), "f4")
        address = checked(cuda.cudaMalloc(values.nbytes))
        to_device = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        checked(cuda.cudaMemcpy(address, values.ctypes.data, values.nbytes, to_device))
        context.set_tensor_address(name, int(address))
    context.execute_async_v3(int(stream))
    checked(cuda.cudaStreamSynchronize(stream))
    checked(cuda.cudaStreamBeginCapture(stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal))
    context.execute_async_v3(int(stream))
    graph = checked(cuda.cudaGraphInstantiateWithFlags(checked(cuda.cudaStreamEndCapture(stream)), 0))

    def loop(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            cuda.cudaGraphLaunch(graph, stream)
        checked(cuda.cudaStreamSynchronize(stream))
        return (time.perf_counter() - start) / count

    count = max(10, int(float(seconds) / loop(20)))
    loop(count // 4)
    print(json.dumps({"ms": 1000 * loop(count)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
