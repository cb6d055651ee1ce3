from pathlib import Path
from typing import Annotated

import typer


def report(
    results: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RESULTS]...", help="Result files and folders. Default: results."),
    ] = None,
    output: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The file to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Render results as one self-contained HTML file."""
    from bench.cli.terminal import say, warn
    from bench.reporting import page
    from bench.results.store import DEFAULT_FOLDER

    say(f"Wrote {page.report(results or DEFAULT_FOLDER, output, on_skip=warn)}")
