import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bench.cli import options
from bench.core.errors import BenchError, counted
from bench.core.typed import quantity
from bench.results import figures

if TYPE_CHECKING:
    from rich.text import Text

    from bench.analysis.runner import Change, Comparison

_STYLES = {
    "faster": "green",
    "slower": "bold red",
    "better": "green",
    "worse": "bold red",
    "cannot tell": "yellow",
}


def compare(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The earlier results, as a folder or a file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The new results, as a folder or a file.")],
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression", help="Exit with 1 if anything is slower, fails or loses accuracy."
        ),
    ] = False,
    fail_on_missing: Annotated[
        bool,
        typer.Option("--fail-on-missing", help="Exit with 1 if something that BASE measured is not in NEW."),
    ] = False,
    threshold: options.Threshold = None,
    base_device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only this device's results from BASE.")
    ] = None,
    new_device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only this device's results from NEW.")
    ] = None,
    as_json: options.Json = False,
    on: options.Measured = "latency",
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print only Markdown on stdout, for a CI job's summary.")
    ] = False,
) -> None:
    """Show what became faster or slower between two runs, devices or versions."""
    from bench.analysis import gate, runner
    from bench.cli.terminal import warn

    if as_json and markdown:
        raise BenchError("--json and --markdown both print on stdout. Keep one.")
    percent = quantity("--threshold", threshold, "%")
    found = runner.compare(
        base,
        new,
        threshold=runner.DEFAULT_THRESHOLD if percent is None else percent,
        base_device=base_device,
        new_device=new_device,
        on_skip=warn,
        on=on,
    )
    _show(found, as_json or markdown)
    if markdown:
        print(gate.summary(found, fail_on_missing))
    if as_json:
        print(json.dumps(found.to_dict()))
    if (fail_on_regression and found.has_regressed) or (fail_on_missing and (found.missing or found.unread)):
        raise typer.Exit(1)


def _show(found: "Comparison", stderr: bool) -> None:
    from bench.cli.terminal import say
    from bench.results.cells import grouped

    for devices, changes in grouped(found.changes, lambda c: _either(c.base.device, c.new.device)).items():
        say(devices, "bold", stderr)
        _show_changes(changes, stderr)
        say("", stderr=stderr)
    for kind, cells in (("missing from NEW", found.missing), ("only in NEW", found.added)):
        for cell in cells:
            say(f"{kind}: {cell.title} on {cell.device} ({cell.result.outcome})", "yellow", stderr)
    _show_doubts(found.changes, stderr)
    regressed = [change for change in found.changes if change.regressions]
    for change in regressed:
        causes = "; ".join(change.regressions)
        say(f"regression: {change.new.title} on {change.new.device}: {causes}.", "bold red", stderr)
    counts = Counter(change.verdict for change in found.changes)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    summary = f"{verdicts}, at a threshold of {found.threshold:g}%"
    say(f"{summary}. {counted(len(regressed), 'regression')}.", "bold", stderr)
    if found.unread:
        say(
            f"{counted(len(found.unread), 'file')} could not be read, so the gate cannot pass.",
            "bold red",
            stderr,
        )


def _show_doubts(changes: list["Change"], stderr: bool) -> None:
    from bench.analysis.speed import BETWEEN_BUILDS
    from bench.cli.terminal import say

    if rebuilt := sum(change.speed.builds == "assumed" for change in changes):
        say(
            f"The engines differ in {counted(rebuilt, 'cell')}, so {BETWEEN_BUILDS:.0%} is "
            "allowed for variation between builds. It can be more: `bench run --builds 3` measures it.",
            stderr=stderr,
        )
    if any(change.speed.is_of_quickest_samples for change in changes):
        say(
            "On a CPU the figures are those of the quickest 1% of samples, which other work disturbs least.",
            stderr=stderr,
        )
    if any(
        c.verdict in ("faster", "slower")
        and c.base.setup.is_cpu
        and c.new.setup.is_cpu
        and not (c.base.history[1:] or c.base.result.timing.process_medians_ms or c.is_another_net)
        for c in changes
    ):
        say(
            "A shared CPU can vary this much by itself. To measure that, put several runs in BASE.",
            stderr=stderr,
        )


def _show_changes(changes: list["Change"], stderr: bool) -> None:
    from bench.cli.terminal import print_table, say

    unit = changes[0].measure.unit
    headers = [
        "Workload",
        "Precision",
        ">Batch",
        f">Base {unit}",
        f">New {unit}",
        ">Change %",
        ">± %",
        "Verdict",
    ]
    print_table([*headers, "Check?", ">Error?"], map(_row, changes), stderr)
    for change in changes:
        for name, metric in change.metrics.items():
            old, now, margin = (
                figures.score(v, metric.unit) for v in (metric.base, metric.new, metric.uncertainty)
            )
            text = f"{old} -> {now} ({figures.score_change(metric.change, metric.unit)} ±{margin})"
            say(f"{change.new.title}: {figures.metric_title(name)} {text}", stderr=stderr)
    differences = Counter(
        f"{name}: {_either(*values)}" for change in changes for name, values in change.differences.items()
    )
    for text, count in differences.items():
        where = f" (in {count} of {len(changes)} cells)" if count < len(changes) else ""
        say(f"differs: {text}{where}", stderr=stderr)


def _row(change: "Change") -> list["str | Text"]:
    from bench.cli.terminal import plain

    speed, before, after = change.speed, change.base.result, change.new.result
    return [
        change.new.marked_workload,
        _either(change.base.precision, change.new.precision),
        str(after.batch),
        figures.significant(speed.base_value),
        figures.significant(speed.new_value),
        figures.MISSING if speed.change is None else f"{speed.change:+.1f}",
        figures.percent(speed.uncertainty),
        plain(speed.verdict, _STYLES.get(speed.verdict, "")),
        _either(before.outcome, after.outcome),
        _either(figures.error(before.accuracy.error), figures.error(after.accuracy.error)),
    ]


def _either(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"
