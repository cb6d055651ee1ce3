"""python -m benchmarks.trtexec_ranges [OPTIONS]: bench's engine for a range beside trtexec's, on this GPU.

All the engines are in fp16 and have the same profile. trtexec builds one from the fp32 file that
`bench export` writes for the range, and one from PyTorch's TorchScript exporter at opset 17, which is the
usual way to TensorRT. It starts from bench's timing cache, to lessen the luck in its choice of kernels, and
replays a CUDA graph with no copies, as bench does. The network must be a model of transformers for texts.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch

import bench
from bench.core.sizes import range_in
from benchmarks.peers import row
from benchmarks.trtexec import TIMING, our_timings

STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def export_by_tracing(workload: Any, path: Path, batch: int, length: int) -> None:
    """Exports the module that bench measures, and makes sure that the file is right at another size."""
    network = workload.frontend.network

    class ByPosition(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = network.module

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(network.call(self.net, dict(zip(network.ports, tensors, strict=True))).values())

    def examples(batch: int, length: int) -> Any:
        return network.examples(network.shapes(batch, {"sequence": length}))

    module, axes = ByPosition().eval(), {name: {0: "batch", 1: "sequence"} for name in network.ports}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        given = tuple(examples(batch, length).values())
        options: dict[str, Any] = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(module, given, path, dynamo=False, **options)
        other = examples(3, 21)
        other["attention_mask"][0, 9:] = 0
        wanted = module(*other.values())[0].numpy()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    got = session.run(None, {name: tensor.numpy() for name, tensor in other.items()})[0]
    if got.shape != wanted.shape or np.linalg.norm(got - wanted) > 1e-3 * np.linalg.norm(wanted):
        sys.exit("The traced export is wrong at another size, so it is no peer.")


class Trtexec:
    def __init__(self, program: str, inputs: list[str], sizes: list[tuple[int, int]]) -> None:
        self._program, self._inputs, self._sizes = program, inputs, sizes

    def build(self, graph: Path) -> Path | None:
        plan, timings = graph.with_suffix(".engine"), graph.with_suffix(".timings")
        ends = zip(("minShapes", "optShapes", "maxShapes"), self._sizes, strict=True)
        flags = [f"--onnx={graph}", f"--saveEngine={plan}", "--buildOnly", "--fp16"]
        flags += (f"--{end}={self._shapes(size)}" for end, size in ends)
        if timings.write_bytes(our_timings()):
            flags.append(f"--timingCacheFile={timings}")
        if not plan.exists() and self._call(*flags) is None:
            return None
        say(f"trtexec has built {plan.name}")
        return plan

    def median_ms(self, plan: Path, size: tuple[int, int]) -> float:
        said = self._call(f"--loadEngine={plan}", f"--shapes={self._shapes(size)}", *TIMING)
        return float(re.findall(r"GPU Compute Time: .*median = ([\d.]+)", said)[-1]) if said else np.nan

    def _shapes(self, size: tuple[int, int]) -> str:
        return ",".join(f"{name}:{size[0]}x{size[1]}" for name in self._inputs)

    def _call(self, *flags: str) -> str | None:
        done = subprocess.run([self._program, *flags], capture_output=True, text=True, check=False)
        if done.returncode:
            say(f"trtexec {flags[0]} failed:\n{(done.stdout + done.stderr)[-1500:]}")
        return None if done.returncode else done.stdout


def measure_ours(options: argparse.Namespace, asked: Mapping[str, Any]) -> dict[tuple[int, int], float]:
    found = {}
    given = {"devices": options.device, "precisions": "fp16", "batches": options.batch, "out": options.out}
    for result in bench.run(options.net, **given, **asked):
        if result.outcome != "pass":
            sys.exit(f"{result.command}: {result.outcome}: {result.reason}")
        size, timing = (result.batch, (result.workload.dims or {})["sequence"]), result.timing
        say(f"bench at {size}: {timing.median_ms} ms, and {timing.switch_ms} ms for a change of size")
        found[size] = timing.median_ms or np.nan
    return found


def compare(options: argparse.Namespace, folder: Path) -> None:
    batches, lengths = range_in(options.batch, "--batch"), range_in(options.sequence, "--sequence")
    asked: dict[str, Any] = {"dims": f"sequence={lengths}", "weights": "seeded"}
    workload = bench.load_workload(options.net, "seeded", dims={"sequence": lengths.best})
    sizes = list(zip(batches, lengths, strict=True))
    graphs = {"bench's graph": folder / "bench.onnx", "the traced export": folder / "traced.onnx"}
    exported, traced = graphs.values()
    if not traced.exists():
        export_by_tracing(workload, partial := folder / "partial.onnx", batches.best, lengths.best)
        partial.rename(traced)
    say("the traced export is right at another size")
    ours = measure_ours(options, asked)
    bench.export(options.net, exported, batch=options.batch, force=True, **asked)
    peer = Trtexec(options.trtexec, list(workload.summary(batches.best).inputs), sizes)
    with ThreadPoolExecutor() as pool:
        plans = {
            title: plan
            for title, plan in zip(graphs, pool.map(peer.build, graphs.values()), strict=True)
            if plan
        }
    print("\nMedian milliseconds, and bench's speed against trtexec's.\n")
    row("Batch", "Tokens", "bench", *(cell for title in plans for cell in (f"trtexec on {title}", "Speed")))
    for size, our_ms in ours.items():
        rounds = [[peer.median_ms(plan, size) for plan in plans.values()] for _ in range(options.rounds)]
        theirs = map(median, zip(*rounds, strict=True))
        row(*size, f"{our_ms:.4g}", *(cell for ms in theirs for cell in (f"{ms:.4g}", f"{ms / our_ms:.3f}×")))
    if len(plans) < len(graphs):
        sys.exit("trtexec could not build every engine.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", default="bert-base")
    parser.add_argument("--batch", default="1..8..32")
    parser.add_argument("--sequence", default="16..128..512")
    parser.add_argument("--device", default="local")
    parser.add_argument("--trtexec", default="trtexec")
    parser.add_argument("--rounds", type=int, default=1, help="How often trtexec times each size.")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--keep", type=Path, help="A folder that keeps trtexec's engines for another run.")
    options = parser.parse_args()
    if not shutil.which(options.trtexec):
        parser.error(f"there is no program {options.trtexec}. Give its path with --trtexec")
    with tempfile.TemporaryDirectory() as folder:
        (options.keep or Path(folder)).mkdir(parents=True, exist_ok=True)
        compare(options, options.keep or Path(folder))


if __name__ == "__main__":
    main()
