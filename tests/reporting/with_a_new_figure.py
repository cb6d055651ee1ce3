"""Adds one row to the table of figures, runs the commands in its arguments, and saves what they print."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import bench
from bench.results.figures import FIGURES, Figure

ROW = Figure(
    name="gpu-clock",
    noun="clock speed",
    meaning="clock speed under load",
    heading="Clock MHz",
    unit="MHz",
    path="telemetry.gpu_clock_mhz",
    is_higher_better=True,
)


def main():
    FIGURES.append(ROW)
    # Flags are made when their command is imported, so these come after the row.
    from bench.cli import app
    from bench.cli.results import print_results
    from bench.tuning.goals import Aim

    said = {}
    for line in sys.argv[1:]:
        with redirect_stdout(io.StringIO()) as out:
            status = app(line.split(), standalone_mode=False)
        said[line] = [status or 0, out.getvalue()]
    for name in ("new", "plain"):
        with redirect_stdout(io.StringIO()) as out:
            print_results(bench.load_results(name), [Path(name)], stderr=False)
        said[f"{name} table"] = out.getvalue()
    said["keyword"] = bench.pick("new", min_gpu_clock=1100, by="latency").best.workload.name
    results = {result.workload.name: result for result in bench.load_results("new")}
    said["gain"] = Aim("gpu-clock").figure.gain(results["high"], results["low"])
    Path("said.json").write_text(json.dumps(said))


if __name__ == "__main__":
    main()
