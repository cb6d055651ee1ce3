"""One cell's result. docs/results.md describes each field."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

SCHEMA = 1


@dataclass(frozen=True)
class WorkloadFacts:
    name: str
    format: str | None = None
    weights: str | None = None  # "seeded", or the file's name
    parameters: int | None = None
    macs: int | None = None
    inputs: dict[str, list[int]] = field(default_factory=dict)
    outputs: dict[str, list[int]] = field(default_factory=dict)
    graph_sha256: str | None = None


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    hardware: str
    kind: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BackendFacts:
    name: str
    version: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EngineFacts:
    bytes: int | None = None
    sha256: str | None = None
    build_seconds: float | None = None
    cached: bool = False


@dataclass(frozen=True)
class Timing:
    """Empty unless the cell is ok."""

    median_ms: float | None = None
    throughput: float | None = None
    end_to_end_ms: float | None = None
    interval_ms: list[float] | None = None
    stopped: Literal["converged", "cap"] | None = None
    method: str | None = None
    samples_ms: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Accuracy:
    verdict: Literal["pass", "fail", "vacuous", "unchecked"] = "unchecked"
    reference: Literal["caffe", "caffe-recorded", "onnxruntime"] | None = None
    error: float | None = None
    tolerance: float | None = None
    outputs: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = SCHEMA
    status: Literal["ok", "failed", "unsupported"]
    reason: str | None = None
    created: str = ""
    command: str = ""
    bench_version: str = ""
    workload: WorkloadFacts
    device: DeviceFacts
    backend: BackendFacts
    precision: str
    batch: int
    effort: str
    warnings: list[str] = field(default_factory=list)
    engine: EngineFacts = field(default_factory=EngineFacts)
    accuracy: Accuracy = field(default_factory=Accuracy)
    timing: Timing = field(default_factory=Timing)

    @property
    def outcome(self) -> str:
        """The verdict, unless the cell ended for some other reason."""
        verdict = self.accuracy.verdict
        return verdict if self.status == "ok" or verdict == "fail" else self.status

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
