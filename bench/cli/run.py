import json
from pathlib import Path
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.terminal import stopping_cleanly
from bench.study.model import Study

_OTHERS = (
    "An engine file works too, with --reference, and so does a study file. With none, the default set is run."
)


@options.taking(Study.declared())
def run(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD]... | STUDY.toml", help=f"{options.WORKLOAD_HELP} {_OTHERS}"),
    ] = None,
    save_study: Annotated[
        Path | None,
        options.flag("--save-study", "FILE.toml", "Also write a study file that repeats this run."),
    ] = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Build, check and time workloads on devices."""
    from bench.cli.progress import RunDisplay
    from bench.cli.results import print_results
    from bench.running.runner import run_studies
    from bench.study.files import studies_of

    studies = studies_of(workloads or (), keywords)
    folders = list(dict.fromkeys(study.out for study in studies))
    with stopping_cleanly(*folders), RunDisplay() as display:
        results = run_studies(studies, display, save_study)
    print_results(results, folders, stderr=as_json)
    if as_json:
        print(json.dumps([result.to_dict() for result in results]))
    if any(result.status == "failed" for result in results):
        raise typer.Exit(1)
