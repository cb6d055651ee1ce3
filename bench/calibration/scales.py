"""Measures a network's tensor ranges, and reads and writes the .scales files that store them."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from onnx import TensorProto, helper
from platformdirs import user_cache_path
from pydantic import Field

from bench import __version__
from bench.agent.cache import key_of
from bench.agent.hardware import usable_cores
from bench.calibration.observers import (
    METHODS,
    ChannelMeans,
    ChannelSizes,
    Histogram,
    factors_for,
    partners_of,
    values_that_count,
)
from bench.calibration.samples import CalibrationInputs, Source
from bench.core.errors import BenchError
from bench.core.files import MIB, read_text, write_atomically
from bench.core.graph import Array, Graph
from bench.core.progress import Progress
from bench.core.validation import require_format, validate
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.opening import opened
from bench.frontends.onnx.probe import Probe
from bench.precision import at_precision
from bench.precision.biases import is_correctable
from bench.precision.placement import measurable
from bench.precision.smoothing import channel_groups, smoothed
from bench.workloads.workload import Workload

FORMAT = 1
SUFFIX = ".scales"
_OPTIONAL = ("smoothing", "means", "fault", "fault_in_7_bits", "gpu_fault", "was_tried")
_RULES = 4  # part of the cache key; increase it when the same items would give other scales
_MOST_WATCHING_THREADS = 4  # more contend for the GIL, and 16 take twice as long
Ranges = dict[str, Annotated[float, Field(ge=0, lt=1e30)]]
Means = dict[str, list[Annotated[float, Field(gt=-1e30, lt=1e30)]]]


@dataclass(frozen=True)
class Smoothing:
    factors: dict[str, list[Annotated[float, Field(ge=1e-3, le=1e3)]]]
    ranges: Ranges  # of the tensors that the factors change
    means: Means = field(default_factory=dict)  # likewise


@dataclass(frozen=True)
class Scales:
    format: int
    workload: str
    workload_sha256: str
    method: str
    source: Source
    name: str | None  # the name of the data set
    items: int
    digests: list[str]  # hashes of the calibration items, which must be excluded from scoring
    ranges: Ranges
    smoothing: Smoothing | None = None
    means: Means | None = None  # of each channel of the inputs of convolutions and inner products
    fault: str | None = None  # what these scales cost on the calibration items, if that is too much
    fault_in_7_bits: str | None = None  # the same with the weights that a CPU without VNNI gets
    gpu_fault: str | None = None  # the same in TensorRT's form, whose values are signed and attention 8-bit
    was_tried: bool = False  # on real items; if not, having no fault shows nothing

    @property
    def sha256(self) -> str:
        parts: list[object] = [self.ranges]
        if self.smoothing:
            parts.append(asdict(self.smoothing))
        if self.means:
            parts.append(self.means)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def save(self, path: Path) -> None:
        content = {key: value for key, value in asdict(self).items() if value or key not in _OPTIONAL}
        write_atomically(path, [json.dumps(content, indent=1).encode(), b"\n"])


def cache_file(suffix: str, *parts: object) -> Path:
    return user_cache_path("bench") / "scales" / (key_of(__version__, *parts) + suffix)


def read_scales(path: Path, workload: Workload) -> Scales:
    remedy = "Make it again with `bench calibrate`."
    try:
        data = json.loads(read_text(path, "file of scales", 16 * MIB))
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path}: not a file of scales ({error}). {remedy}") from None
    if isinstance(data, dict) and "format" in data:
        require_format(data["format"], FORMAT, path)
    scales = validate(Scales, data, str(path), remedy)
    if scales.workload_sha256 != workload.sha256:
        is_namesake = scales.workload == workload.name
        other = "other weights, layers or input sizes" if is_namesake else scales.workload
        raise BenchError(
            f"{path}: these scales were made for {other}, and do not fit {workload.name}. {remedy}"
        )
    return scales


def calibrated(workload: Workload, samples: CalibrationInputs, method: str, progress: Progress) -> Scales:
    """Returns the workload's ranges, from the cache if it was already calibrated on identical inputs.

    The ranges for every method are computed and cached together.
    """
    graph = at_precision(workload.frontend.graph(samples.batch, logits=True), "fp32")
    names, own_sizes = measurable(graph), samples.own_sizes

    def path(method: str) -> Path:
        inputs = samples.source, samples.name, samples.digests
        cutting = [own_sizes.padded.batch, sorted(own_sizes.ranges.items())] if own_sizes else []
        return cache_file(SUFFIX, _RULES, workload.sha256, names, *inputs, method, *cutting)

    with suppress(BenchError):  # treat a damaged cache file as missing
        return read_scales(path(method), workload)
    # Seeded inputs say nothing of which channels are loud on real ones.
    groups = channel_groups(graph) if samples.dataset else []
    nodes, passes = graph.skeleton.graph.node, 2 if groups else 1
    histograms = {name: Histogram() for name in names}
    sizes = {nodes[index].input[0]: ChannelSizes(group.axis) for group in groups for index in group.readers}
    inputs = {node.input[0] for node in nodes if samples.dataset and is_correctable(node)}
    means = {name: ChannelMeans() for name in names if name in inputs}
    ranged = at_precision(own_sizes.marked_graph(), "fp32") if own_sizes else None
    _watch(
        graph, ranged, [histograms, sizes, means], samples, lambda done, total: progress(done, passes * total)
    )
    if sizes:  # so that smoothing does not clip the check's inputs, which would loosen the check
        for name, values in probe_of(graph, sizes).run(workload.inputs(samples.batch)).items():
            sizes[name].allow_for(values)
    by_group = {group.name: factors_for(graph, group, sizes) for group in groups}
    factors = {name: own for name, own in by_group.items() if own}
    changed = {name for group in groups if group.name in factors and group.writers for name in group.spans}
    graph, ranged = smoothed(graph, factors), ranged and smoothed(ranged, factors)
    after = {name: Histogram() for name in measurable(graph) if name in changed or name not in histograms}
    means_after = {name: ChannelMeans() for name in means if name in after}
    _watch(
        graph,
        ranged,
        [after, means_after],
        samples,
        lambda done, total: progress(total + done, passes * total),
    )
    found = {}
    for name in METHODS if samples.dataset else [method]:
        found[name] = Scales(
            format=FORMAT,
            workload=workload.name,
            workload_sha256=workload.sha256,
            method=name,
            source=samples.source,
            name=samples.name,
            items=len(samples.digests) if samples.dataset else samples.count,
            digests=samples.digests if samples.dataset else [],
            ranges=_ranges(histograms, name),
            smoothing=Smoothing(factors, _ranges(after, name), _means(means_after)) if factors else None,
            means=_means(means) or None,
        )
        with suppress(BenchError):  # failing to write the cache only slows a later run
            found[name].save(path(name))
    return found[method]


def _ranges(histograms: Mapping[str, Histogram], method: str) -> dict[str, float]:
    # Round, so that tiny arithmetic differences between CPUs seldom produce different graphs.
    return {tensor: float(f"{METHODS[method](histogram):.4g}") for tensor, histogram in histograms.items()}


def _means(watchers: Mapping[str, ChannelMeans]) -> dict[str, list[float]]:
    return {tensor: watcher.values for tensor, watcher in watchers.items()}


def probe_of(graph: Graph, names: Iterable[str]) -> Probe:
    """Returns a probe that gives these fp32 tensors in place of the graph's outputs."""
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    return Probe(graph.with_ports(graph.skeleton.graph.input, outputs))


def _watch(
    graph: Graph,
    ranged: Graph | None,
    watchers: list[Mapping[str, Any]],
    samples: CalibrationInputs,
    progress: Progress,
) -> None:
    """Runs the graph on the samples, and adds each tensor's values to the watchers of its name.

    `ranged` is the graph for items of their own sizes. A tensor that it lacks is measured on padded ones.
    """
    names = dict.fromkeys(name for by_name in watchers for name in by_name)
    passes = [(graph, graph, names, samples.feeds())]
    if ranged:
        shared = known_shapes(ranged).keys() & names
        passes = [
            (ranged, opened(ranged), {name: None for name in names if name in shared}, samples.own_feeds()),
            (graph, graph, {name: None for name in names if name not in shared}, samples.feeds()),
        ]
    for shaped, runnable, own, feeds in passes:
        if not own:
            continue
        partners = {name: other for name, other in partners_of(shaped).items() if name in own}
        probe, done = probe_of(runnable, own | dict.fromkeys(partners.values())), 0
        pairs = [pair for by_name in watchers for pair in by_name.items() if pair[0] in own]
        # Watching the tensors takes longer than computing them, so the next batch is computed meanwhile.
        with ThreadPoolExecutor(min(usable_cores(), _MOST_WATCHING_THREADS)) as pool:
            watching: Iterable[None] = ()
            for inputs, items in feeds:
                progress(done, samples.count)
                values = probe.run(inputs)
                list(watching)
                watching = pool.map(partial(_add, values, partners), pairs)
                done += items
            list(watching)


def _add(values: Mapping[str, Array], partners: Mapping[str, str], pair: tuple[str, Any]) -> None:
    name, watcher = pair
    watcher.add(values_that_count(values, name, partners))
