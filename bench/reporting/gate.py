"""Writes a comparison's verdict as Markdown, for the summary page of a CI job."""

from collections.abc import Iterable

from bench.analysis.comparison import Change, Comparison
from bench.core import formats
from bench.core.errors import counted
from bench.core.formats import escaped
from bench.results.cells import grouped


def summary(found: Comparison, fail_on_missing: bool = False) -> str:
    regressed = [change for change in found.changes if change.regressions]
    counts = {
        "regression": len(regressed),
        "missing cell": len(found.missing) if fail_on_missing else 0,
        "unreadable file": len(found.unread),
    }
    faults = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    by_figure = grouped(sorted(found.changes, key=lambda c: not c.regressions), lambda c: c.figure.name)
    blocks = [
        [f"## bench: failed, with {faults}" if faults else "## bench: passed, with no regression"],
        _bullets(f"{change.new.full_title}: {'; '.join(change.regressions)}." for change in regressed),
        _bullets(found.unread),
        *(_table(list(map(_record, changes))) for changes in by_figure.values()),
        _bullets(
            f"{kind}: {cell.full_title}"
            for kind, cells in (("Missing from the new results", found.missing), ("New", found.added))
            for cell in cells
        ),
        [f"This compares {' and '.join(by_figure)}, at a threshold of {found.threshold:g}%."],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def change_columns(change: Change) -> dict[str, str]:
    """Returns the columns of numbers, which the terminal's table has too."""
    delta, unit = change.delta, change.figure.unit
    return {
        f"Base {unit}": formats.significant(delta.base_value),
        f"New {unit}": formats.significant(delta.new_value),
        "Change %": formats.score_change(delta.change),
        "± %": formats.percent(delta.uncertainty),
    }


def _record(change: Change) -> dict[str, str]:
    before, after, differences = change.base.result, change.new.result, change.differences
    if before.short_commit != after.short_commit:
        differences["Commit"] = [before.short_commit or "none", after.short_commit or "none"]
    return {
        "Cell": f"{change.new.marked_title} on {change.new.device}",
        **change_columns(change),
        "Verdict": change.verdict,
        "Check": " → ".join(dict.fromkeys([before.outcome, after.outcome])),
        "What differs": "; ".join(f"{name}: {' → '.join(values)}" for name, values in differences.items()),
    }


def _table(records: list[dict[str, str]]) -> list[str]:
    return [
        _row(records[0]),
        "|---|---:|---:|---:|---:|---|---|---|",
        *(_row(own.values()) for own in records),
    ]


def _row(texts: Iterable[str]) -> str:
    return f"| {' | '.join(map(escaped, texts))} |"


def _bullets(texts: Iterable[str]) -> list[str]:
    return [f"- {escaped(text)}" for text in texts]
