"""Defines a result, which is one measurement of one cell. docs/formats.md describes each field."""

import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import Field, with_config

from bench.core.sizes import NEW_TOKENS, with_sizes

SCHEMA = 1
UNKNOWN = "unknown"  # the hardware and version of a device that never answered
SEEDED = "seeded"  # stands for random weights, in a result and after --weights
APPLICATION = "application"  # the format of a whole `bench.Pipeline`, whose result is of no one engine
FALLBACK = "onnxruntime"  # the reference of last resort, which cannot show a wrong import or export
WIDE = 0.02  # an interval is wide if its half-width exceeds this fraction of the median
Z_95 = 1.96  # the half-width of a score's 95% interval, in standard errors
# The default calibration methods. fp8 has the same relative precision at every magnitude, so it gains nothing
# from clipping.
DEFAULT_METHODS = {"int8": "percentile", "fp8": "max"}
TOP1, TOP5 = "top1", "top5"  # a classifier's metrics, which are stored in fields of their own
RELATIVE_ERROR = "relative_error"
SAME_ANSWER = "same_answer"  # of a whole `bench.Pipeline`
# The metrics that count answers which equal the reference's.
SAME_ANSWERS = ("same_class", "same_token", SAME_ANSWER)
KL, SAME_TOKEN = "kl", "same_token"  # these hold a model that generates to its own reference
WER = "wer"
TOKEN_METRICS = ("bits_per_byte", "perplexity", SAME_TOKEN, KL)
_FLOATS = ("fp64", "fp32", "tf32", "fp16", "bf16")
# The names that TensorRT and ONNX Runtime give to layers that only convert a layout or a type.
_CONVERSION = re.compile(
    r"Reformatting CopyNode|Reorder(Input|Output)|(reshape|transpose)_(before|after)_(?!.* \+ )"
)
Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
T = TypeVar("T")
_OMITTED = "omitted when null"
# A field that not every file of this schema has. It is omitted when null, so that reading a file and writing
# it again does not change it.
Omitted = Annotated[T | None, _OMITTED]


@dataclass(frozen=True)
class PackageFacts:
    version: str
    sha256: str


@dataclass(frozen=True)
class PublishedFacts:
    """The trained network's accuracy in percent, as published by others."""

    dataset: str
    source: str
    top1: float
    top5: Omitted[float] = None

    @property
    def set_name(self) -> str:
        """Returns the data set's name without the evaluation protocol, which follows a comma."""
        return self.dataset.partition(",")[0]

    @property
    def main(self) -> tuple[str, float]:
        """The name and the value of the main metric."""
        return TOP1, self.top1


@dataclass(frozen=True)
class WorkloadFacts:
    name: str
    format: str | None = None
    weights: str | None = None  # "seeded", or the file's name
    parameters: Count | None = None
    macs: Count | None = None
    inputs: dict[str, list[int]] = field(default_factory=dict)
    outputs: dict[str, list[int]] = field(default_factory=dict)
    graph_sha256: str | None = None
    preprocessing: Omitted[dict[str, Any]] = None
    package: Omitted[PackageFacts] = None
    published: Omitted[PublishedFacts] = None
    net_sha256: Omitted[str] = None  # a hash of the layers and weights, independent of the name
    input_values: Omitted[dict[str, str]] = None  # a description of each input that was not plain noise
    inputs_sha256: Omitted[str] = None  # a hash of the input values that the user gave
    batch_axes: Omitted[dict[str, int | None]] = None  # for the inputs whose first axis is not the batch
    dims: Omitted[dict[str, int]] = None  # the named sizes that were set
    task: Omitted[str] = None  # what the network's own configuration says that it does
    seeded_on_request: Omitted[bool] = None  # set if the user wrote --weights seeded
    revision: Omitted[str] = None  # the commit on the Hugging Face hub that its files came from

    @property
    def is_seeded(self) -> bool:
        return self.weights == SEEDED

    @property
    def generates(self) -> bool:
        return NEW_TOKENS in (self.dims or {})

    @property
    def title(self) -> str:
        return with_sizes(self.name, self.dims)


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    hardware: str
    kind: str | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def is_cpu(self) -> bool:
        """Returns whether the device is a CPU. One whose kind was not recorded counts as a CPU."""
        return self.kind in ("cpu", None)

    @property
    def is_emulated(self) -> bool:
        return bool(self.details.get("emulator"))


@dataclass(frozen=True)
class BackendFacts:
    name: str
    version: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnginePart:
    """One of the named engines of a model that generates. The first four are as in `EngineFacts`."""

    sha256: str | None
    file_type: str | None
    source_sha256: str | None
    weights_sha256: str | None
    settings: dict[str, Any] = field(default_factory=dict)  # what its runtime was told beside the file


@dataclass(frozen=True)
class Kernels:
    """What computed an engine on a CPU."""

    instructions: str | None  # the best that the runtime has kernels for here, by its flag in /proc/cpuinfo
    delegate: Omitted[str] = None  # the library to which the runtime hands the operators that it can
    operators: Omitted[Count] = None
    fallen: Omitted[dict[str, Count]] = None  # how many of each kind that library left to the runtime


@dataclass(frozen=True)
class EngineFacts:
    bytes: Count | None = None
    sha256: str | None = None
    build_seconds: float | None = None
    cached: bool = False
    sent_bytes: Omitted[int] = None
    dla_layers: Omitted[list[int]] = None  # how many layers the DLA can take, and the total
    memory_bytes: Omitted[Count] = None  # the memory that the engine needs to run
    load_seconds: Omitted[Amount] = None
    first_inference_ms: Omitted[Amount] = None
    file_type: Omitted[str] = None  # the extension of the engine's file, if it is one
    source_sha256: Omitted[str] = None  # of the file that the device built it from
    weights_sha256: Omitted[str] = None  # of that file's external weights
    cpu_nodes: Omitted[list[int]] = None  # how many nodes fell back to the CPU, and the total
    kernels: Omitted[Kernels] = None
    built_elsewhere: Omitted[str] = None  # the name of the engine file, if the user gave one
    companions: Omitted[dict[str, str]] = None  # the hashes of the files that its preprocessing needs
    input_scales: Omitted[dict[str, Positive]] = None  # what one step of each INT8 input stands for
    load_options: Omitted[dict[str, str]] = None  # what its runtime needs in order to compute as it did here
    parts: Omitted[dict[str, EnginePart]] = None  # every engine of a model that generates, the main one too
    first_tokens: Omitted[list[int]] = None  # the prompt of a decoder that follows an encoder
    ranges: Omitted[dict[str, list[int]]] = None  # the least, best and most of each size that it leaves open
    checked_between: Omitted[dict[str, int]] = None  # the sizes within those at which it was only checked


@dataclass(frozen=True)
class Timing:
    """The timing of an engine. It is empty unless the result's status is ok."""

    median_ms: Positive | None = None
    throughput: Positive | None = None
    end_to_end_ms: float | None = None
    interval_ms: Interval | None = None
    stopped: Literal["converged", "cap"] | None = None
    method: str | None = None
    samples_ms: list[Amount] = field(default_factory=list)
    settled_seconds: Omitted[float] = None  # from the start of warm-up to the last sample
    process_medians_ms: Omitted[list[Positive]] = None  # set if several fresh processes were timed
    realtime_factor: Omitted[Positive] = None  # seconds of audio for each second of work
    switch_ms: Omitted[Amount] = None  # what an inference takes longer if the one before had another size
    layer_resolution_ms: Omitted[Amount] = None  # by how much the profiler may understate a layer's time

    @property
    def wide_interval_ms(self) -> tuple[float, float] | None:
        """Returns the median's interval if it is so wide that the median alone would mislead.

        If there were too few samples for an interval, the range of the samples is used instead.
        """
        ends = self.interval_ms or self.samples_ms
        if not (ends and self.median_ms) or max(ends) - min(ends) <= 2 * WIDE * self.median_ms:
            return None
        return min(ends), max(ends)


@dataclass(frozen=True)
class Generation:
    """The figures of a model that generates. The result's latency is that of a whole generation."""

    prompt_tokens: Count | None  # in each row; None if the model reads a sound or a picture
    new_tokens: Count
    first_token_ms: Positive
    first_token_interval_ms: Interval | None
    prompt_tokens_per_second: Positive | None  # like the next, this counts all the rows of the batch
    tokens_per_second: Positive  # of the tokens after the first
    tokens_per_second_interval: Interval | None
    token_ms: dict[str, Amount]  # the time of a step, with keys such as "p99"
    matching_tokens: Count  # how many of the timed tokens are the reference's, before the first that is not
    token_energy_mj: Amount | None = None  # with each token's part of the prompt's
    step_bytes: Count | None = None  # the weights that one step reads
    bandwidth_bytes_per_second: Positive | None = None  # as measured on the device
    bandwidth_share: Amount | None = None  # how much of that the steps use, from 0 to about 1

    @property
    def p99_token_ms(self) -> float | None:
        return self.token_ms.get("p99")


@dataclass(frozen=True)
class PipelineStage:
    name: str
    median_ms: Amount
    p99_ms: Amount
    library: str | None = None  # what did the work, with its version


@dataclass(frozen=True)
class PipelineFigures:
    """The whole job on real items, from a file's bytes to the answer. Each time is of one batch."""

    median_ms: Positive
    p99_ms: Positive
    interval_ms: Interval | None
    items_per_second: Positive  # with one stage after another
    overlapped_items_per_second: Positive | None  # with each stage working on another batch
    stages: list[PipelineStage]
    items: Count  # how many different items were timed

    @property
    def slowest_stage(self) -> PipelineStage:
        """The stage that sets the pace when the stages overlap."""
        return max(self.stages, key=lambda stage: stage.median_ms)


@dataclass(frozen=True)
class Quantization:
    method: str
    source: Literal["seeded", "calibration", "data", "inputs", "file", "weights"]
    name: str | None  # the name of the calibration data set
    items: int
    scales_sha256: str
    quantized_layers: int
    kept_layers: list[str]  # layers that could have been quantised but were left out
    rounding_error: float | None = None  # the error of the quantised graph in exact arithmetic
    max_error: float | None = None
    max_drop: float | None = None
    reached_error: float | None = None  # the error that the search reached on the calibration items
    reached_drop: float | None = None
    weight_bits: Omitted[int] = None  # set if the weights have fewer than 8
    smoothed: Omitted[int] = None  # how many sets of tensors had their channels evened out
    dynamic: Omitted[int] = None  # how many tensors find their range at each inference
    spared_layers: Omitted[int] = None  # how many are of attention that stays in fp16, where it is faster
    without: Omitted[list[str]] = None  # the steps that the user left out
    group_size: Omitted[int] = None  # how many weights share a scale, in a model that generates
    quantizer: Omitted[str] = None  # set if the runtime's own scheme was used, in place of bench's
    was_tried: Omitted[bool] = None  # set for a file of scales that `bench calibrate` tried on real items


Bound = Literal["compute", "memory", "launch"]


@dataclass(frozen=True)
class Peaks:
    """The most that a device was measured to do, through the result's own runtime."""

    macs_per_second: dict[str, Positive]  # by precision
    bytes_per_second: Positive
    launch_ms: Amount  # what the least of layers takes
    # The caches are faster. Each pair is a number of bytes, and the bytes a second at which so many move.
    caches: Omitted[list[tuple[Count, Positive]]] = None
    was_busy: Omitted[bool] = None  # set if other work was running whenever one of them was measured
    # The peaks that this engine beat, and by what factor. The figures above have been raised to match.
    raised: Omitted[dict[str, Positive]] = None  # by precision, "memory" or "launch"


@dataclass(frozen=True)
class Roofline:
    """Places the whole engine against the device's peaks."""

    peaks: Peaks
    macs: Count
    bytes: Count
    limit_ms: Amount  # the least time that the peaks allow for its layers
    bound: Bound  # the bound of the layers that take the most time
    share_of_limit: Amount  # `limit_ms` over the median latency


@dataclass(frozen=True)
class EngineLayer:
    name: str  # the runtime's name for the layer
    sources: list[str]  # the network's layers that it computes; empty for a format conversion
    precision: str | None
    ms: Amount | None
    macs: Omitted[Count] = None
    bytes: Omitted[Count] = None  # that it reads and writes, after fusion
    bound: Omitted[Bound] = None  # the peak that allows it the least speed
    share_of_limit: Omitted[Amount] = None  # the least time that this peak allows, over its own time
    operator: Omitted[str] = None  # its main one, such as Conv, DepthwiseConv, MatMul or Transpose
    is_block: Omitted[bool] = None  # set if it is many kernels, such as a transformer's, timed only as one
    # What its limit is worked out from, where that is not `macs`, `bytes` and `precision`.
    needed_macs: Omitted[Count] = None  # without the products that a kernel may skip
    needed_bytes: Omitted[Count] = None  # without what it may write in place
    multiplies_in: Omitted[str] = None

    @property
    def computes(self) -> list[str]:
        """Returns `sources`, or nothing for a conversion that the runtime has credited to its neighbour."""
        return [] if _CONVERSION.match(self.name) and self.name not in self.sources else self.sources


@dataclass(frozen=True)
class BuildFigures:
    sha256: str | None
    build_seconds: float | None
    median_ms: Amount
    throughput: Amount
    error: float | None


@dataclass(frozen=True)
class Builds:
    engines: list[BuildFigures]  # the rest of the result describes the first engine
    spread: Amount  # the slowest median minus the fastest, as a fraction of the median of the medians


@dataclass(frozen=True)
class Streams:
    count: int
    throughput: Amount  # the total over all the streams
    latency_ms: float  # the latency of one inference while all the streams are running


@dataclass(frozen=True)
class Scenario:
    """An engine's figures under one kind of load. Each inference is of a whole batch, with its copies."""

    name: str  # one of MLPerf's scenarios, or "paced"
    seconds: Amount
    inferences: Count
    throughput: Amount
    percentiles_ms: dict[str, Amount]  # from a query's arrival to its answer, with keys such as "p99"
    rate: Amount | None = None  # the arrivals a second
    deadline_ms: Amount | None = None
    loadgen: str | None = None  # LoadGen's version, verdict and reason
    is_valid: bool | None = None
    reason: str | None = None
    missed: Count | None = None  # frames that a newer one replaced before the engine was free
    late: Count | None = None  # frames that were answered after the deadline
    power_w: Amount | None = None
    energy_mj: Amount | None = None  # for each frame that was answered, idle time included
    is_pipeline: Omitted[bool] = None  # set if each inference was the whole job, from bytes to the answer


@dataclass(frozen=True)
class Telemetry:
    """A device's sensor readings under sustained load. None means that a reading is unknown."""

    source: Literal["nvml", "sysfs", "rapl", "vcgencmd", "thermal zones"] | None = None
    seconds: float | None = None
    power_w: float | None = None
    energy_mj: float | None = None  # for one inference of the whole batch
    energy_method: Literal["counter", "power readings"] | None = None
    temperature_c: float | None = None
    gpu_clock_mhz: float | None = None
    gpu_max_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    clocks_pinned: bool | None = None
    throttling: list[str] | None = None
    power_mode: str | None = None
    power_limit_w: float | None = None
    memory_used_bytes: int | None = None
    other_processes: int | None = None
    is_mig_slice: Omitted[bool] = None
    governor: Omitted[str] = None  # what sets the clock of a board's CPU


@dataclass(frozen=True)
class Metric:
    """One measure of an engine's accuracy on a set, with its 95% interval."""

    value: float
    interval: Interval
    unit: str = "%"
    is_higher_better: bool = True
    reference: float | None = None  # the reference's value on the same items
    reference_interval: Interval | None = None
    change: float | None = None  # the value minus the reference's value
    change_interval: Interval | None = None  # from a paired comparison on the same items

    @property
    def drop(self) -> float | None:
        """How much worse the value is than the reference's, as a percentage of the reference's."""
        return self._as_drop(self.value - self.reference) if self.reference else None

    @property
    def least_drop(self) -> float | None:
        """The smallest drop that chance leaves possible."""
        if not (self.reference and self.change_interval):
            return None
        return min(map(self._as_drop, self.change_interval))

    def _as_drop(self, change: float) -> float:
        return round(100 * (-change if self.is_higher_better else change) / abs(self.reference or 1), 6)


@dataclass(frozen=True)
class Score:
    """A classifier's accuracy in percent, with 95% intervals."""

    top1: float
    top1_interval: Interval
    top5: float
    top5_interval: Interval


@dataclass(frozen=True)
class DataScores:
    name: str
    items: Count  # the number of items that were scored
    unreadable: int
    unreadable_items: list[str]
    tensors_sha256: str
    # The two scores, the agreement and the change in top-1 are for classification alone.
    engine: Score | None = None
    reference: Score | None = None
    reference_source: str | None = None
    agreement: float | None = None  # the percentage of items where engine and reference share a top class
    agreement_interval: Interval | None = None
    top1_change: Omitted[float] = None  # the change from the reference, in percentage points
    top1_change_interval: Omitted[Interval] = None  # from a paired comparison on the same items
    items_sha256: Omitted[str] = None  # a hash of the scored items' bytes and labels
    metrics: Omitted[dict[str, Metric]] = None  # for tasks other than classification
    offered_sha256: Omitted[str] = None  # as `items_sha256`, with the items that calibration took
    largest_sizes: Omitted[dict[str, int]] = None  # with a range, the most of each size that an item ran at

    @property
    def drop(self) -> float | None:
        """The loss in the main metric, in percent. This is what --max-drop limits in every command."""
        if not self.by_name:
            return None
        name, metric = self.main
        if name == WER and metric.reference == 0:  # nothing is a share of that, so the loss is in points
            return metric.value
        return 100 * metric.value if name == RELATIVE_ERROR else metric.drop

    @property
    def least_drop(self) -> float | None:
        """The smallest loss in the main metric that chance leaves possible."""
        name, metric = self.main
        if name == WER and metric.reference == 0 and metric.change_interval:
            return min(metric.change_interval)
        return metric.least_drop

    @property
    def item_noun(self) -> str:
        """What `items` counts."""
        return "token" if KL in self.by_name and self.main[0] in TOKEN_METRICS else "item"

    @property
    def main(self) -> tuple[str, Metric]:
        return next(iter(self.by_name.items()))

    @property
    def by_name(self) -> dict[str, Metric]:
        """The metrics of any task, with the main one first."""
        ours = self.engine
        if not ours:
            return self.metrics or {}
        top1, top5 = Metric(ours.top1, ours.top1_interval), Metric(ours.top5, ours.top5_interval)
        if theirs := self.reference:
            top1 = replace(top1, reference=theirs.top1, reference_interval=theirs.top1_interval)
            top5 = replace(top5, reference=theirs.top5, reference_interval=theirs.top5_interval)
        return {
            TOP1: replace(top1, change=self.top1_change, change_interval=self.top1_change_interval),
            TOP5: top5,
        }


@dataclass(frozen=True)
class Pace:
    """How an engine went through the data."""

    batch: int  # of the engine that was scored
    seconds: Amount
    waiting_share: Amount  # of those seconds, in which the engine had no data to run on


@dataclass(frozen=True)
class Accuracy:
    verdict: Literal["pass", "fail", "vacuous", "unchecked"] = "unchecked"
    reference: str | None = None
    error: float | None = None
    tolerance: float | None = None
    outputs: dict[str, float] = field(default_factory=dict)
    top1: Omitted[float] = None
    top5: Omitted[float] = None
    data: Omitted[DataScores] = None
    held_out: Omitted[DataScores] = None  # scores on the items that calibration left for the 8-bit cells
    task: Omitted[str] = None
    metrics: Omitted[dict[str, Metric]] = None
    pace: Omitted[Pace] = None
    saved_outputs: Omitted[str] = None  # how the names of the files from --save-outputs start

    @property
    def score_sets(self) -> list[DataScores]:
        return [scores for scores in (self.data, self.held_out) if scores]


@with_config(allow_inf_nan=False)
@dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = SCHEMA
    status: Literal["ok", "failed", "unsupported"]
    reason: str | None = None
    created: str = ""
    command: str = ""
    bench_version: str = ""
    cell_sha256: Omitted[str] = None
    workload: WorkloadFacts
    device: DeviceFacts
    backend: BackendFacts
    precision: str
    batch: Annotated[Count, Field(ge=1)]
    effort: str
    keep_fp32: Omitted[list[str]] = None
    options: Omitted[dict[str, Any]] = None  # any other build options that were given
    max_latency_ms: Omitted[float] = None  # the latency limit, if the result is part of a batch search
    quantization: Omitted[Quantization] = None
    warnings: list[str] = field(default_factory=list)
    engine: EngineFacts = field(default_factory=EngineFacts)
    accuracy: Accuracy = field(default_factory=Accuracy)
    timing: Timing = field(default_factory=Timing)
    generation: Omitted[Generation] = None
    pipeline: Omitted[PipelineFigures] = None
    telemetry: Omitted[Telemetry] = None
    builds: Omitted[Builds] = None
    streams: Omitted[list[Streams]] = None
    layers: Omitted[list[EngineLayer]] = None
    roofline: Omitted[Roofline] = None
    # Flags that this device and network could also have obeyed, such as "--int8" or "--rewrite strides".
    alternatives: Omitted[list[str]] = None
    threads: Omitted[Count] = None  # on a CPU
    scenarios: Omitted[list[Scenario]] = None
    label: Omitted[str] = None
    commit: Omitted[str] = None  # of the git repository that held the working folder
    has_uncommitted_changes: Omitted[bool] = None
    drop_limit: Omitted[float] = None  # the --max-drop that its score was held to
    # The file that it was read from or saved to, which the store sets. It is no part of what is stored.
    file: ClassVar[Path | None] = None

    @property
    def short_commit(self) -> str | None:
        if not self.commit:
            return None
        return f"{self.commit[:12]} with changes" if self.has_uncommitted_changes else self.commit[:12]

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or self.precision not in _FLOATS

    @property
    def steps_in_engine(self) -> list[str]:
        """The steps that --in-engine named."""
        moved = (self.options or {}).get("in_engine")
        return str(moved).split(",") if moved else []

    @property
    def is_application(self) -> bool:
        return self.workload.format == APPLICATION

    @property
    def is_pipeline(self) -> bool:
        """Whether its scores and loads are a whole pipeline's. One that failed has only its command."""
        has_failed_as_one = self.status != "ok" and "--pipeline" in self.command.split()
        return bool(self.pipeline) or self.is_application or has_failed_as_one

    @property
    def published(self) -> PublishedFacts | None:
        """Returns the published accuracy, unless this engine is quantised and so may fall short of it."""
        return None if self.is_quantized else self.workload.published

    @property
    def thread_count(self) -> int | None:
        """Returns the threads that ran the engine. A result without that field used the backend's default."""
        default = self.backend.details.get("threads")
        return self.threads or (default if isinstance(default, int) else None)

    @property
    def energy_per_item_mj(self) -> float | None:
        energy = self.telemetry.energy_mj if self.telemetry else None
        return energy / self.batch if energy else None

    @property
    def metrics(self) -> dict[str, Metric]:
        """Returns the metrics on labelled data by name, with the main metric first."""
        return self.accuracy.data.by_name if self.accuracy.data else {}

    @property
    def closeness(self) -> dict[str, Metric]:
        """Returns `kl` and `same_token` if the model generates. With no scored text, they are the check's."""
        found = (self.accuracy.metrics or {}) | self.metrics if self.workload.generates else {}
        return {name: found[name] for name in (KL, SAME_TOKEN) if name in found}

    @property
    def real_scores(self) -> DataScores | None:
        """Returns the scores on --data, or else those on the items that calibration held out."""
        return self.accuracy.data or self.accuracy.held_out

    @property
    def outcome(self) -> str:
        """Returns the check's verdict, or the status if the cell ended for a reason other than the check."""
        verdict = self.accuracy.verdict
        return verdict if self.status == "ok" or verdict == "fail" else self.status

    def at(self, path: str) -> Any:
        """Returns the value at a path such as "timing.median_ms", or None if a part on the way is missing."""
        value: Any = self
        for name in path.split("."):
            value = None if value is None else getattr(value, name)
        return value

    def to_dict(self) -> dict[str, Any]:
        return dict(_as_stored(self))


def _as_stored(value: Any) -> Any:
    if is_dataclass(value):
        return {
            own.name: _as_stored(getattr(value, own.name))
            for own in fields(value)
            if getattr(value, own.name) is not None or _OMITTED not in get_args(own.type)
        }
    if isinstance(value, dict):
        return {key: _as_stored(own) for key, own in value.items()}
    return list(map(_as_stored, value)) if isinstance(value, list) else value
