"""How long a newcomer's first `bench run` takes, beside that of an earlier commit.

    python -m benchmarks.first_run COMMIT [ROUNDS]

The two take turns on the default workloads, each time with empty caches, and with the libraries of this
Python.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import bench
from benchmarks.peers import row

_ROOT = Path(__file__).parents[1]


def first_run(source: Path, scratch: Path) -> tuple[float, str]:
    """Returns the seconds of the run, and words for its number of processes and its median interval."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    homes = {f"XDG_{kind}_HOME": str(folder / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    environment = os.environ | homes | {"PYTHONPATH": str(source)}
    started = time.monotonic()
    command = [sys.executable, "-m", "bench", "run", "--device", "cpu"]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    seconds = time.monotonic() - started
    widths, processes = [], 0
    for result in bench.load_results(folder / "results"):
        assert result.timing.interval_ms and result.timing.median_ms
        processes += len(result.timing.process_medians_ms or ())
        low, high = result.timing.interval_ms
        widths.append(50 * (high - low) / result.timing.median_ms)
    return seconds, f"{processes}, ±{median(widths):.1f}%"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("commit")
    parser.add_argument("rounds", nargs="?", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        earlier = Path(scratch, "earlier")
        subprocess.run(["git", "clone", "-q", _ROOT, earlier], check=True)
        subprocess.run(["git", "checkout", "-q", arguments.commit], cwd=earlier, check=True)
        row(f"{arguments.commit} (s)", "Now (s)", "Ratio", "Processes and interval then", "Now")
        for _ in range(arguments.rounds):
            then, how_then = first_run(earlier, Path(scratch))
            now, how_now = first_run(_ROOT, Path(scratch))
            row(f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}", how_then, how_now)


if __name__ == "__main__":
    main()
