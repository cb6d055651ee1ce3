"""Follows each piece of `bench explain`'s advice on a real device, and prints the measured gain.

    python -m benchmarks.advice [--device NAME] [--out DIR] [--only RULE]... [--generator FOLDER]

Each start is profiled and explained, and the advised command is run as it was printed. The networks have
seeded weights. A rule whose start gets no such advice on this device is listed as not advised.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import bench
from bench.core import formats
from bench.results.schema import Result
from benchmarks.peers import row

_PICTURES, _PICTURE_SIDES = 24, (1080, 1920)  # a camera's frames
_PIPELINE = "squeezenet1.1 --preprocess imagenet --pipeline --data {pictures}"
_DECODER = "{generator} --prompt-tokens 16 --new-tokens 32"
# What to run first for each rule, on a CPU and on a GPU.
ON_A_CPU = {
    "int8": "resnet50 --profile",
    "strides": "resnet50 --profile",
    "threads": "squeezenet1.0 --threads 1",
    "fast-resize": _PIPELINE,
    "fewer-bits": _DECODER,
}
ON_A_GPU = {
    "fp16": "squeezenet1.1 --effort quick",
    "effort": "squeezenet1.1 --fp16 --effort quick",
    "branches": "squeezenet1.1 --fp16 --profile",
    "batch": "squeezenet1.1 --fp16 --profile",
    "streams": "squeezenet1.1 --fp16 --profile",
    "int8": "resnet50 --fp16 --batch 32 --profile",
    "strides": "resnet50 --fp16 --batch 32 --profile",
    "gelu": "vit-s --fp16 --batch 32 --profile",
    "input-type": "resnet50 --fp16 --batch 32 --profile",
    "fast-resize": f"{_PIPELINE} --fp16",
    "in-engine": f"{_PIPELINE} --fp16",
    "fewer-bits": _DECODER,
    "cuda-graph": "timm:resnet18 --fp16 --batch 8 --option graph=off",
    "compile": "timm:resnet18 --fp16 --batch 8",
    "sums": "efficientnet-b0 --fp16 --batch 8 --option channels_last=on --option compile=on --profile",
}
_OF_PYTORCH = ("fewer-bits", "cuda-graph", "compile", "sums")  # on a GPU, these start on --torch-device


def _at_its_best(result: Result) -> float:
    return 1000 / max([result.timing.throughput or 0, *(own.throughput for own in result.streams or ())])


def _figure(rule: str, result: Result) -> tuple[str, Callable[[Result], float]]:
    """Returns what the rule promises to lower, in milliseconds."""
    if result.generation:
        return "a token", lambda own: 1000 / own.at("generation.tokens_per_second")
    if result.pipeline:
        return "the whole job", lambda own: own.at("pipeline.median_ms")
    if rule in ("batch", "streams"):
        return "an item, under load", _at_its_best
    if rule == "input-type":
        return "an inference with its copies", lambda own: own.at("timing.end_to_end_ms")
    return "an inference", lambda own: own.at("timing.median_ms")


def run(command: str, out: Path) -> Result:
    before = set(out.glob("*.json"))
    words = [sys.executable, "-m", *shlex.split(command), "--out", str(out)]
    done = subprocess.run(words, capture_output=True, text=True)
    if not (written := set(out.glob("*.json")) - before):
        sys.exit(f"{command}: {done.stderr}")
    return bench.load_results(written)[0]


def write_pictures(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for index in range(_PICTURES):
        patches = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        patches.resize(_PICTURE_SIDES[::-1]).save(folder / f"{index}.jpg")
    (folder / "val.txt").write_text("".join(f"{index}.jpg {index}\n" for index in range(_PICTURES)))


def follow(rule: str, first: Result, out: Path) -> None:
    # Other results are hidden from the explanation, since it drops any advice that they show to lose.
    alone = bench.load_results(first.file or ())[0]
    object.__setattr__(alone, "file", None)
    commands = {advice.name: advice.command for advice in bench.explain(alone, results=[]).advice}
    if rule not in commands:
        row(rule, first.workload.name, "", "", "", first.reason or "not advised")
        return
    second = run(commands[rule], out)
    if second.status != "ok":
        row(rule, first.workload.name, "", "", "", f"{second.status}: {second.reason}")
        return
    noun, figure = _figure(rule, first)
    times = figure(first), figure(second)
    gain = formats.times(times[0] / times[1], "faster", "slower")
    row(rule, first.workload.name, noun, *map(formats.significant, times), gain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--torch-device", default="torch-cuda", help="PyTorch on the same GPU")
    parser.add_argument("--out", type=Path, help="where to keep the results")
    parser.add_argument("--only", action="append", metavar="RULE", choices=sorted(ON_A_CPU | ON_A_GPU))
    parser.add_argument("--generator", help="a model that generates, for the rule fewer-bits")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch, "results")
        pictures = out / "pictures"
        pictures.mkdir(parents=True, exist_ok=True)
        write_pictures(pictures)
        device = shlex.quote(options.device)
        is_cpu = run(f"bench run fpn-seg --device {device} --effort quick", Path(scratch)).device.is_cpu
        starts: dict[str, Result] = {}
        row("Advice", "Network", "Milliseconds for", "Before", "After", "Gain")
        for rule, start in (ON_A_CPU if is_cpu else ON_A_GPU).items():
            if rule not in (options.only or [rule]) or (start == _DECODER and not options.generator):
                continue
            own = shlex.quote(options.torch_device) if rule in _OF_PYTORCH and not is_cpu else device
            paths = {
                "pictures": shlex.quote(str(pictures)),
                "generator": shlex.quote(options.generator or ""),
            }
            command = f"bench run {start.format(**paths)} --device {own}"
            if command not in starts:
                starts[command] = run(command, out)
            follow(rule, starts[command], out)


if __name__ == "__main__":
    main()
