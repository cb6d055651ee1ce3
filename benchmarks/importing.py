"""Times `bench export` beside Caffe's own loading, and against the depth of the net.

    python benchmarks/importing.py CAFFE_PYTHON

Each figure is the median of five fresh processes, taken in turn with its peer's.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.workloads.catalog import packages

ROUNDS = 5

MAKE_WEIGHTS = """
import sys, caffe, numpy
net = caffe.Net(sys.argv[1], caffe.TEST)
for blobs in net.params.values():
    for blob in blobs:
        blob.data[...] = numpy.random.RandomState(0).uniform(0.01, 0.02, blob.data.shape)
net.save(sys.argv[2])
"""
CAFFE_LOAD = """
import sys, time, caffe
start = time.perf_counter()
caffe.Net(sys.argv[1], caffe.TEST, weights=sys.argv[2])
print(time.perf_counter() - start)
"""
BENCH_EXPORT = """
import sys, time, bench
load = bench.load_workload
start = time.perf_counter()
load(sys.argv[1], sys.argv[2]).export(sys.argv[3])
print(time.perf_counter() - start)
"""


class Run(NamedTuple):
    process_seconds: float
    work_seconds: float  # after the imports
    peak_gb: float


def run(*command: str | Path) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"GLOG_minloglevel": "2"}
    ) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return Run(time.perf_counter() - start, float(printed or 0), usage.ru_maxrss * 1024 / 1e9)


def in_turn(commands: dict[str, tuple[str | Path, ...]]) -> list[Run]:
    rounds = [[run(*command) for command in commands.values()] for _ in range(ROUNDS)]
    medians = [Run(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    for title, (process, work, peak) in zip(commands, medians, strict=True):
        print(f"{title:32} process {process:5.2f} s   after imports {work:5.2f} s   peak {peak:.2f} GB")
    return medians


def deepened(text: str, times: int) -> str:
    """ResNet-50 with the block res2b repeated until it has `times` as many layers."""
    paragraphs = text.split("\n\n")
    index = next(i for i, paragraph in enumerate(paragraphs) if 'name: "res2b"' in paragraph)
    block = paragraphs[index]
    extra = (times - 1) * text.count("layer {") // block.count("layer {")
    copies, previous = [], "res2a"
    for number in range(extra):
        copies.append(re.sub(r'(?<=2b)(?=[_"])', f"-{number}", block).replace('"res2a"', f'"{previous}"'))
        previous = f"res2b-{number}"
    paragraphs[index : index + 1] = [*copies, block.replace('"res2a"', f'"{previous}"')]
    return "\n\n".join(paragraphs)


def main(caffe: str, folder: Path) -> None:
    def with_weights(name: str, text: str) -> tuple[Path, Path]:
        definition, weights = folder / f"{name}.prototxt", folder / f"{name}.caffemodel"
        definition.write_text(text)
        run(caffe, "-c", MAKE_WEIGHTS, definition, weights)
        print(f"{name}: {text.count('layer {'):,} layers, {weights.stat().st_size / 1e6:.0f} MB of weights")
        return definition, weights

    def export(files: tuple[Path, Path]) -> tuple[str | Path, ...]:
        return sys.executable, "-c", BENCH_EXPORT, *files, folder / "out.onnx"

    vgg16, resnet50 = ((packages()[name] / "deploy.prototxt").read_text() for name in ("vgg16", "resnet50"))
    files = with_weights("vgg16", vgg16)
    theirs, ours = in_turn(
        {"Caffe loads it": (caffe, "-c", CAFFE_LOAD, *files), "bench exports it": export(files)}
    )
    print(
        f"bench / Caffe: {ours.process_seconds / theirs.process_seconds:.2f}× for the process, "
        f"{ours.work_seconds / theirs.work_seconds:.2f}× after imports\n"
    )

    # Narrow, so that the time goes to the layers and not to copying their weights.
    narrow = re.sub(r"num_output: (\d+)", lambda found: f"num_output: {int(found[1]) // 8}", resnet50)
    nets = {f"depth-{times}x": with_weights(f"depth-{times}x", deepened(narrow, times)) for times in (1, 10)}
    shallow, deep = in_turn({f"bench exports {name}": export(files) for name, files in nets.items()})
    print(f"ten times as deep: {deep.work_seconds / shallow.work_seconds:.1f}× after imports")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
