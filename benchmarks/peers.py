"""python -m benchmarks.peers [--device NAME] [--out DIR] [--effort E] [PART...]: bench beside its peers.

The device must be on this machine. Its Python needs TensorRT 8.5 or later, cuda-bindings and Polygraphy,
and this one needs PyTorch.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import bench
from bench.check.recorded import recorded_outputs
from bench.check.verdict import judge
from bench.core.files import write_atomically
from bench.devices.config import Device, find_device
from bench.devices.connection import Connection
from bench.precision import at_precision
from bench.results.schema import Result

PROGRAMS = Path(__file__).with_name("programs")
CASES = (("squeezenet1.1", 1), ("resnet50", 1), ("resnet50", 128))
SECONDS = "2"
PROCESSES = 10


@dataclass(frozen=True)
class Setting:
    device: Device
    out: Path
    effort: str

    def run(self, names: list[str], batch: int, precision: str = "fp16", part: str = "") -> list[Result]:
        results = bench.run(
            names,
            devices=self.device.name,
            precisions=precision,
            batches=batch,
            effort=self.effort,
            out=self.out / part,
        )
        for result in results:
            if result.outcome != "pass":
                sys.exit(f"{result.command}: {result.outcome}: {result.reason}")
        return results


@contextmanager
def gpu_to_itself(device: str) -> Iterator[None]:
    """Takes a turn on the device's GPU as bench's agents do, so that none of them disturbs a peer."""
    with Connection(find_device(device)) as connection:
        connection.claim(wait=True)
        yield


def peer_ms(python: str, program: str, *arguments: object) -> float:
    command = [python, str(PROGRAMS / f"{program}.py"), *map(str, arguments)]
    return float(json.loads(subprocess.check_output(command, text=True).splitlines()[-1])["ms"])


def sustained_ms(result: Result) -> float:
    return 1000 * result.batch / (result.timing.throughput or 0)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def peers(setting: Setting) -> None:
    """Milliseconds for each inference. The first three run the very same engine."""
    row("fp16", "Batch", "bench", "Replay loop", "Polygraphy", "PyTorch", "Seconds to the median")
    python = setting.device.python or sys.executable
    for name, batch in CASES:
        workload = bench.load_workload(name)
        (result,) = setting.run([name], batch)
        with tempfile.TemporaryDirectory() as folder:
            net, inputs, outputs = (Path(folder, file) for file in ("fp32.onnx", "in.npz", "out.npz"))
            plan = bench.engine(result, folder, force=True).path
            np.savez(inputs, allow_pickle=False, **workload.inputs(batch))
            write_atomically(net, at_precision(workload.frontend.graph(batch, logits=True), "fp32").chunks())
            theirs = [
                peer_ms(python, "replay_loop", plan, inputs, SECONDS),
                peer_ms(python, "polygraphy_runner", plan, inputs, SECONDS),
                peer_ms(sys.executable, "torch_graphs", net, inputs, SECONDS, outputs),
            ]
            check = judge(dict(np.load(outputs)), recorded_outputs(workload, batch) or {}, "fp16")
        if check.verdict != "pass":
            sys.exit(f"PyTorch did not compute {name}: {check.reason}")
        ours = sustained_ms(result)
        ratios = (f"{ms:.4g} ({ms / ours:.3f}×)" for ms in theirs)
        row(name, batch, f"{ours:.4g}", *ratios, result.timing.settled_seconds)


def int8(setting: Setting) -> None:
    """Images a second."""
    row("Batch 128", "fp16", "int8", "Ratio")
    half, whole = (setting.run(["resnet50"], 128, precision)[0] for precision in ("fp16", "int8"))
    speeds = (f"{result.timing.throughput:,.0f}" for result in (half, whole))
    row("resnet50", *speeds, f"{sustained_ms(half) / sustained_ms(whole):.2f}×")


def repeat(setting: Setting) -> None:
    """Median milliseconds of one engine, each time in a new process."""
    row("fp16, batch 1", "Processes", "Lowest", "Highest", "Spread")
    names = [name for name, batch in CASES if batch == 1]
    runs = [setting.run(names, 1, part="repeats") for _ in range(PROCESSES)]
    for name, results in zip(names, zip(*runs, strict=True), strict=True):
        assert len({result.engine.sha256 for result in results}) == 1
        medians = [result.timing.median_ms or 0 for result in results]
        low, high = min(medians), max(medians)
        row(name, len(medians), f"{low:.4f}", f"{high:.4f}", f"{(high - low) / median(medians):.2%}")


def warm(setting: Setting) -> None:
    """Seconds for the six default workloads in fp16, with their engines cached."""
    row("bench run", "bench report", "Both")
    program, out = [sys.executable, "-m", "bench"], str(setting.out / "warm")
    with tempfile.TemporaryDirectory() as folder:
        run = [
            *program,
            "run",
            "--fp16",
            "--device",
            setting.device.name,
            "--effort",
            setting.effort,
            "--out",
        ]
        seconds = []
        for command in (
            [*run, folder],
            [*run, out],
            [*program, "report", out, "-o", f"{folder}/report.html"],
        ):
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
    row(*(f"{taken:.1f}" for taken in (*seconds[1:], sum(seconds[1:]))))


PARTS: dict[str, Callable[[Setting], None]] = {"peers": peers, "int8": int8, "repeat": repeat, "warm": warm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--device", default="local")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    setting = Setting(find_device(options.device), options.out, options.effort)
    if not setting.device.is_here:
        parser.error("the peers run on this machine, so the device must be here too")
    for name in options.parts or PARTS:
        print(f"\n{PARTS[name].__doc__}\n")
        PARTS[name](setting)


if __name__ == "__main__":
    main()
