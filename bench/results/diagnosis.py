"""A diagnosis, and its file."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

SCHEMA = 1
SUFFIX = ".diagnosis"
Range = tuple[float, float]
# Why no error could be measured. "reference" means that the reference itself has NaN.
Cause = Literal["missing", "shape", "reference", "finite", "not finite"]


@dataclass(frozen=True)
class Blob:
    layer: str
    type: str
    blob: str
    tensor: str  # its name in a dump
    shape: list[int]
    # wrong: it is past the tolerance, though its layer is right on the reference's input, and so is its input
    state: Literal["ok", "local", "inherited", "wrong", "overflow", "unmatched"]
    reference_range: Range | None
    device_range: Range | None
    error: float | None = None
    local_error: float | None = None  # on the reference's input
    problem: str | None = None
    is_folded: bool = False
    cause: Cause | None = None


@dataclass(frozen=True)
class Diagnosis:
    workload: str
    device: str
    hardware: str
    precision: str
    reference: str
    against: str | None
    tolerance: float
    verdict: Literal["pass", "fail", "vacuous"]
    first_wrong: str | None  # a layer
    conclusion: str
    overflows: list[str] = field(default_factory=list)  # layers
    fused: list[str] = field(default_factory=list)  # layers that go wrong only together
    warnings: list[str] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)
    schema: int = SCHEMA
    created: str = ""
    command: str = ""
    backend: str = ""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
