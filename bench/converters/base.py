"""Defines what a converter is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bench.agent.backends.decoding import TOKENS, Sizes
from bench.agent.wire import MAIN, Fields
from bench.calibration.planning import Calibration
from bench.check.allowances import RunMany as RunMany
from bench.converters.in_engine import InEngine, steps_in_engine
from bench.core.external import Files
from bench.core.graph import Graph, Shape
from bench.core.net import FileProgram, Program, Summary
from bench.core.notices import Notice
from bench.core.options import QUANTIZED, STORED_ONLY, BuildOptions
from bench.core.progress import Progress
from bench.core.sizes import Range
from bench.precision.quantize import Scheme
from bench.precision.targets import Target
from bench.results.schema import Quantization
from bench.runtimes.layers import LayerNames
from bench.workloads.workload import Workload

if TYPE_CHECKING:
    from bench.frontends.torch.generator import Generator


class NotConvertible(Exception):
    """The network cannot be given to this backend in this precision, so its cell is unsupported."""


@dataclass(frozen=True)
class Variant:
    """A network at one precision and size. It decides what is built, but not how that is measured."""

    workload: Workload
    options: BuildOptions
    batch: int
    summary: Summary  # of the workload at this batch size
    calibration: Calibration | None = None
    # The named sizes, and BATCH, that the engine leaves open. The fields above are then at the best sizes.
    ranges: Mapping[str, Range] = field(default_factory=dict)

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def in_engine(self) -> InEngine:
        return steps_in_engine(self.workload, self.options) if self.options.in_engine else InEngine()

    @property
    def built_as(self) -> str:
        """The precision that the runtime is asked for."""
        return self.precision if self.workload.generates else STORED_ONLY.get(self.precision, self.precision)

    @property
    def sizes(self) -> Sizes:
        """The sizes of its decoder, if it generates."""
        prompt, new = self.summary.inputs[TOKENS].shape[1], self.summary.outputs["tokens"][1]
        context = self.workload.generator.context if self.workload.card.speech else None
        return Sizes(self.batch, prompt, new, least_capacity=context or 0)

    @property
    def has_half_weights(self) -> bool:
        """Whether it is a runtime's own file in fp16, which a CPU without fp16 computes in fp32."""
        engine = self.workload.engine
        return bool(engine and engine.has_half_weights and self.precision == "fp16")

    @property
    def has_unknown_scales(self) -> bool:
        return bool(
            self.workload.engine and self.precision in QUANTIZED and not self.summary.stored_precision
        )


@dataclass(frozen=True)
class EngineSource:
    """What a device builds one engine from."""

    files: Files
    sha256: str
    names: LayerNames = field(default_factory=LayerNames)
    program: Program | None = None  # set if the files are not ONNX
    fp32_tensors: Sequence[str] = ()
    fp16_tensors: Sequence[str] = ()
    # Identifies it in place of `sha256`: the hash of a graph before its weights were packed, or of two files.
    unpacked_sha256: str = ""
    shapes: Mapping[str, Shape] | None = None  # the inputs, if this is an engine that was built elsewhere
    input_scales: Mapping[str, float] = field(default_factory=dict)  # of the inputs that are in INT8
    fields: Fields = field(default_factory=dict)  # anything more that its backend needs, added to the request
    graph: Graph | None = None  # what `files` hold, if that is one ONNX graph. They share its weights

    @property
    def may_lack_extras(self) -> bool:
        """Whether the engine may lack the tensors, such as logits, that bench adds for the check."""
        return self.shapes is not None or isinstance(self.program, FileProgram)


@dataclass(frozen=True)
class OwnRounding:
    """What the check needs in place of a scheme, if the runtime's own tool quantised the network."""

    limits: Mapping[str, float]  # the largest magnitude of each input among the calibration items
    run: RunMany  # runs the quantised file on the host, with the runtime's plainest kernels


@dataclass(frozen=True)
class Converted:
    """A variant as a backend takes it: its engines by name, and the agent's driver that runs them."""

    engines: Mapping[str, EngineSource]
    driver: str = "repeat"
    warnings: Sequence[Notice] = ()
    quantization: Quantization | None = None
    scheme: Scheme | None = None  # set if bench quantised the network
    own_rounding: OwnRounding | None = None  # set if the runtime's own tool did
    calibrated_on: frozenset[str] = frozenset()  # the hashes of the items
    step_bytes: int | None = None  # the weights that a decoder reads for each token
    rounded: "Generator | None" = None  # the model with the very weights that bench quantised for its decoder

    @property
    def ranges(self) -> Mapping[str, float] | None:
        """The magnitudes that the inputs were calibrated for, or None if nothing was calibrated."""
        if self.own_rounding:
            return self.own_rounding.limits
        return self.scheme.ranges if self.scheme else None

    @property
    def main(self) -> EngineSource:
        """The engine that takes the network's inputs."""
        return self.engines[MAIN]


Converter = Callable[[Variant, Target, Progress], Converted]
