import json
from typing import Annotated

from bench.cli import options
from bench.results.figures import figure_names


def history(
    results: options.Results = None,
    on: Annotated[str, options.flag("--on", figure_names(), "The figure to follow.")] = "latency",
    threshold: options.Threshold = "2",
    workload: options.OnlyWorkloads = None,
    device: options.OnlyDevices = None,
    as_json: options.Json = False,
) -> None:
    """Show each configuration over time, its steps, and what changed at each step."""
    from bench.analysis import history as analysis
    from bench.cli.analyses import print_history
    from bench.cli.terminal import on_stderr, warn
    from bench.results.store import DEFAULT_FOLDER

    found = analysis.history(
        results or DEFAULT_FOLDER,
        on=on,
        threshold=options.threshold_in(threshold),
        workload=workload,
        device=device,
        on_skip=warn,
    )
    with on_stderr(as_json):
        print_history(found)
    if as_json:
        print(json.dumps([series.to_dict() for series in found]))
