"""Defines the outcome of `bench sweep`, as stored in a .sweep file."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from bench.results.schema import BackendFacts, DeviceFacts

SCHEMA = 1
SUFFIX = ".sweep"  # not .json, because every .json file in a results folder is read as a result


@dataclass(frozen=True)
class Outcome:
    point: dict[str, str]  # the label of each parameter's value
    # "invalid" means that these values make no valid network, and "error" that running it failed.
    verdict: Literal["pass", "fail", "vacuous", "unchecked", "invalid", "error"]
    reason: str | None = None
    reference: str | None = None
    error: float | None = None
    outputs: dict[str, list[int]] = field(default_factory=dict)
    is_all_zeros: bool = False
    has_windows_past_the_edge: bool = False


@dataclass(frozen=True)
class Sweep:
    schema: int
    created: str
    suite: str
    axes: dict[str, list[str]]
    device: DeviceFacts
    backend: BackendFacts
    precision: str
    effort: str
    tolerance: float
    warnings: list[str] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # the build options that were given

    @property
    def has_failed(self) -> bool:
        return any(outcome.verdict in ("fail", "error") for outcome in self.outcomes)

    @property
    def tally(self) -> str:
        counts = Counter(outcome.verdict for outcome in self.outcomes)
        return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
