"""How long `bench report` takes and how large its page is, beside only parsing the same files.

    python -m benchmarks.reporting

The input is the real results in benchmarks/results/, copied under other names. No figure is a measurement.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import bench
from bench.results.cells import cells_of
from bench.results.schema import Result
from bench.results.store import save_result

_RESULTS = Path(__file__).with_name("results")
_DEVICES = 5
_RUNS = 3
_PARSE = "import json, pathlib, sys; [json.loads(f.read_text()) for f in pathlib.Path(sys.argv[1]).iterdir()]"


def many_results(total: int) -> list[Result]:
    """Each is a cell of its own, which is the most that a report can have to draw."""
    cells = cells_of(bench.load_results(_RESULTS))
    real = [cell.newest(lambda r: any(x.ms for x in r.layers or ())) or cell.result for cell in cells]

    def copies() -> Iterator[Result]:
        for copy in count():
            nets, device = divmod(copy, _DEVICES)
            for result in real:
                yield replace(
                    result,
                    workload=replace(result.workload, name=result.workload.name + f"-{nets}" * bool(nets)),
                    device=replace(result.device, name=f"{result.device.name}-{device}"),
                )

    return list(islice(copies(), total))


def seconds(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    print("| Results | Parsing alone (s) | `bench report` (s) | Page (MB) |\n|---:|---:|---:|---:|")
    for total in (1000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder, page = Path(scratch, "results"), Path(scratch, "report.html")
            for result in many_results(total):
                save_result(result, folder)
            runs = [
                (seconds("-c", _PARSE, folder), seconds("-m", "bench", "report", folder, "-o", page))
                for _ in range(_RUNS)
            ]
            parsing, reporting = map(statistics.median, zip(*runs, strict=True))
            print(
                f"| {total:,} | {parsing:.2f} | {reporting:.2f} | {page.stat().st_size / 1e6:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
