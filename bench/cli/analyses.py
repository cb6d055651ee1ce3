"""Prints what `compare`, `pick` and `history` found."""

import math
import shlex
from collections import Counter

from bench.analysis.comparison import Change, Comparison
from bench.analysis.history import Series
from bench.analysis.picking.candidates import Candidate
from bench.analysis.picking.runner import Pick
from bench.analysis.significance import BETWEEN_BUILDS
from bench.cli.terminal import Record, plain, print_records, print_table, say
from bench.core import formats
from bench.core.errors import counted
from bench.reporting.gate import change_columns
from bench.results.cells import StoredCell, grouped
from bench.results.figures import OF_THE_PIPELINE

_STYLES = {
    "faster": "green",
    "better": "green",
    "slower": "bold red",
    "worse": "bold red",
    "cannot tell": "yellow",
}
_BLOCKS = "▁▂▃▄▅▆▇█"
_RUNS_DRAWN = 30
_LEAST_SPAN = 0.1  # of the values, so that small noise looks small


def print_comparison(found: Comparison) -> None:
    for devices, changes in grouped(found.changes, lambda c: _either(c.base.device, c.new.device)).items():
        for alike in grouped(changes, lambda change: change.figure.name).values():
            print_records(list(map(_change_record, alike)), devices)
        _print_differences(changes)
        say("")
    for kind, cells in (("missing from NEW", found.missing), ("only in NEW", found.added)):
        for cell in cells:
            say(f"{kind}: {cell.full_title} ({cell.result.outcome})", "yellow")
    _print_doubts(found.changes)
    regressed = [change for change in found.changes if change.regressions]
    for change in regressed:
        say(f"regression: {change.new.full_title}: {'; '.join(change.regressions)}.", "bold red")
    counts = Counter(change.verdict for change in found.changes)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    say(
        f"{verdicts}, at a threshold of {found.threshold:g}%. {counted(len(regressed), 'regression')}.",
        "bold",
    )
    if found.unread:
        say(f"{counted(len(found.unread), 'file')} could not be read, so the gate cannot pass.", "bold red")


def _change_record(change: Change) -> Record:
    before, after = change.base.result, change.new.result
    return {
        "Workload": change.new.marked_workload,
        "Precision": _either(change.base.precision, change.new.precision),
        ">Batch": str(after.batch),
        **{f">{heading}": text for heading, text in change_columns(change).items()},
        "Verdict": plain(change.verdict, _STYLES.get(change.verdict, "")),
        "Check?": _either(before.outcome, after.outcome),
        ">Error?": _either(formats.error(before.accuracy.error), formats.error(after.accuracy.error)),
    }


def _print_differences(changes: list[Change]) -> None:
    for change in changes:
        for name, own in change.metrics.items():
            old, now, margin = (
                formats.score(v, own.unit, name=name) for v in (own.base, own.new, own.uncertainty)
            )
            text = f"{old} -> {now} ({formats.score_change(own.change, own.unit)} ±{margin})"
            say(f"{change.new.title}: {formats.metric_title(name)} {text}")
    differences = Counter(
        f"{name}: {_either(*values)}" for change in changes for name, values in change.differences.items()
    )
    for text, count in differences.items():
        where = f" (in {count} of {len(changes)} cells)" if count < len(changes) else ""
        say(f"differs: {text}{where}")


def _print_doubts(changes: list[Change]) -> None:
    if rebuilt := sum(change.delta.builds == "assumed" for change in changes):
        say(
            f"The engines differ in {counted(rebuilt, 'cell')}, so {BETWEEN_BUILDS:.0%} is "
            "allowed for variation between builds. It can be more: `bench run --builds 3` measures it."
        )
    if any(change.delta.is_of_quickest_samples for change in changes):
        say("On a CPU the figures are those of the quickest 1% of samples, which other work disturbs least.")
    if any(
        c.verdict in ("faster", "slower")
        and c.base.setup.is_cpu
        and c.new.setup.is_cpu
        and not (c.base.history[1:] or c.base.result.timing.process_medians_ms or c.is_another_net)
        for c in changes
    ):
        say("A shared CPU can vary this much by itself. To measure that, put several runs in BASE.")


def _either(before: str, after: str) -> str:
    return before if before == after else f"{before} -> {after}"


def print_pick(found: Pick) -> None:
    def described(one: Candidate) -> str:
        scales = found.contest.scales
        asked, hidden = {*found.limits, found.by}, {name for name, own in scales.items() if own.is_detail}
        if found.decision.is_pipeline:  # its engine's speed would be taken for the whole job's
            hidden = (hidden | OF_THE_PIPELINE.keys()) - {name for name in hidden if scales[name].is_goal}
        names = (name for name in one.figures if name in asked or name not in hidden)
        return ", ".join(f"{scales[name].noun} {one.figures[name].text}" for name in names)

    for answer in found.answers:
        if answer is not found.decision:
            say("")
        if answer.best:
            say(f"Best for {found.question_at(answer.size)}:")
            say(f"  {_named(answer.best.cell)}", "bold green")
            say(f"  {described(answer.best)}")
        else:
            say(f"Nothing fits for {found.question_at(answer.size)}.", "bold red")
        if miss := answer.nearest_miss:
            say(f"The nearest miss is {_named(miss[0].cell)}: {miss[1]}.")
        if answer.ties:
            say(f"\nThe measurements cannot tell {counted(len(answer.ties), 'other')} from it:")
        for tie in answer.ties:
            say(f"  {_named(tie.cell)}: {described(tie)}")
    print_records([{"Not picked": _named(one.cell), "Why": one.reason} for one in found.rejected])
    for note in found.notes:
        say(f"\n{note}")
    best = found.decision.best
    if best and best.cell.result.file and not (best.cell.is_seeded or best.cell.result.is_application):
        evidence = best.cell.evidence  # `bench engine` must accept the loss that this answer accepts
        limit = f" --max-drop {max(0, math.ceil(evidence.drop or 0))}" if evidence.losses() else ""
        say(f"\nTo take it away: bench engine {shlex.quote(str(best.cell.result.file))} -o ship{limit}")


def _named(cell: StoredCell) -> str:
    return f"{cell.full_title}, with seeded weights" if cell.is_seeded else cell.full_title


def print_history(found: list[Series]) -> None:
    for unit, alike in grouped(found, lambda series: series.figure.unit).items():
        headers = ["Configuration", ">Runs", "Since?", f">First {unit}", f">Last {unit}", "Trend?", ">Steps"]
        print_table(headers, map(_series_row, alike))
    for series in found:
        unit = series.figure.unit
        if series.steps or series.failures:
            say(f"\n{series.title}", "bold")
        for step in series.steps:
            when = f"{formats.moment(step.result.created)}, run {step.index + 1}"
            levels = f"{formats.significant(step.before)} -> {formats.significant(step.after)} {unit}"
            doubt = "" if step.is_confirmed else " One side has a single run, so this may be chance."
            say(f"  {when}: {levels} ({step.change:+.1f}%, {step.verdict}).{doubt}", _STYLES[step.verdict])
            changes = [f"{name}: {old} -> {new}" for name, (old, new) in step.changes.items()]
            for line in changes or ["Nothing that bench records changed there."]:
                say(f"    {line}")
        if series.failures:
            last, count = series.failures[-1], counted(len(series.failures), "run")
            when = "the newest" if last is series.newest else f"the last on {formats.moment(last.created)}"
            say(f"  {count} failed, including {when}: {last.reason or 'its check failed'}", "red")


def _series_row(series: Series) -> list[str]:
    values = series.values
    return [
        series.marked_title,
        str(len(values)),
        series.runs[0].created[:10] if values else formats.MISSING,
        *(formats.significant(values[index] if values else None) for index in (0, -1)),
        _trend(values[-_RUNS_DRAWN:]),
        str(len(series.steps)),
    ]


def _trend(values: list[float]) -> str:
    if len(values) < 2:
        return ""
    low = min(values)
    span = max(max(values) - low, _LEAST_SPAN * low) or 1
    return "".join(_BLOCKS[round((value - low) / span * (len(_BLOCKS) - 1))] for value in values)
