import json
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

import bench
from bench.cli import options
from bench.cli.terminal import console, on_stderr, plain, print_table, say, warn
from bench.core import formats
from bench.core.options import QUANTIZED, BuildOptions
from bench.study.model import Study

if TYPE_CHECKING:
    from bench.results.sweep import Outcome, Sweep

_STYLES = {"pass": "green", "fail": "bold red", "error": "bold red", "invalid": "dim"}


@options.taking(Study.declared("precisions", "devices", "out"), BuildOptions.declared(), without=QUANTIZED)
def sweep(
    suite: Annotated[
        str | None,
        typer.Argument(
            metavar="[SUITE]", help="A suite's name or .toml file. Leave it out to list the suites."
        ),
    ] = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Check a family of small nets against Caffe, over a grid of parameters."""
    from rich.progress import Progress

    from bench.devices.config import find_device
    from bench.sweeps.suite import read_suite, suites

    if suite is None:
        described = {name: read_suite(path).description for name, path in suites().items()}
        if as_json:
            print(json.dumps(described))
        else:
            print_table(("Suite", "Description"), described.items())
        return
    devices, precisions = keywords.pop("devices", ["local"]), keywords.pop("precisions", ["fp32"])
    screen, sweeps = console(stderr=True), []
    bar = Progress(console=screen, transient=True, disable=not screen.is_terminal)
    task = bar.add_task("sweeping", total=None)
    for device in [find_device(name).name for name in devices]:
        for precision in precisions:
            with bar:
                found = bench.sweep(
                    suite,
                    device=device,
                    precision=precision,
                    progress=lambda done, total: bar.update(task, completed=done, total=total),
                    **keywords,
                )
            with on_stderr(as_json):
                _show(found)
            sweeps.append(found)
    if as_json:
        print(json.dumps([found.to_dict() for found in sweeps]))
    if any(found.has_failed for found in sweeps):
        raise typer.Exit(1)


def _show(found: "Sweep") -> None:
    """Prints a sweep as a table, with the last parameter across the columns and the others down the rows."""
    backend = f"{found.backend.name} {found.backend.version}"
    judges = " and ".join(sorted({o.reference for o in found.outcomes if o.reference})) or "nothing"
    say(f"{found.suite} in {found.precision} on {found.device.hardware}, {backend}, against {judges}", "bold")
    *down, across = found.axes
    rows = groupby(found.outcomes, key=lambda outcome: [outcome.point[name] for name in down])
    headers = [*down, *(f"{across} {label}".rstrip("?") for label in found.axes[across])]
    print_table(headers, ([*labels, *map(_cell, outcomes)] for labels, outcomes in rows))
    if any(outcome.has_windows_past_the_edge for outcome in found.outcomes):
        say("* has windows past the edge. Where Caffe gives NaN there, those places are left out.")
    for outcome in found.outcomes:
        if outcome.reason:
            where = ", ".join(f"{name} {label}" for name, label in outcome.point.items())
            say(f"{outcome.verdict}: {where}: {outcome.reason}", _STYLES.get(outcome.verdict, ""))
    for warning in found.warnings:
        warn(warning)
    say(f"{found.tally}\n")


def _cell(outcome: "Outcome") -> Text:

    text: str = outcome.verdict
    if outcome.is_all_zeros:
        text += " all zeros"
    elif outcome.error is not None:
        text += f" {formats.error(outcome.error)}"
    if outcome.has_windows_past_the_edge:
        text += "*"
    return plain(text, _STYLES.get(outcome.verdict, "yellow"))
