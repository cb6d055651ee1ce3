"""Defines the agent's replies. Each is validated before use, as the device may be someone else's machine."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar

from pydantic import Field, with_config

from bench.core.errors import BenchError
from bench.core.options import Rewrite
from bench.core.validation import validate
from bench.devices.link import not_understood
from bench.results.schema import Count, Telemetry

T = TypeVar("T")
Text = Annotated[str, Field(max_length=4000)]
Duration = Annotated[float, Field(ge=0, lt=1e12)]
Facts = dict[Text, bool | Count | Text | None]


@dataclass(frozen=True)
class Machine:
    board: Text | None
    cpu: Text
    cores: Count
    python: Text
    numpy: Text
    boot: Text


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a backend declares. The class of this name in agent/backends/base.py explains each field."""

    refusals: dict[Text, Text] = field(default_factory=dict)
    emulated: tuple[Text, ...] = ()
    graph: Text = "onnx"
    lowers_to: Annotated[int, Field(ge=11)] | None = None
    misread_in_fp16: tuple[Text, ...] = ()
    quantized_as: Literal["cpu", "flags", "typed"] = "cpu"
    options: tuple[Text, ...] = ()
    caches_engines: bool = False
    has_streams: bool = False
    has_profiler: bool = False
    dla_cores: Count = 0
    telemetry: Text | None = None
    title: Text = "runtime"
    checks: tuple[tuple[Text, Text], ...] = ()
    rounds_itself: bool = False
    weight_bits: Literal[7, 8] = 8
    adopts: tuple[Text, ...] = ()
    settings: tuple[Text, ...] = ()
    build_settings: tuple[Text, ...] = ()
    loadgen: bool = False  # whether the device has MLPerf's LoadGen
    quantizes_dynamically: bool = False
    tunings: tuple[Text, ...] = ()
    computes_in_uint8: bool = False
    unsigned_weights: bool = False
    rewrites: tuple[Rewrite, ...] = ()


@dataclass(frozen=True)
class Runtime(Abilities):
    name: Text
    version: Text
    kind: Annotated[str, Field(pattern="^[a-z]{1,16}$")]
    opset: Annotated[int, Field(ge=11)] | None
    precisions: list[Text]
    details: Facts
    notes: list[Text]
    gpu: Facts = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    name: Text
    nodes: list[Text]  # the graph's nodes in this layer, if the runtime names them
    precision: Text | None


@dataclass(frozen=True)
class Engine:
    bytes: Count
    sha256: Text | None = None
    build_seconds: Duration | None = None
    cached: bool = False
    warning: Text | None = None
    dla_layers: tuple[Count, Count] | None = None
    layers: list[Layer] | None = None
    file_type: Annotated[str, Field(pattern="^[a-z0-9]{1,16}$")] | None = None
    threads: Count | None = None
    load_options: dict[Text, Text] | None = None


@dataclass(frozen=True)
class Profile:
    times: list[tuple[Text, Duration]]  # each layer's name in the runtime, and its milliseconds
    layers: list[Layer]


@dataclass(frozen=True)
class StreamFigures:
    median_ms: Duration
    sustained_ms: Annotated[float, Field(gt=1e-9, lt=1e12)]


@dataclass(frozen=True)
class LoadFigures:
    seconds: Duration
    inferences: Count
    per_second: Duration
    percentiles_ms: dict[Text, Duration]
    rate: Duration | None = None
    deadline_ms: Duration | None = None
    loadgen: Text | None = None
    is_valid: bool | None = None
    reason: Text | None = None
    missed: Count | None = None
    late: Count | None = None
    power_w: Duration | None = None
    energy_mj: Duration | None = None


@dataclass(frozen=True)
class Storing:
    is_stored: bool = False
    problem: Text | None = None
    held: list[Text] = field(default_factory=list)  # the hashes of blocks that need not be sent


@with_config(allow_inf_nan=False, str_max_length=4000)
@dataclass(frozen=True)
class Figures:
    median_ms: Annotated[float, Field(gt=0, lt=1e12)]
    samples_ms: list[Duration]
    interval_ms: tuple[Duration, Duration] | None
    converged: bool
    method: Text
    sustained_ms: Annotated[float, Field(gt=1e-9, lt=1e12)]
    telemetry: Telemetry
    end_to_end_ms: Duration | None = None
    launch_remedy: Text | None = None  # set if the device had to wait for the host
    after_a_build: bool = False
    seconds: Duration | None = None
    hit_the_sample_cap: bool = False
    others_share: Duration | None = None  # on a CPU, the fraction of core time taken by other work
    memory_bytes: Count | None = None
    load_seconds: Duration | None = None
    first_inference_ms: Duration | None = None
    cpu_nodes: tuple[Count, Count] | None = None


@dataclass(frozen=True)
class Located:
    name: Text | None = None  # of the cached file; None if no file has that hash
    bytes: Count = 0


@dataclass(frozen=True)
class CachedFile:
    name: Text
    label: Text
    bytes: Count
    idle_seconds: Duration

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Inventory:
    folder: Text
    is_writable: bool
    free_bytes: Count
    entries: list[CachedFile]  # least recently used first


def understood(kind: type[T], fields: object) -> T:
    try:
        return validate(kind, fields, "in the reply", "")
    except BenchError as error:
        raise not_understood(str(error).rstrip(". ")[:200].encode(errors="replace").decode()) from None
