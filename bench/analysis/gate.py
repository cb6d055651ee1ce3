"""Writes a comparison's verdict as Markdown, for the summary page of a CI job."""

from collections.abc import Iterable

from bench.analysis.runner import Change, Comparison
from bench.core.errors import counted
from bench.core.markdown import escaped
from bench.results import figures


def summary(found: Comparison, fail_on_missing: bool = False) -> str:
    regressed = [change for change in found.changes if change.regressions]
    faults = [counted(len(regressed), "regression")] if regressed else []
    faults += [counted(len(found.missing), "missing cell")] if fail_on_missing and found.missing else []
    faults += [counted(len(found.unread), "unreadable file")] if found.unread else []
    unit = found.measure.unit
    blocks = [
        [f"## bench: {'failed, with ' + ' and '.join(faults) if faults else 'passed, with no regression'}"],
        _bullets(f"{_name(change)}: {'; '.join(change.regressions)}." for change in regressed),
        _bullets(found.unread),
        [
            _row(
                ["Cell", f"Base {unit}", f"New {unit}", "Change %", "± %", "Verdict", "Check", "What differs"]
            ),
            "|---|---:|---:|---:|---:|---|---|---|",
            *(_row(_figures(change)) for change in sorted(found.changes, key=lambda c: not c.regressions)),
        ],
        _bullets(
            f"{kind}: {cell.title} on {cell.device}"
            for kind, cells in (("Missing from the new results", found.missing), ("New", found.added))
            for cell in cells
        ),
        [f"This compares {found.measure.name}, at a threshold of {found.threshold:g}%."],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _name(change: Change) -> str:
    return f"{change.new.title} on {change.new.device}"


def _figures(change: Change) -> list[str]:
    speed, before, after = change.speed, change.base.result, change.new.result
    differences = change.differences
    if before.short_commit != after.short_commit:
        differences["Commit"] = [before.short_commit or "none", after.short_commit or "none"]
    return [
        f"{change.new.marked_title} on {change.new.device}",
        figures.significant(speed.base_value),
        figures.significant(speed.new_value),
        figures.MISSING if speed.change is None else f"{speed.change:+.1f}",
        figures.percent(speed.uncertainty),
        speed.verdict,
        " → ".join(dict.fromkeys([before.outcome, after.outcome])),
        "; ".join(f"{name}: {' → '.join(values)}" for name, values in differences.items()),
    ]


def _row(texts: Iterable[str]) -> str:
    return f"| {' | '.join(map(escaped, texts))} |"


def _bullets(texts: Iterable[str]) -> list[str]:
    return [f"- {escaped(text)}" for text in texts]
