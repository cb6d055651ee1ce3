"""Defines the outcome of `bench diagnose`, as stored in a .diagnosis file."""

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
    tensor: str  # the tensor's name in the files that --dump writes
    shape: list[int]
    # "wrong" means that the error exceeds the tolerance, although the layer's inputs are correct and the
    # layer is correct when run on the reference's inputs.
    state: Literal["ok", "local", "inherited", "wrong", "overflow", "unmatched"]
    reference_range: Range | None
    device_range: Range | None
    error: float | None = None
    local_error: float | None = None  # the error when the layer is run on the reference's inputs
    problem: str | None = None
    is_folded: bool = False
    cause: Cause | None = None


@dataclass(frozen=True)
class Loss:
    """What quantising one layer, and no other, does to the network's outputs."""

    layer: str
    error: float
    error_share: float  # of the sum of all the layers' squared errors
    saving_share: float  # an estimate, of the time that quantising all the layers saves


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
    first_wrong: str | None  # the name of the first layer that is wrong
    conclusion: str
    overflows: list[str] = field(default_factory=list)  # the layers that overflow fp16
    fused: list[str] = field(default_factory=list)  # layers that go wrong only together
    warnings: list[str] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)
    schema: int = SCHEMA
    created: str = ""
    command: str = ""
    backend: str = ""
    losses: list[Loss] | None = None  # of an 8-bit engine, the worst first

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "losses" or value}
