"""The values that describe a net, whichever frontend read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from bench.core.fills import Fill
from bench.core.graph import Array, Graph, Shape

DEFAULT_OPSET = 13
OPSETS = (11, DEFAULT_OPSET)  # those that a net can be written in


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: str = "float32"
    whole_below: int | None = None  # set where the values are indices
    fill: Fill | None = None  # None is noise
    batch_axis: int | None = 0  # None where it is not one row for each item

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
    """A net at one batch size. MACs are for one item of the batch."""

    batch: int
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Shape]
    layers: Sequence[LayerSummary]
    parameters: int
    warnings: Sequence[str]
    index_outputs: Sequence[str] = ()  # those that hold positions, such as class numbers, as floats
    stored_precision: str | None = None  # of a file that is already rounded or quantised
    random_node: str | None = None  # one that draws random numbers
    has_windows_past_the_edge: bool = False  # in a pooling layer
    why_not_a_classifier: str | None = None  # the warning, if it looks like one and gives a map of scores

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)


@dataclass(frozen=True)
class Tap:
    """A blob as one layer leaves it."""

    layer: str
    type: str
    blob: str
    tensor: str  # the blob's name, or blob@layer where a later layer writes over it
    shape: Shape
    holds_indices: bool = False


@dataclass(frozen=True)
class Trace:
    """A net with every blob as an output, in the order that they are computed."""

    graph: Graph
    taps: Sequence[Tap]


class Program(Protocol):
    """A net in a format other than ONNX, for a backend that declares that format."""

    @property
    def format(self) -> str: ...

    @property
    def parts(self) -> Mapping[str, Sequence[str]]:
        """The program's layers, under the name of the net's layer that they compute."""

    def message(self) -> tuple[dict[str, Any], dict[str, Array], bytes]:
        """The fields, arrays and payload that the backend builds it from."""
