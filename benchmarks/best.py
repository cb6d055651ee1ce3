"""python -m benchmarks.best [OPTIONS] [NET...]: what `bench tune` finds, beside torch.compile and trtexec.

It gives median milliseconds, in fp16 on this machine's GPU or in fp32 on its CPU. torch.compile starts from
the library's own module. trtexec starts from bench's timing cache, and gets bench's graph with the
approximate GELU and, where it has one, an export of its own. Each engine is built and timed with the GPU to
itself. A network's figures are stored as soon as it is done.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import bench
from bench.results.schema import Result
from bench.running.observer import Observer
from benchmarks import trtexec
from benchmarks.peers import PROGRAMS, gpu_to_itself, row
from benchmarks.programs.compiled_module import MODERN, mode

PRECISIONS = {"cuda": "fp16", "cpu": "fp32"}
MODES = {"cuda": ["default", "tanh", "autotune+tanh"], "cpu": ["default", "autotune"]}
EXPORTS = ("bench", "traced")  # the second is from PyTorch's older exporter
FUSED = ("swin-t",)  # timm leaves their attention plain, which is slower
Times = dict[str, float]  # milliseconds, by the peer's name


def say(options: argparse.Namespace, net: str, text: str) -> None:
    print(f"{time.time() - options.began:4.0f} s  {net}: {text}", file=sys.stderr, flush=True)


def compiled_peers(options: argparse.Namespace, net: str) -> Times:
    """The modes import their libraries side by side, and then take turns to compile and be timed."""
    times, flags = {}, ["--chip", options.chip, "--wait", *(["--kernels"] if options.kernels else ())]
    with ExitStack() as stack:
        peers = {}
        for own in (f"{own}+fused" if net in FUSED else own for own in options.modes):
            command = [sys.executable, PROGRAMS / "compiled_module.py", net, str(options.batch), own, *flags]
            peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            peers[f"torch.compile {own}"] = stack.enter_context(peer)
        for peer in peers.values():
            assert peer.stdout
            peer.stdout.readline()
        for name, peer in peers.items():
            with gpu_to_itself(options.device):
                lines = peer.communicate("\n")[0].splitlines()
            say(options, net, f"{name} gives " + "\n".join(reversed(lines)))
            if peer.returncode:
                raise RuntimeError(f"{name} failed")
            times[name] = json.loads(lines[-1])["ms"]
    return times


class Progress(Observer):
    """Prints each trial, and ends the search after --trials, as Ctrl-C does."""

    def __init__(self, options: argparse.Namespace, net: str) -> None:
        self._options, self._net, self._trials = options, net, 0

    def stage(self, title: str, stage: str) -> None:
        if self._trials == self._options.trials:
            raise KeyboardInterrupt

    def finished(self, result: Result) -> None:
        self._trials += 1
        outcome = f"{result.timing.median_ms} ms" if result.outcome == "pass" else result.reason
        say(self._options, self._net, f"{result.device.name} {result.options or 'by default'}: {outcome}")


def tune(options: argparse.Namespace, net: str) -> dict[str, Any] | None:
    found = bench.tune(
        net,
        device=options.devices,
        observer=Progress(options, net),
        precisions=PRECISIONS[options.chip],
        batches=options.batch,
        weights="seeded",
        budget=options.budget,
        out=options.out,
    )
    for problem in filter(None, (own.problem for own in found.devices)):
        say(options, net, problem)
    if not found.best:
        return None
    return {
        "ms": found.best.timing.median_ms,
        "command": found.best.command,
        "trials": len(found.tried),
        "ended": found.ended,
    }


def fp16_edges(net: str, batch: int) -> list[str]:
    """trtexec's flags for fp16 inputs and outputs, which `bench tune` may choose too. Tokens are integers."""
    inputs = bench.load_workload(net, weights="seeded").summary(batch).inputs.values()
    sides = ["input", "output"] if all(spec.dtype == "float32" for spec in inputs) else ["output"]
    return [f"--{side}IOFormats=fp16:chw" for side in sides]


def trtexec_peers(options: argparse.Namespace, net: str) -> Times:
    peer, times = trtexec.Peer(options, net, options.batch), {}
    exports = [own for own in options.exports if own == "bench" or net in trtexec.TRACED]
    flags = ["--fp16", *fp16_edges(net, options.batch)]
    for export in exports or ["bench"]:
        graph = peer.approximate_graph if export == "bench" else peer.traced_graph
        name = f"trtexec {export}"
        times[name] = peer.median_ms(peer.build(graph, *flags))
        say(options, net, f"{name} gives {times[name]:.4g} ms")
    return times


def compare(options: argparse.Namespace, net: str) -> dict[str, Any]:
    peers, ours = compiled_peers(options, net), tune(options, net)
    if options.trtexec:
        peers |= trtexec_peers(options, net)
    return {"net": net, "batch": options.batch, "bench": ours, "peers": peers}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "nets",
        nargs="*",
        metavar="NET",
        help="Of the modern set, timm:NAME or a folder that transformers saved. The default is the set.",
    )
    add("--device", action="append", dest="devices", help="Repeat it for several. The default is torch-cuda.")
    add("--chip", choices=PRECISIONS, default="cuda", help="Where PyTorch compiles.")
    add("--batch", type=int, default=8)
    add(
        "--mode",
        action="append",
        dest="modes",
        type=mode,
        help="Of compiled_module.py. Repeat it for several. On a GPU, the default modes include tanh.",
    )
    add("--kernels", action="store_true", help="Print torch.compile's slowest kernels on a GPU.")
    add("--trtexec", metavar="PATH", help="Also build and time each network with this trtexec.")
    add("--export", action="append", dest="exports", choices=EXPORTS, help="trtexec's. The default is both.")
    add("--keep", type=Path, help="A folder that keeps trtexec's engines for another run.")
    add("--budget", type=float, default=600, help="Seconds for tuning each network.")
    add("--trials", type=int, help="End each search after so many. A device's second is its likeliest.")
    add("--jobs", type=int, default=1, help="Networks at once. They take turns on the GPU, within --budget.")
    add("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if options.jobs > 1 and options.chip == "cpu":
        parser.error("searches on a CPU would slow each other, so leave out --jobs")
    options.nets = list(dict.fromkeys(options.nets)) or sorted(path.name for path in MODERN.iterdir())
    options.devices = options.devices or ["torch-cuda" if options.chip == "cuda" else "torch"]
    options.modes = list(dict.fromkeys(options.modes or MODES[options.chip]))
    options.exports = list(dict.fromkeys(options.exports or EXPORTS))
    options.device = options.devices[0]  # whose GPU the peers take turns on
    options.began = time.time()
    return options


def show(options: argparse.Namespace, found: dict[str, Any]) -> bool:
    """Stores and prints a network's figures, and returns whether bench has one."""
    with (options.out / "best.jsonl").open("a") as file:
        print(json.dumps(found), file=file)
    if not (ours := found["bench"]):
        say(options, found["net"], "no engine passed")
        return False
    name, ms = min(found["peers"].items(), key=lambda pair: pair[1])
    speed = f"{ms / ours['ms']:.3f}×"
    row(found["net"], f"{ours['ms']:.4g}", name, f"{ms:.4g}", speed, ours["trials"], ours["command"])
    return True


def main() -> None:
    options = read_options()
    options.out.mkdir(parents=True, exist_ok=True)
    row("Network", "bench", "The best peer", "Its time", "bench's speed against it", "Trials", "Command")
    is_whole, spawn = True, multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as pool,
    ):
        options.keep = options.keep or folder
        nets = {pool.submit(compare, options, net): net for net in options.nets}
        for done in as_completed(nets):
            if error := done.exception():
                say(options, nets[done], f"failed: {error.__cause__ or error}")
            is_whole &= not error and show(options, done.result())
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
