"""Describes a network and the values that its inputs are filled with, whichever frontend read it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from bench.core.graph import Array, Graph, Shape
from bench.core.notices import Notice

GIVEN = "as given"
DEFAULT_OPSET = 13
OPSETS = (11, DEFAULT_OPSET)  # the ONNX opsets that a network can be converted to


@dataclass(frozen=True)
class Span:
    """A range of values from `low` to `high` inclusive.

    The values are whole numbers if the input has an integer type or `is_whole` is set.
    """

    low: float
    high: float
    why: str = GIVEN
    is_whole: bool = False

    @property
    def spec(self) -> str:
        """Returns the range in the syntax of --input. Whole numbers have no decimal point, so 1.0 is "1"."""
        ends = (
            int(end) if float(end).is_integer() and abs(end) < 1e19 else end for end in (self.low, self.high)
        )
        return "..".join(map(str, dict.fromkeys(ends)))

    def __str__(self) -> str:
        return f"{self.spec.replace('..', ' to ')}, {self.why}"


@dataclass(frozen=True)
class Mask:
    def __str__(self) -> str:
        return "ones with some padding at the end, as it is a mask"


@dataclass(frozen=True, eq=False)
class Values:
    """An array of input values supplied by the user."""

    array: Array = field(repr=False)
    file: Path | None = None

    @cached_property
    def sha256(self) -> str:
        """Hashes the shape and values as float64, so that the hash does not depend on the array's dtype."""
        return hashlib.sha256(str(self.array.shape).encode() + self.array.astype("<f8").tobytes()).hexdigest()

    def __str__(self) -> str:
        return f"from {self.file.name}" if self.file else f"an array ({self.sha256[:8]}), {GIVEN}"


@dataclass(frozen=True)
class Needed:
    """Marks an input whose value cannot be guessed. The network is not run until the user gives a value."""

    why: str

    def __str__(self) -> str:
        return f"must be given with --input, as {self.why}"


Given = Span | Values
Fill = Span | Mask | Values | Needed


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: str = "float32"
    whole_below: int | None = None  # if set, the values are whole numbers below this, such as indices
    fill: Fill | None = None  # None means seeded noise
    batch_axis: int | None = 0  # None if the input has no batch axis

    def batch_first(self) -> "Input":
        if not (axis := self.batch_axis):
            return self
        return replace(
            self, shape=(self.shape[axis], *self.shape[:axis], *self.shape[axis + 1 :]), batch_axis=0
        )


@dataclass(frozen=True)
class LayerSummary:
    name: str
    type: str
    outputs: Mapping[str, Shape]
    parameters: int
    macs: int


@dataclass(frozen=True)
class Summary:
    """Describes a network at one batch size. MACs are counted for one item of the batch."""

    batch: int
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Shape]
    layers: Sequence[LayerSummary]
    parameters: int
    warnings: Sequence[Notice]
    index_outputs: Sequence[str] = ()  # outputs that hold indices, such as class numbers, as floats
    stored_precision: str | None = None  # set if the file is already in a precision other than fp32
    random_node: str | None = None  # a node that generates random numbers, if there is one
    has_windows_past_the_edge: bool = False  # whether a pooling window lies wholly outside its input
    # A warning, set if the network looks like a classifier but outputs several scores for each class.
    why_not_a_classifier: Notice | None = None

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)


@dataclass(frozen=True)
class Tap:
    """Identifies the value of a blob just after a particular layer has written it."""

    layer: str
    type: str
    blob: str
    tensor: str  # the blob's name, or blob@layer if a later layer overwrites the blob
    shape: Shape
    holds_indices: bool = False


@dataclass(frozen=True)
class Trace:
    """A graph that exposes every blob as an output, in the order in which the blobs are computed."""

    graph: Graph
    taps: Sequence[Tap]


class Program(Protocol):
    """A net in a format other than ONNX, for a backend that declares that format."""

    @property
    def format(self) -> str: ...

    @property
    def parts(self) -> Mapping[str, Sequence[str]]:
        """Maps each layer of the original network to the layers of this program that compute it."""

    def message(self) -> tuple[dict[str, Any], dict[str, Array], bytes]:
        """Returns the fields, arrays and payload from which the backend builds the program."""


@dataclass(frozen=True)
class FileProgram:
    """A program that is one file, which a device stores as it is. It has only the network's own outputs."""

    format: str
    content: bytes
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def message(self) -> tuple[dict[str, Any], dict[str, Array], bytes]:
        return {}, {}, self.content
