import json
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.running.request import GROUPS

_ENGINES = "An engine file works too, with --reference."


@taking(
    options.float_flags,
    options.eight_bit_flags,
    *map(flags_of, GROUPS),
    options.net_flags,
    options.preprocessing_flags,
    options.reference_flag,
)
def run(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORKLOAD]...",
            help=f"{options.WORKLOAD_HELP} {_ENGINES} With none, the default set is run.",
        ),
    ] = None,
    name: options.Name = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Build, check and time workloads on devices."""
    from bench.cli.progress import RunDisplay, print_results
    from bench.cli.stopping import stopping_cleanly
    from bench.running import runner

    precisions = [*keywords.pop("floats"), *keywords.pop("eight_bits")]
    with stopping_cleanly(keywords["out"]), RunDisplay() as display:
        results = runner.run(workloads or (), precisions=precisions, name=name, observer=display, **keywords)
    print_results(results, keywords["out"], stderr=as_json)
    if as_json:
        print(json.dumps([result.to_dict() for result in results]))
    if any(result.status == "failed" for result in results):
        raise typer.Exit(1)
