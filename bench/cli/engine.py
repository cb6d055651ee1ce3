import json
from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options
from bench.core.options import MAX_DROP_HELP
from bench.core.typed import quantity


def engine(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The .json file of one result.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to write into.")],
    device: Annotated[
        str | None,
        options.flag("--device", "NAME", "The device that has the engine, if its name has changed."),
    ] = None,
    force: options.Force = False,
    max_drop: Annotated[str | None, options.flag("--max-drop", "PERCENT", MAX_DROP_HELP)] = None,
    results: options.Evidence = None,
    as_json: options.Json = False,
) -> None:
    """Write out the engine that was timed, with its graph and what it needs."""
    from bench.cli.stopping import stopping_cleanly
    from bench.cli.terminal import say, warn
    from bench.shipping import engines

    limit = quantity("--max-drop", max_drop, "%")
    with stopping_cleanly():
        shipped = engines.engine(
            result, out, device=device, force=force, max_drop=limit, results=results or None
        )
    for warning in shipped.warnings:
        warn(warning)
    needs, others = shipped.manifest["needs"], ", ".join(file.name for file in shipped.files[1:])
    say(f"Wrote {shipped.path}, which has the result's hash. Beside it are {others}.", stderr=as_json)
    say(f"It was measured with {needs['runtime']} {needs['version']} on {needs['hardware']}.", stderr=as_json)
    if as_json:
        print(json.dumps(shipped.manifest))
