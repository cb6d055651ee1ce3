"""Describes a run under load as a row of text, for both the terminal and the report."""

from bench.results import figures
from bench.results.schema import Scenario

HEADINGS = ("Scenario", "Items/s", "p50 ms", "p90 ms", "p99 ms", "mJ/frame", "Outcome")


def row_of(found: Scenario) -> list[str]:
    title = found.name + (f" at {found.rate:g} Hz" if found.rate else "")
    times = (found.percentiles_ms.get(rank) for rank in ("p50", "p90", "p99"))
    return [title, *map(figures.significant, (found.throughput, *times, found.energy_mj)), _outcome(found)]


def _outcome(found: Scenario) -> str:
    if found.is_valid is not None:
        deadline = f", for p99 within {found.deadline_ms:g} ms" if found.deadline_ms else ""
        return ("valid" if found.is_valid else "invalid") + deadline
    frames = found.inferences + (found.missed or 0)
    return f"{found.missed or 0:,} missed and {found.late or 0:,} late of {frames:,} frames"
