"""The interface of a frontend, which turns a source into a graph and names its reference."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bench.core.errors import BenchError, did_you_mean, spell_shape
from bench.core.fills import Given
from bench.core.graph import MAX_PROTOBUF_BYTES, Array, Graph, Shape
from bench.core.net import DEFAULT_OPSET, Program, Summary, Trace

MAX_TENSOR_VALUES = 2**31 - 1  # Caffe and TensorRT both count values in 32 bits
MAX_AXES = 32
ANY_INPUT = ""

InputShapes = str | Iterable[str] | Mapping[str, Sequence[int]]
Infer = Callable[[Mapping[str, Array]], Mapping[str, Array]]
# A function runs on the host. A program runs on the device that is named after its format.
Judge = Infer | Program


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
class Source:
    """What the user gave to name a net."""

    definition: Path
    weights: Path | None = None
    options: ImportOptions = field(default_factory=ImportOptions)
    parameters: Mapping[str, str] = field(default_factory=dict)  # from a package's [parameters]
    values: Mapping[str, Given] = field(default_factory=dict)  # by input; sizes may depend on them


@dataclass(frozen=True)
class CaffeProgram:
    """A net as stock Caffe 1.0 can run it."""

    definition: str
    weights: Mapping[str, Sequence[Array]]  # by layer
    blobs: Mapping[str, str]  # the blob that holds each checked output
    after: Mapping[str, str] = field(default_factory=dict)  # the layer to read it after, if not the last
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # its layers, by the net's own
    format: str = "caffe"

    def message(self) -> tuple[dict[str, Any], dict[str, Array], bytes]:
        arrays = {f"{layer}/{i}": blob for layer, own in self.weights.items() for i, blob in enumerate(own)}
        return {"blobs": self.blobs, "after": self.after}, arrays, self.definition.encode()


class NoProgram(Exception):
    """This net cannot be written exactly in the format that was asked for."""


class NotInCaffe(NoProgram):
    """Stock Caffe cannot compute this net exactly."""


class Frontend:
    """Reads one kind of source. In every method, a batch of None means the size that the source declares."""

    format: str  # as results record it
    title: str  # as messages write it
    reference_name = "onnxruntime"  # as results record the reference
    holds_its_weights = True  # if not, --weights gives them
    is_text = False  # if so, its line endings do not count in a package's hash
    is_seeded = False  # whether its weights are random
    can_be_recorded = False  # whether `bench record` can store its reference's outputs
    may_select = True  # whether it may have a step, such as NMS, that picks values by their size
    only_first_input_sets_batch = False

    @classmethod
    def claims(cls, source: str) -> bool:
        """Whether it reads this WORKLOAD argument, which need not be a file."""
        raise NotImplementedError

    @classmethod
    def open(cls, source: Source) -> Self:
        raise NotImplementedError

    @classmethod
    def files_beside(cls, definition: Path) -> Iterable[str]:
        """The further files that this one refers to, which a package must hold too."""
        return ()

    def summary(self, batch: int | None) -> Summary:
        raise NotImplementedError

    def graph(self, batch: int | None, opset: int = DEFAULT_OPSET, logits: bool = False) -> Graph:
        """With `logits`, what feeds a final softmax is an output too."""
        raise NotImplementedError

    def trace(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Trace:
        raise NotImplementedError

    def nodes_by_layer(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Mapping[str, Sequence[str]]:
        raise NotImplementedError

    def fingerprint(self) -> str:
        """A hash that changes when the definition does, but not with its comments or spacing."""
        raise NotImplementedError

    def reference(self, batch: int | None) -> Judge | None:
        """What computes the right outputs. With None, ONNX Runtime runs the graph as it is written."""
        return None

    def traced_reference(self, batch: int | None) -> Judge | None:
        """The same for every tensor of `trace`."""
        return None

    def program(self, format: str, batch: int | None) -> Program:
        """The net for a backend that does not take ONNX."""
        raise NoProgram(f"{format.capitalize()} does not run {self.title} files")

    def caffe_program(self, batch: int | None) -> CaffeProgram:
        raise NotInCaffe(f"Caffe does not run {self.title} files")

    def traced_caffe_program(self, batch: int | None) -> CaffeProgram:
        return self.caffe_program(batch)

    def may_give_nan(self, batch: int) -> bool | None:
        """Whether some inputs are outside a layer's domain. With None, the graph is inspected."""
        return None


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
