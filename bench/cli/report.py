"""The commands that render results, and that print their schema."""

import gc
import json
from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options


def schema() -> None:
    """Print the JSON Schema of a result file."""
    from pydantic import TypeAdapter

    from bench.results.schema import SCHEMA, Result

    found = TypeAdapter(Result).json_schema()
    found["properties"]["schema"] = {"const": SCHEMA}
    found["required"].insert(0, "schema")
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(head | found | {"title": "A result of bench"}, indent=1))


def report(
    results: options.Results = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--out",
            metavar="FILE",
            help="The .html, .md, .csv or .json file. The default is report.html.",
        ),
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The workload, precision or device that others are compared with. It may be repeated.",
        ),
    ] = None,
    template: Annotated[
        Path | None, typer.Option(metavar="FILE|DIR", help="Your own Jinja2 template, or a folder of them.")
    ] = None,
) -> None:
    """Render results as one self-contained HTML file, or as Markdown, CSV or JSON."""
    from bench.cli.terminal import say, warn
    from bench.reporting import page
    from bench.results.store import DEFAULT_FOLDER

    sources = results or DEFAULT_FOLDER
    # Results hold millions of samples and no cycles, so the collector would only keep walking over them.
    gc.disable()
    try:
        written = page.report(sources, output, on_skip=warn, baseline=baseline or (), template=template)
    finally:
        gc.enable()
    say(f"Wrote {written}")
