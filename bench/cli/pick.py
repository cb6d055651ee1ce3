import json
import math
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench.analysis.picking.limits import Limits
from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.core.errors import counted

if TYPE_CHECKING:
    from bench.analysis.picking.entrants import Entrant
    from bench.analysis.picking.runner import Pick
    from bench.results.cells import Cell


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
    dims: Annotated[
        list[str] | None, options.flag("--dim", "NAME=SIZE", "Take only this named size. It may be repeated.")
    ] = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Name the best configuration that has no objection against it and keeps to your limits."""
    from bench.analysis.picking import runner
    from bench.cli.terminal import warn
    from bench.results.store import DEFAULT_FOLDER

    sources = results or DEFAULT_FOLDER
    found = runner.pick(
        sources, by=by, device=device, task=task, data=data, dims=dims or (), on_skip=warn, **keywords
    )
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

    for answer in found.answers:
        question, gap = found.question_at(answer.size), "" if answer is found.decision else "\n"
        if best := answer.best:
            say(f"{gap}Best for {question}:", stderr=stderr)
            say(f"  {_named(best.cell)}", "bold green", stderr)
            say(f"  {described(best)}", stderr=stderr)
        else:
            say(f"{gap}Nothing fits for {question}.", "bold red", stderr)
        if miss := answer.nearest_miss:
            say(f"The nearest miss is {_named(miss[0].cell)}: {miss[1]}.", stderr=stderr)
        if answer.ties:
            say(
                f"\nThe measurements cannot tell {counted(len(answer.ties), 'other')} from it:", stderr=stderr
            )
        for tie in answer.ties:
            say(f"  {_named(tie.cell)}: {described(tie)}", stderr=stderr)
    if rejected := found.rejected:
        say("", stderr=stderr)
        rows = ([_named(one.cell), one.reason] for one in rejected)
        print_table(["Not picked", "Why"], rows, stderr)
    for note in found.notes:
        say(f"\n{note}", stderr=stderr)
    if (best := found.decision.best) and (file := best.cell.result.file) and not best.cell.is_seeded:
        evidence = best.cell.evidence  # `bench engine` must accept the loss that this answer accepts
        limit = f" --max-drop {math.ceil(evidence.drop or 0)}" if evidence.losses() else ""
        say(f"\nTo take it away: bench engine {shlex.quote(str(file))} -o ship{limit}", stderr=stderr)


def _named(cell: "Cell") -> str:
    return f"{cell.title} on {cell.device}{', with seeded weights' if cell.is_seeded else ''}"
