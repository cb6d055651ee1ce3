"""The commands that find what became slower or less accurate."""

import json
from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options
from bench.cli.terminal import on_stderr, warn
from bench.core.errors import BenchError
from bench.results.figures import figure_names
from bench.results.store import DEFAULT_FOLDER

_FIGURES = f"{figure_names()}. The default is latency, or tokens for a model that generates."


def history(
    results: options.Results = None,
    on: Annotated[str | None, options.flag("--on", "FIGURE", f"The figure to follow: {_FIGURES}")] = None,
    threshold: options.Threshold = "2",
    workload: options.OnlyWorkloads = None,
    device: options.OnlyDevices = None,
    as_json: options.Json = False,
) -> None:
    """Show each configuration over time, its steps, and what changed at each step."""
    from bench.analysis import history as analysis
    from bench.cli.analyses import print_history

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


def compare(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The earlier results, as a folder or a file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The new results, as a folder or a file.")],
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression", help="Exit with 1 if anything is slower, fails or loses accuracy."
        ),
    ] = False,
    fail_on_missing: Annotated[
        bool,
        typer.Option("--fail-on-missing", help="Exit with 1 if something that BASE measured is not in NEW."),
    ] = False,
    threshold: options.Threshold = "2",
    base_device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only this device's results from BASE.")
    ] = None,
    new_device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only this device's results from NEW.")
    ] = None,
    as_json: options.Json = False,
    on: Annotated[str | None, options.flag("--on", "FIGURE", f"The figure to compare: {_FIGURES}")] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print only Markdown on stdout, for a CI job's summary.")
    ] = False,
) -> None:
    """Show what became faster or slower between two runs, devices or versions."""
    from bench.analysis import comparison
    from bench.cli.analyses import print_comparison
    from bench.reporting import gate

    if as_json and markdown:
        raise BenchError("--json and --markdown both print on stdout. Keep one.")
    found = comparison.compare(
        base,
        new,
        threshold=options.threshold_in(threshold),
        base_device=base_device,
        new_device=new_device,
        on_skip=warn,
        on=on,
    )
    with on_stderr(as_json or markdown):
        print_comparison(found)
    if markdown:
        print(gate.summary(found, fail_on_missing))
    if as_json:
        print(json.dumps(found.to_dict()))
    if (fail_on_regression and found.has_regressed) or (fail_on_missing and (found.missing or found.unread)):
        raise typer.Exit(1)
