"""onnxruntime_loop.py NET.onnx THREADS SECONDS: the median time of a plain loop over `session.run`."""

import json
import sys
import time
from statistics import median

import numpy as np
import onnxruntime


def main(net: str, threads: str, seconds: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(net, options, providers=["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    inputs = {port.name: random.standard_normal(port.shape, np.float32) for port in session.get_inputs()}
    times, start = list[float](), time.perf_counter()
    while time.perf_counter() - start < float(seconds):
        before = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - before)
    print(json.dumps({"ms": 1000 * median(times[len(times) // 4 :])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
