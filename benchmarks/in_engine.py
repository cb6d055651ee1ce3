"""What --in-engine gains on ONNX Runtime, from resized pixels to the best classes.

    python -m benchmarks.in_engine

The routes take turns on one thread, and are compared by CPU time. The networks have seeded weights.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime

import bench
from bench.agent.steps.plans import stages_of
from bench.converters.in_engine import steps_in_engine
from bench.core.options import BuildOptions
from bench.tasks.plans import plan_steps

_ROUTES = ((), ("pixels",), ("pixels", "top-k"))
_ROUNDS = 150


def route(name: str, precision: str, moved: tuple[str, ...], folder: str) -> Callable[[], Any]:
    workload, file = bench.load_workload(name, weights="seeded"), Path(folder, f"{len(moved)}.onnx")
    bench.export(workload, file, precision=precision, in_engine=moved, force=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [output.name for output in session.get_outputs()]
    plan = steps_in_engine(workload, BuildOptions(in_engine=moved)).plan(plan_steps(workload))
    (*_, last), (after,) = stages_of(plan.to_json(), plan.files)
    pixels = np.random.default_rng(0).integers(256, size=(*(workload.sides or ()), 3), dtype=np.uint8)
    return lambda: after(dict(zip(names, session.run(None, last([pixels], [{}])), strict=True)), [{}])


def main() -> None:
    print("| Network | Precision | Steps outside, ms | Pixels inside | And top-k |\n|---|---|---:|---:|---:|")
    for name in ("squeezenet1.1", "mobilenet"):
        for precision in ("fp32", "int8"):
            with tempfile.TemporaryDirectory() as folder:
                routes = [route(name, precision, moved, folder) for moved in _ROUTES]
            times: list[list[float]] = [[] for _ in routes]
            for _ in range(_ROUNDS):
                for run, own in zip(routes, times, strict=True):
                    started = time.process_time()
                    run()
                    own.append(1000 * (time.process_time() - started))
            print(
                f"| {name} | {precision} | {' | '.join(f'{median(own):.2f}' for own in times)} |", flush=True
            )


if __name__ == "__main__":
    main()
