import json
from typing import TYPE_CHECKING

from bench.cli import options
from bench.core.errors import counted
from bench.core.typed import quantity
from bench.results import figures

if TYPE_CHECKING:
    from bench.analysis.history import Series, Step

_BLOCKS = "▁▂▃▄▅▆▇█"
_RUNS_DRAWN = 30
_LEAST_SPAN = 0.1  # of the values, so that small noise looks small


def history(
    results: options.Results = None,
    on: options.Measured = "latency",
    threshold: options.Threshold = None,
    workload: options.OnlyWorkloads = None,
    device: options.OnlyDevices = None,
    as_json: options.Json = False,
) -> None:
    """Show each configuration over time, its steps, and what changed at each step."""
    from bench.analysis import history as analysis
    from bench.analysis.runner import DEFAULT_THRESHOLD
    from bench.cli.terminal import warn
    from bench.results.store import DEFAULT_FOLDER

    percent = quantity("--threshold", threshold, "%")
    found = analysis.history(
        results or DEFAULT_FOLDER,
        on=on,
        threshold=DEFAULT_THRESHOLD if percent is None else percent,
        workload=workload,
        device=device,
        on_skip=warn,
    )
    _show(found, as_json)
    if as_json:
        print(json.dumps([series.to_dict() for series in found]))


def _show(found: list["Series"], stderr: bool) -> None:
    from bench.cli.terminal import print_table, say

    unit = found[0].measure.unit
    headers = ["Configuration", ">Runs", "Since?", f">First {unit}", f">Last {unit}", "Trend?", ">Steps"]
    print_table(headers, map(_row, found), stderr)
    for series in found:
        if series.steps or series.failures:
            say(f"\n{series.title}", "bold", stderr)
        for step in series.steps:
            style = "green" if step.verdict in ("faster", "better") else "red"
            say(f"  {_step(step, unit)}", style, stderr)
            changes = [f"{name}: {old} -> {new}" for name, (old, new) in step.changes.items()]
            for line in changes or ["Nothing that bench records changed there."]:
                say(f"    {line}", stderr=stderr)
        for last in series.failures[-1:]:
            count = counted(len(series.failures), "run")
            when = "the newest" if last is series.newest else f"the last on {figures.moment(last.created)}"
            say(f"  {count} failed, including {when}: {last.reason or 'its check failed'}", "red", stderr)


def _step(step: "Step", unit: str) -> str:
    before, after = map(figures.significant, (step.before, step.after))
    doubt = "" if step.is_confirmed else " One side has a single run, so this may be chance."
    return (
        f"{figures.moment(step.result.created)}, run {step.index + 1}: {before} -> {after} {unit} "
        f"({step.change:+.1f}%, {step.verdict}).{doubt}"
    )


def _row(series: "Series") -> list[str]:
    values = series.values
    return [
        series.marked_title,
        str(len(values)),
        series.runs[0].created[:10] if values else figures.MISSING,
        *(figures.significant(values[index] if values else None) for index in (0, -1)),
        _trend(values[-_RUNS_DRAWN:]),
        str(len(series.steps)),
    ]


def _trend(values: list[float]) -> str:
    if len(values) < 2:
        return ""
    low = min(values)
    span = max(max(values) - low, _LEAST_SPAN * low) or 1
    return "".join(_BLOCKS[round((value - low) / span * (len(_BLOCKS) - 1))] for value in values)
