"""polygraphy_runner.py ENGINE INPUTS.npz SECONDS: the inference time that Polygraphy reports."""

import importlib
import json
import sys
import time
from statistics import median

import numpy as np


def main(plan: str, inputs_file: str, seconds: str) -> None:
    backend = importlib.import_module("polygraphy.backend.trt")
    inputs, times = dict(np.load(inputs_file)), list[float]()
    with open(plan, "rb") as file, backend.TrtRunner(backend.EngineFromBytes(file.read())) as runner:
        start = time.perf_counter()
        while len(times) < 10 or time.perf_counter() - start < float(seconds):
            runner.infer(inputs)
            times.append(runner.last_inference_time())
    print(json.dumps({"ms": 1000 * median(times[len(times) // 4 :])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
