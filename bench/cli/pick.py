import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench.analysis.picking.limits import Limits
from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.core.errors import counted

if TYPE_CHECKING:
    from bench.analysis.picking.entrants import Entrant
    from bench.analysis.picking.runner import Pick


@taking(flags_of(Limits))
def pick(
    results: options.Results = None,
    by: Annotated[
        str | None,
        options.flag(
            "--by",
            "score|latency|throughput|energy",
            "What to rank by. The default is the score, or latency with --min-score or without scores.",
        ),
    ] = None,
    device: options.OnlyDevices = None,
    task: options.RankedTask = None,
    data: options.RankedData = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Name the best configuration that passed its check and keeps to your limits."""
    from bench.analysis.picking import runner
    from bench.cli.terminal import warn
    from bench.results.store import DEFAULT_FOLDER

    sources = results or DEFAULT_FOLDER
    found = runner.pick(sources, by=by, device=device, task=task, data=data, on_skip=warn, **keywords)
    _show(found, as_json)
    if as_json:
        print(json.dumps(found.to_dict()))
    if not found.best:
        raise typer.Exit(1)


def _show(found: "Pick", stderr: bool) -> None:
    from bench.cli.terminal import print_table, say

    def described(entrant: "Entrant") -> str:
        scales = found.contest.scales
        return ", ".join(f"{scales[kind].noun} {figure.text}" for kind, figure in entrant.figures.items())

    if best := found.decision.best:
        say(f"Best for {found.question}:", stderr=stderr)
        say(f"  {best.name}", "bold green", stderr)
        say(f"  {described(best)}", stderr=stderr)
    else:
        say(f"Nothing fits for {found.question}.", "bold red", stderr)
    if miss := found.decision.nearest_miss:
        say(f"The nearest miss is {miss[0].name}: {miss[1]}.", stderr=stderr)
    if ties := found.decision.ties:
        say(f"\nThe measurements cannot tell {counted(len(ties), 'other')} from it:", stderr=stderr)
        for tie in ties:
            say(f"  {tie.name}: {described(tie)}", stderr=stderr)
    if rejected := found.rejected:
        say("", stderr=stderr)
        rows = ([f"{one.cell.title} on {one.cell.device}", one.reason] for one in rejected)
        print_table(["Not picked", "Why"], rows, stderr)
    for note in found.notes:
        say(f"\n{note}", stderr=stderr)
