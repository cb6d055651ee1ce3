"""What every frontend takes and gives."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from bench.errors import BenchError, did_you_mean, spell_shape
from bench.graph import MAX_PROTOBUF_BYTES, Array, Graph, Shape
from bench.inputs.fills import Fill

DEFAULT_OPSET = 13
MAX_TENSOR_VALUES = 2**31 - 1  # Caffe and TensorRT both count values in 32 bits
MAX_AXES = 32
ANY_INPUT = ""
# Phrases by which two warnings are known.
PAST_THE_EDGE = "its last window lies wholly past the edge"
SEVERAL_SCORES = "each class gets several scores"

InputShapes = str | Iterable[str] | Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class ImportOptions:
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()

    def shapes_for(self, inputs: Sequence[str]) -> dict[str, Shape]:
        """The shapes that the user gave, by input. One without a name is for the first input."""
        for name in self.input_shapes:
            if name != ANY_INPUT and name not in inputs:
                raise BenchError(
                    f'--input-shape: the net has no input "{name}".{did_you_mean(name, inputs)} '
                    f"Its inputs are: {', '.join(inputs)}."
                )
        return {name or inputs[0]: shape for name, shape in self.input_shapes.items() if inputs}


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

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def has_windows_past_the_edge(self) -> bool:
        return any(PAST_THE_EDGE in warning for warning in self.warnings)


@dataclass(frozen=True)
class CaffeProgram:
    """A net as stock Caffe 1.0 can run it."""

    definition: str
    weights: Mapping[str, Sequence[Array]]  # by layer
    blobs: Mapping[str, str]  # the blob that holds each checked output
    after: Mapping[str, str] = field(default_factory=dict)  # the layer to read it after, if not the last
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # its layers, by the net's own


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


class NotInCaffe(Exception):
    """Stock Caffe cannot compute this net exactly."""


class Frontend(Protocol):
    """A batch of None means the size that the file declares."""

    format: str

    def summary(self, batch: int | None) -> Summary: ...

    def graph(self, batch: int | None, opset: int = DEFAULT_OPSET, logits: bool = False) -> Graph:
        """With `logits`, what feeds a final softmax is an output too."""

    def caffe_program(self, batch: int | None) -> CaffeProgram: ...

    def trace(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Trace: ...

    def traced_caffe_program(self, batch: int | None) -> CaffeProgram: ...

    def nodes_by_layer(
        self, batch: int | None, opset: int = DEFAULT_OPSET
    ) -> Mapping[str, Sequence[str]]: ...

    def fingerprint(self) -> str:
        """Changes when the definition does, but not with its comments or spacing."""


def size_problem(shape: Shape) -> str | None:
    """Why no tensor can have this shape, as the end of a sentence."""
    if len(shape) > MAX_AXES:
        return f"has {len(shape)} axes, past the limit of {MAX_AXES}"
    if any(size < 1 for size in shape):
        return f"is {spell_shape(shape)}, but every size must be at least 1"
    if math.prod(shape) > MAX_TENSOR_VALUES:
        return f"is {spell_shape(shape)}, past the limit of {MAX_TENSOR_VALUES:,} values in a tensor"
    return None


def require_fit(source: Path, parameters: int) -> None:
    if parameters * 4 > MAX_PROTOBUF_BYTES:
        raise BenchError(
            f"{source}: its {parameters:,} parameters pass the limit of 2 GiB for one graph. "
            "Check the input size, or cut the net short with --output."
        )


def parse_input_shapes(given: InputShapes) -> dict[str, Shape]:
    """Reads `1x3x224x224` or `data=1,3,224,224`."""
    if isinstance(given, Mapping):
        return {name: tuple(shape) for name, shape in given.items()}
    shapes = {}
    for text in [given] if isinstance(given, str) else given:
        found = re.fullmatch(r"(?:(.+)[=:])?[\s(\[]*(\d{1,12}(?:[\sxX×,*]+\d{1,12})*)[\s)\]]*", text)
        if not found:
            raise BenchError(
                f'--input-shape "{text}" is not a shape. Write it as 1x3x224x224 or data=1x3x224x224.'
            )
        name = (found[1] or ANY_INPUT).strip()
        if name in shapes:
            raise BenchError("--input-shape is given twice for one input. Name each, as in data=1x3x224x224.")
        shapes[name] = tuple(map(int, re.findall(r"\d+", found[2])))
    return shapes


def spell_input_shapes(shapes: Mapping[str, Shape]) -> tuple[str, ...]:
    return tuple(f"{name}={'x'.join(map(str, shape))}".removeprefix("=") for name, shape in shapes.items())
