"""Defines the interface of a frontend, which turns a source into a graph and supplies its reference."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import onnx

from bench.core.errors import BenchError, did_you_mean, spell_shape
from bench.core.graph import MAX_PROTOBUF_BYTES, Array, Graph, Shape, all_nodes
from bench.core.net import DEFAULT_OPSET, Given, Program, Summary, Trace, Values
from bench.core.options import LoadOptions
from bench.frontends.ranges import Axes, FixedSize, OpenGraph, Ranges

if TYPE_CHECKING:
    from bench.frontends.processors import Processor
    from bench.frontends.tokenizing import Tokenizer
    from bench.frontends.torch.generator import Generator
    from bench.frontends.torch.speech import Speech


MAX_TENSOR_VALUES = 2**31 - 1  # Caffe and TensorRT both count values in 32 bits
MAX_AXES = 32
ANY_INPUT = ""
_RUNTIMES = {"pytorch": "PyTorch"}

Infer = Callable[[Mapping[str, Array]], Mapping[str, Array]]
# A reference is either a function, which runs on the host, or a program, which runs on the device that is
# named after the program's format.
AnyReference = Infer | Program


def noted_labels(notes: Mapping[str, str]) -> list[tuple[str]]:
    """Returns the classes' names from Ultralytics' notes, which spell a dict or a list as Python does."""
    try:
        names = ast.literal_eval(notes.get("names", ""))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return []
    if isinstance(names, dict):
        names = list(names.values())
    return [(str(name),) for name in names] if isinstance(names, list | tuple) else []


@dataclass(frozen=True)
class Card:
    task: str | None = None  # a name in the table of tasks
    labels: Sequence[Sequence[str]] = ()  # the names of each class, in the order of the network's scores
    preprocessing: Mapping[str, Any] | None = None  # the fields of `Preprocessing`
    post_processor: "Processor | None" = None  # its library reads the outputs, whatever prepares the pictures
    preset: str | None = None  # the name for --preprocess, if the source says only that
    usual_preprocessing: Mapping[str, Any] | None = None  # for the steps that the user's flags leave out
    tokenizer: "Callable[[], Tokenizer] | None" = None  # loaded only when there are texts to read
    tokenizer_file: Path | None = None  # set if the user gave it
    skips_label_zero: bool = False  # whether 0 in a mask means "no class", so that the classes start at 1
    sorts_naturally: bool = False  # whether its library numbers class folders with 2 before 10, as timm does
    notes: Mapping[str, str] | None = None  # an ONNX file's metadata, where Ultralytics describes its head
    speech: "Speech | None" = None  # set if it transcribes sounds

    def over(self, other: "Card") -> "Card":
        """Returns this card, with whatever it does not say taken from `other`."""
        own = {name: value for name, value in vars(self).items() if value}
        return replace(other, **own)

    @property
    def classes(self) -> dict[str, int]:
        """Returns each class's number by its names in lower case, except for names that two classes share."""
        numbers: dict[str, set[int]] = {}
        for number, names in enumerate(self.labels):
            for name in names:
                numbers.setdefault(name.strip().lower(), set()).add(number)
        return {name: min(found) for name, found in numbers.items() if len(found) == 1}


@dataclass(frozen=True)
class ImportOptions:
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    dims: Mapping[str, int] = field(default_factory=dict)  # a frontend ignores the names that it lacks

    def shapes_for(self, inputs: Sequence[str]) -> dict[str, Shape]:
        """Returns the user's shapes by input name. A shape given without a name is for the first input."""
        for name in self.input_shapes:
            if name != ANY_INPUT and name not in inputs:
                raise BenchError(
                    f'--input-shape: the net has no input "{name}".{did_you_mean(name, inputs)} '
                    f"Its inputs are: {', '.join(inputs)}."
                )
        return {name or inputs[0]: shape for name, shape in self.input_shapes.items() if inputs}


@dataclass(frozen=True)
class Source:
    """The files and options with which the user specified a network."""

    definition: Path
    weights: Path | None = None
    options: ImportOptions = field(default_factory=ImportOptions)
    parameters: Mapping[str, str] = field(default_factory=dict)  # from a package's [parameters]
    values: Mapping[str, Given] = field(default_factory=dict)  # by input name; may determine input sizes
    is_trained: bool = False  # whether the user asked for the published weights
    published_at: str | None = None  # where a package says that those weights are
    module: object = None  # the network itself, if it was given as an object in Python
    # An export's inputs, if this is its reference.
    examples: Mapping[str, Values] = field(default_factory=dict)
    is_seeded: bool = False  # whether the user asked for seeded weights
    revision: str | None = None  # pins what a package takes from the Hugging Face hub
    loading: LoadOptions = field(default_factory=LoadOptions)  # all that the user gave, as they gave it


class UnknownSizes(BenchError):
    """The source does not say how large its inputs are."""

    def __init__(self, message: str, inputs: Iterable[str]) -> None:
        super().__init__(message)
        self.inputs = list(inputs)


class NoProgram(Exception):
    """This net cannot be written exactly in the format that was asked for."""


class Frontend:
    """Reads one kind of source. In every method, a batch of None means the size that the source declares."""

    format: str  # the name recorded in results
    title: str  # the name shown in messages
    reference_name = "onnxruntime"  # the reference's name, as recorded in results
    holds_its_weights = True  # if not, --weights gives them
    is_text = False  # if true, line endings are ignored in a package's hash
    is_seeded = False  # whether its weights are random
    can_be_recorded = False  # whether `bench record` can store its reference's outputs
    may_select = True  # whether a network may contain a step, such as NMS, that selects values by score
    only_first_input_sets_batch = False
    may_pass_2_gib = False  # whether seeded weights may be too large for one ONNX file
    gets_its_own_weights = False  # whether it finds the published weights without `bench fetch`
    has_nested_layers = False  # whether the layer "a.b" is a part of the layer "a"
    is_identified_by_its_hash = True  # if not, the reference's answers are not kept between runs
    size_names: Sequence[str] = ()  # the names that --dim may set
    revision: str | None = None  # the full commit that its files come from, if they are from the hub
    card = Card()
    generator: "Generator | None" = None  # set if the model can generate tokens
    generates = False  # whether it is measured so, rather than in one pass

    @classmethod
    def claims(cls, source: str) -> bool:
        """Returns whether this frontend handles the WORKLOAD argument, which need not be a file."""
        raise NotImplementedError

    @classmethod
    def open(cls, source: Source) -> Self:
        raise NotImplementedError

    @classmethod
    def files_beside(cls, definition: Path) -> Iterable[str]:
        """Returns the other files that the definition refers to, which a package must also contain."""
        return ()

    @classmethod
    def file_of(cls, definition: Path) -> Path | None:
        """Returns the file that a definition is in, or None if it is only a name, such as timm:NAME."""
        return definition

    @classmethod
    def is_code(cls, definition: Path) -> bool:
        """Returns whether loading the definition runs it as a program."""
        return False

    @classmethod
    def fetch(cls, source: Source) -> Path:
        """Downloads the published weights. It is needed only with `gets_its_own_weights`."""
        raise NotImplementedError

    def resized(self, source: Source) -> Self:
        """Returns the frontend for the same source with other named sizes."""
        return self.open(source)

    def portable(self, source: Source) -> tuple[Path, Path | None]:
        """Returns the definition and the weights that a package needs to hold this network."""
        return source.definition, source.weights

    @property
    def takes_any_batch(self) -> bool:
        """Whether that is known without trying another batch size, which may take a long export."""
        return False

    def expecting(self, batches: Iterable[int]) -> AbstractContextManager[None]:
        """Lets slow work on these batch sizes go on in the background during a block, and no longer."""
        return nullcontext()

    def summary(self, batch: int | None) -> Summary:
        raise NotImplementedError

    def graph(self, batch: int | None, opset: int = DEFAULT_OPSET, logits: bool = False) -> Graph:
        """Returns the network as a graph. With `logits`, the input of a final softmax is also an output."""
        raise NotImplementedError

    def trace(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Trace:
        raise NotImplementedError

    def nodes_by_layer(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Mapping[str, Sequence[str]]:
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Returns a hash that changes with the definition, but not with its comments or spacing."""
        raise NotImplementedError

    def reference(self, batch: int | None) -> AnyReference | None:
        """Returns the reference that computes the correct outputs.

        None means that ONNX Runtime runs the unmodified graph as the reference.
        """
        return None

    def reference_for_any_batch(self) -> Infer | None:
        """Returns a reference that may be tried at any batch size, if `reference` is slow to give one."""
        return None

    def traced_reference(self, batch: int | None) -> AnyReference | None:
        """Returns a reference like `reference`, but one that outputs every tensor of `trace`."""
        return None

    def program(self, format: str, batch: int | None) -> Program:
        """Returns the network in another format, for a backend that does not accept ONNX."""
        raise NoProgram(f"{_RUNTIMES.get(format, format.capitalize())} does not run {self.title} files")

    def program_in(self, format: str, batch: int | None, precision: str) -> Program:
        """Returns `program` for one precision. Override it if the program itself holds the precision."""
        return self.program(format, batch)

    def doubt(self, batch: int) -> str | None:
        """Says why a file that is its own reference may be wrong at these sizes, as a traced one can be."""
        return None

    def for_settings(self, settings: Mapping[str, str], rewrites: Sequence[str] = ()) -> "Frontend":
        """Returns a frontend whose programs obey the rewrites, and those of the settings that shape them."""
        return self

    def program_rewrites(self, format: str, batch: int | None) -> list[str]:
        """Returns the names from --rewrite that would change its program."""
        return []

    def ignores(self, settings: Mapping[str, str]) -> bool:
        """Returns whether these settings only shape a program, and would leave this network's as it is."""
        return False

    def open_axes(self, ranges: Ranges, batch: int) -> Axes:
        """Returns the axes that the ranges set, or raises `FixedSize`. The frontend is at the best sizes."""
        raise FixedSize(self.title, ranges, "this kind of source has fixed sizes")

    def open_graph(self, ranges: Ranges, batch: int, opset: int = DEFAULT_OPSET) -> OpenGraph:
        """Returns `graph`, with its logits, for all the sizes. It is needed only with `open_axes`."""
        raise NotImplementedError

    def open_program(self, format: str, ranges: Ranges, batch: int, precision: str) -> Program:
        """Returns `program_in` for all the sizes."""
        raise NoProgram(f"{_RUNTIMES.get(format, format.capitalize())} takes no range for {self.title} files")

    def may_give_nan(self, batch: int) -> bool | None:
        """Returns whether a layer is undefined for some inputs, and so may produce NaN.

        None tells the caller to inspect the graph instead.
        """
        return None


def size_problem(shape: Shape) -> str | None:
    """Returns why a tensor cannot have this shape, as the end of a sentence, or None if it can."""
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


def parse_input_shapes(given: Iterable[str]) -> dict[str, Shape]:
    """Reads `1x3x224x224` or `data=1,3,224,224`."""
    shapes = {}
    for text in given:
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


def with_tensor_names(original: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """Returns a copy of a node that uses the new `names`, as do the nodes in its bodies."""
    node = deepcopy(original)
    for inner in all_nodes([node]):
        inner.input[:] = [names.get(name, name) for name in inner.input]
        inner.output[:] = [names.get(name, name) for name in inner.output]
    return node


def words(text: str) -> frozenset[str]:
    """Returns a long table of names, which is written with spaces between them."""
    return frozenset(text.split())
