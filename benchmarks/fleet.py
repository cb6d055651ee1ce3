"""What a run sends over SSH, beside a plain copy, and 16 devices side by side beside one at a time.

    python -m benchmarks.fleet

Every device is ONNX Runtime behind a real sshd on loopback. Bytes are counted on the TCP connection.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import bench
from bench.devices.config import add_device
from benchmarks.loopback import Sshd

DEVICES = 16
BATCHES = (1, 2)


def add(name: str) -> str:
    cache = str(Path("caches", name).absolute())
    add_device(name, {"ssh": "board", "python": sys.executable, "backend": "onnxruntime", "cache": cache})
    return name


def row(title: str, sshd: Sshd, task: Callable[[], object]) -> None:
    before, start = sshd.cable.bytes_out, time.perf_counter()
    task()
    sent, seconds = sshd.cable.bytes_out - before, time.perf_counter() - start
    print(f"| {title} | {sent / 1e6:,.2f} | {seconds:.1f} |", flush=True)


def copy_plainly(path: Path) -> None:
    with path.open("rb") as file:
        subprocess.run(["ssh", "board", "cat > /dev/null"], stdin=file, capture_output=True, check=True)


def audit(folder: str, devices: list[str]) -> str:
    found = sorted((r.device.name, r.batch, r.outcome) for r in bench.load_results(folder))
    wanted = sorted((name, batch, "pass") for name in devices for batch in BATCHES)
    if found != wanted:
        raise SystemExit(f"{folder}: lost or failed: {set(wanted) - set(found)}")
    return f"{folder}: {len(found)} of {len(wanted)} results are on disk, and all pass."


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Sshd(Path(folder, "ssh")) as sshd:
        os.chdir(folder)
        os.environ.update(XDG_CONFIG_HOME=folder, PATH=f"{sshd.bin}:{os.environ['PATH']}")
        print("| Task | Sent (MB) | Time (s) |\n|---|---:|---:|")
        bench.load_workload("vgg16").export("vgg16.onnx", 1)
        row("`ssh cat` of VGG-16's ONNX file", sshd, lambda: copy_plainly(Path("vgg16.onnx")))
        add("one")
        for title in ("First run of VGG-16", "Second run"):
            row(title, sshd, lambda: bench.run("vgg16", devices="one"))

        def run(devices: list[str], out: str) -> object:
            return bench.run("squeezenet1.1", devices=devices, batches=BATCHES, out=out)

        apart, together = ([add(f"{kind}{n}") for n in range(DEVICES)] for kind in ("apart", "together"))
        row(f"{DEVICES} devices, a run for each", sshd, lambda: [run([name], "apart") for name in apart])
        row(f"{DEVICES} devices in one run", sshd, lambda: run(together, "together"))
        print(audit("apart", apart), audit("together", together), sep="\n")


if __name__ == "__main__":
    main()
