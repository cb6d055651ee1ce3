import json
from typing import Annotated, Any

import typer

from bench.analysis.picking.limits import LIMIT_KEYWORDS, SCORE
from bench.cli import options
from bench.results.figures import goals


@options.taking(LIMIT_KEYWORDS)
def pick(
    results: options.Results = None,
    by: Annotated[
        str | None,
        options.flag(
            "--by",
            "|".join([SCORE, *goals()]),
            "What to rank by. The default is the score, or latency with --min-score or without scores.",
        ),
    ] = None,
    device: options.OnlyDevices = None,
    task: options.RankedTask = None,
    data: options.RankedData = None,
    dims: Annotated[
        list[str] | None, options.flag("--dim", "NAME=SIZE", "Take only this named size. It may be repeated.")
    ] = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Name the best configuration that has no objection against it and keeps to your limits."""
    from bench.analysis.picking import runner
    from bench.cli.analyses import print_pick
    from bench.cli.terminal import on_stderr, warn
    from bench.results.store import DEFAULT_FOLDER

    sources = results or DEFAULT_FOLDER
    found = runner.pick(
        sources, by=by, device=device, task=task, data=data, dims=dims or (), on_skip=warn, **keywords
    )
    with on_stderr(as_json):
        print_pick(found)
    if as_json:
        print(json.dumps(found.to_dict()))
    if not found.best:
        raise typer.Exit(1)
