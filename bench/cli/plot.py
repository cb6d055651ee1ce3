from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options
from bench.results.figures import figure_names
from bench.study.model import Study


def plot(
    results: options.Results = None,
    kind: Annotated[
        str,
        options.flag(
            "--kind", "KIND", "One of latency, tradeoff, scaling, layers, distribution and history."
        ),
    ] = "latency",
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--out", metavar="FILE", help="A .svg, .png or .pdf file. The default is KIND.svg."
        ),
    ] = None,
    against: Annotated[
        str | None,
        options.flag(
            "--against",
            "NAME",
            "The horizontal axis. A tradeoff takes a figure, as --on does. Scaling takes batch, threads or "
            "a named size.",
        ),
    ] = None,
    on: Annotated[
        str | None,
        options.flag("--on", figure_names(), "The figure that scaling or history draws."),
    ] = None,
    workload: options.OnlyWorkloads = None,
    device: options.OnlyDevices = None,
    precision: Annotated[
        list[str] | None, options.flag("--precision", "NAME", "Take only this precision. It may be repeated.")
    ] = None,
    batch: Annotated[list[str] | None, options.flag("--batch", "1,8", "Take only these batch sizes.")] = None,
    task: options.RankedTask = None,
    data: options.RankedData = None,
) -> None:
    """Draw results as a figure for a slide or a paper, in SVG, PNG or PDF."""
    from bench.cli.terminal import say, warn
    from bench.core.ownership import require_ours
    from bench.reporting.plotting import runner
    from bench.results.store import DEFAULT_FOLDER

    target = output or Path(f"{kind.lower()}.svg")
    if output is None:
        require_ours(target)
    runner.plot(
        results or DEFAULT_FOLDER,
        kind,
        target,
        against=against,
        on=on,
        workload=workload,
        device=device,
        precision=precision,
        batch=Study.of({"batches": batch}).batches,
        task=task,
        data=data,
        on_skip=warn,
    )
    say(f"Wrote {target}")
