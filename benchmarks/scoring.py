"""Peak memory of `bench run --data` as the set grows, beside a script that loads every picture first.

    python -m benchmarks.scoring PROTOTXT CAFFEMODEL FOLDER

FOLDER has pictures and a val.txt. The large set has ten links to each of them.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_LOAD_ALL_FIRST = """
import sys, numpy, onnxruntime, PIL.Image
def load(name):
    picture = PIL.Image.open(name).convert("RGB").resize((256, 256), PIL.Image.BILINEAR)
    return (numpy.float32(picture)[14:241, 14:241, ::-1] - numpy.float32([104, 117, 123])).transpose(2, 0, 1)
tensors = [load(line.rsplit(None, 1)[0]) for line in open(sys.argv[1])]
session = onnxruntime.InferenceSession("net.onnx")
for tensor in tensors:
    session.run(None, {"data": tensor[None]})
"""


def resident_bytes(pid: int) -> int:
    """Of a process and all that it started: here the agents of the engine and the reference."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = [
            c for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()
        ]
    except OSError:
        return 0
    return own + sum(resident_bytes(int(child)) for child in children)


def measure(title: str, count: int, *arguments: object) -> None:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{title} failed")
    print(f"| {title} | {count:,} | {peak / 1e6:,.0f} | {time.perf_counter() - start:.0f} |", flush=True)


def main() -> None:
    definition, weights, pictures = (Path(argument).absolute() for argument in sys.argv[1:4])
    rows = (pictures / "val.txt").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder  # so that the reference runs too
        net = (definition, "--weights", weights)
        subprocess.run([sys.executable, "-m", "bench", "export", *net, "-o", "net.onnx"], check=True)
        print("| Program | Pictures | Peak memory (MB) | Time (s) |\n|---|---:|---:|---:|")
        for copy in range(10):
            Path(str(copy)).symlink_to(pictures)
        for copies in (1, 10):
            listed = [f"{copy}/{row}\n" for copy in range(copies) for row in rows]
            Path("val.txt").write_text("".join(listed))
            flags = ("--data", "val.txt", "--mean", "104,117,123", "--device", "cpu")
            measure(
                "`bench run --data`, engine and reference", len(listed), "-m", "bench", "run", *net, *flags
            )
            measure("Loading all first, engine alone", len(listed), "-c", _LOAD_ALL_FIRST, "val.txt")


if __name__ == "__main__":
    main()
