"""Defines a result, which is one measurement of one cell. docs/results.md describes each field."""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, with_config

from bench.core.sizes import with_sizes

SCHEMA = 1
UNKNOWN = "unknown"  # the hardware and version of a device that never answered
SEEDED = "seeded"  # stands for random weights, in a result and after --weights
FALLBACK = "onnxruntime"  # the reference of last resort, which cannot show a wrong import or export
WIDE = 0.02  # an interval is wide if its half-width exceeds this fraction of the median
Z_95 = 1.96  # the half-width of a score's 95% interval, in standard errors
# The default calibration methods. fp8 has the same relative precision at every magnitude, so it gains nothing
# from clipping.
DEFAULT_METHODS = {"int8": "percentile", "fp8": "max"}
RELATIVE_ERROR = "relative_error"
SAME_ANSWERS = ("same_class", "same_token")  # the metrics that count answers which equal the reference's
_FLOATS = ("fp64", "fp32", "tf32", "fp16", "bf16")
# The names that TensorRT and ONNX Runtime give to layers that only convert a layout or a type.
_CONVERSION = re.compile(
    r"Reformatting CopyNode|Reorder(Input|Output)|(reshape|transpose)_(before|after)_(?!.* \+ )"
)
Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
# Not every file of this schema has these fields. They are omitted when null, so that reading a file and
# writing it again does not change it.
_OPTIONAL = (
    *("cell_sha256", "telemetry", "sent_bytes", "dla_layers"),
    *("preprocessing", "keep_fp32", "top1", "top5", "data"),
    *("quantization", "layers", "builds", "streams", "max_latency_ms", "settled_seconds"),
    *("top1_change", "top1_change_interval", "package", "published", "is_mig_slice"),
    *("net_sha256", "input_values", "inputs_sha256", "items_sha256", "held_out"),
    *("memory_bytes", "process_medians_ms", "batch_axes", "task", "metrics", "options"),
    *("dims", "pace", "saved_outputs"),
    *("threads", "scenarios", "load_seconds", "first_inference_ms", "file_type", "cpu_nodes"),
    *("source_sha256", "weights_sha256", "built_elsewhere", "companions", "weight_bits"),
    *("label", "commit", "has_uncommitted_changes"),
    *("smoothed", "dynamic", "without", "input_scales", "load_options"),
    *("seeded_on_request", "offered_sha256", "drop_limit"),
)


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
    top5: float | None = None

    @property
    def set_name(self) -> str:
        """Returns the data set's name without the evaluation protocol, which follows a comma."""
        return self.dataset.partition(",")[0]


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
    preprocessing: dict[str, Any] | None = None
    package: PackageFacts | None = None
    published: PublishedFacts | None = None
    net_sha256: str | None = None  # a hash of the layers and weights, independent of the name
    input_values: dict[str, str] | None = None  # a description of each input that was not plain noise
    inputs_sha256: str | None = None  # a hash of the input values that the user gave
    batch_axes: dict[str, int | None] | None = None  # for the inputs whose first axis is not the batch
    dims: dict[str, int] | None = None  # the named sizes that were set
    task: str | None = None  # what the network's own configuration says that it does
    seeded_on_request: bool | None = None  # set if the user wrote --weights seeded

    @property
    def is_seeded(self) -> bool:
        return self.weights == SEEDED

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


@dataclass(frozen=True)
class BackendFacts:
    name: str
    version: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EngineFacts:
    bytes: Count | None = None
    sha256: str | None = None
    build_seconds: float | None = None
    cached: bool = False
    sent_bytes: int | None = None
    dla_layers: list[int] | None = None  # how many layers the DLA can take, and the total
    memory_bytes: Count | None = None  # the memory that the engine needs to run
    load_seconds: Amount | None = None
    first_inference_ms: Amount | None = None
    file_type: str | None = None  # the extension of the engine's file, if it is one
    source_sha256: str | None = None  # of the file that the device built it from
    weights_sha256: str | None = None  # of that file's external weights
    cpu_nodes: list[int] | None = None  # how many nodes fell back to the CPU, and the total
    built_elsewhere: str | None = None  # the name of the engine file, if the user gave one
    companions: dict[str, str] | None = None  # the hashes of the files that its preprocessing needs
    input_scales: dict[str, Positive] | None = None  # what one step of each INT8 input stands for
    load_options: dict[str, str] | None = None  # what its runtime needs in order to compute as it did here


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
    settled_seconds: float | None = None  # from the start of warm-up to the last sample
    process_medians_ms: list[Positive] | None = None  # set if several fresh processes were timed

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
class Quantization:
    method: str
    source: Literal["seeded", "calibration", "data", "inputs", "file"]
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
    weight_bits: int | None = None  # set if the weights have fewer than 8
    smoothed: int | None = None  # how many sets of tensors had their channels evened out
    dynamic: int | None = None  # how many tensors find their range at each inference
    without: list[str] | None = None  # the steps that the user left out


@dataclass(frozen=True)
class EngineLayer:
    name: str  # the runtime's name for the layer
    sources: list[str]  # the network's layers that it computes; empty for a format conversion
    precision: str | None
    ms: Amount | None

    @property
    def computes(self) -> list[str]:
        """Returns `sources`, or nothing for a conversion that the runtime has credited to its neighbour."""
        return [] if _CONVERSION.match(self.name) and self.name not in self.sources else self.sources


@dataclass(frozen=True)
class Build:
    sha256: str | None
    build_seconds: float | None
    median_ms: Amount
    throughput: Amount
    error: float | None


@dataclass(frozen=True)
class Builds:
    engines: list[Build]  # the rest of the result describes the first engine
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


@dataclass(frozen=True)
class Telemetry:
    """A device's sensor readings under sustained load. None means that a reading is unknown."""

    source: Literal["nvml", "sysfs", "rapl"] | None = None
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
    is_mig_slice: bool | None = None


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
        return (
            min(map(self._as_drop, self.change_interval)) if self.reference and self.change_interval else None
        )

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
    top1_change: float | None = None  # the change from the reference, in percentage points
    top1_change_interval: Interval | None = None  # from a paired comparison on the same items
    items_sha256: str | None = None  # a hash of the scored items' bytes and labels
    metrics: dict[str, Metric] | None = None  # for tasks other than classification
    offered_sha256: str | None = None  # as `items_sha256`, with the items that calibration took

    @property
    def drop(self) -> float | None:
        """The loss in the main metric, in percent. This is what --max-drop limits in every command."""
        for name, metric in self.by_name.items():
            return 100 * metric.value if name == RELATIVE_ERROR else metric.drop
        return None

    @property
    def by_name(self) -> dict[str, Metric]:
        """The metrics of any task, with the main one first."""
        if not (ours := self.engine):
            return self.metrics or {}
        top1, top5 = Metric(ours.top1, ours.top1_interval), Metric(ours.top5, ours.top5_interval)
        if theirs := self.reference:
            top1 = replace(top1, reference=theirs.top1, reference_interval=theirs.top1_interval)
            top5 = replace(top5, reference=theirs.top5, reference_interval=theirs.top5_interval)
        return {
            "top1": replace(top1, change=self.top1_change, change_interval=self.top1_change_interval),
            "top5": top5,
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
    top1: float | None = None
    top5: float | None = None
    data: DataScores | None = None
    held_out: DataScores | None = None  # scores on the items that calibration left for the 8-bit cells
    task: str | None = None
    metrics: dict[str, Metric] | None = None
    pace: Pace | None = None
    saved_outputs: str | None = None  # how the names of the files from --save-outputs start


@with_config(allow_inf_nan=False)
@dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = SCHEMA
    status: Literal["ok", "failed", "unsupported"]
    reason: str | None = None
    created: str = ""
    command: str = ""
    bench_version: str = ""
    cell_sha256: str | None = None
    workload: WorkloadFacts
    device: DeviceFacts
    backend: BackendFacts
    precision: str
    batch: Annotated[Count, Field(ge=1)]
    effort: str
    keep_fp32: list[str] | None = None
    options: dict[str, Any] | None = None  # any other build options that were given
    max_latency_ms: float | None = None  # the latency limit, if the result is part of a batch sweep
    quantization: Quantization | None = None
    warnings: list[str] = field(default_factory=list)
    engine: EngineFacts = field(default_factory=EngineFacts)
    accuracy: Accuracy = field(default_factory=Accuracy)
    timing: Timing = field(default_factory=Timing)
    telemetry: Telemetry | None = None
    builds: Builds | None = None
    streams: list[Streams] | None = None
    layers: list[EngineLayer] | None = None
    threads: Count | None = None  # on a CPU
    scenarios: list[Scenario] | None = None
    label: str | None = None
    commit: str | None = None  # of the git repository that held the working folder
    has_uncommitted_changes: bool | None = None
    drop_limit: float | None = None  # the --max-drop that its score was held to
    # The file that it was read from or saved to, which the store sets. It is no part of what is stored.
    file: ClassVar[Path | None] = None

    @property
    def short_commit(self) -> str | None:
        return self.commit and self.commit[:12] + " with changes" * bool(self.has_uncommitted_changes)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or self.precision not in _FLOATS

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
        energy = self.telemetry and self.telemetry.energy_mj
        return energy / self.batch if energy else None

    @property
    def metrics(self) -> dict[str, Metric]:
        """Returns the metrics on labelled data by name, with the main metric first."""
        return self.accuracy.data.by_name if self.accuracy.data else {}

    @property
    def real_scores(self) -> DataScores | None:
        """Returns the scores on --data, or else those on the items that calibration held out."""
        return self.accuracy.data or self.accuracy.held_out

    @property
    def outcome(self) -> str:
        """Returns the check's verdict, or the status if the cell ended for a reason other than the check."""
        verdict = self.accuracy.verdict
        return verdict if self.status == "ok" or verdict == "fail" else self.status

    def to_dict(self) -> dict[str, Any]:
        return asdict(
            self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None or k not in _OPTIONAL}
        )
