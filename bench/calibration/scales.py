"""Measures a network's tensor ranges, and reads and writes the .scales files that store them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from onnx import TensorProto, helper
from platformdirs import user_cache_path
from pydantic import Field

from bench import __version__
from bench.agent.cache import key_of
from bench.calibration.histogram import METHODS, Histogram
from bench.calibration.samples import Samples, Source
from bench.core.errors import BenchError
from bench.core.files import MIB, read_text, write_atomically
from bench.core.graph import Graph
from bench.core.progress import Progress
from bench.core.validation import require_format, validate
from bench.frontends.onnx.probe import Probe
from bench.precision import at_precision
from bench.precision.placement import measurable
from bench.workloads.workload import Workload

FORMAT = 1
SUFFIX = ".scales"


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
    ranges: dict[str, Annotated[float, Field(ge=0, lt=1e30)]]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps([self.ranges], sort_keys=True).encode()).hexdigest()

    def save(self, path: Path) -> None:
        write_atomically(path, [json.dumps(asdict(self), indent=1).encode(), b"\n"])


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
        other = (
            "other weights, layers or input sizes" if scales.workload == workload.name else scales.workload
        )
        raise BenchError(
            f"{path}: these scales were made for {other}, and do not fit {workload.name}. {remedy}"
        )
    return scales


def calibrated(workload: Workload, samples: Samples, method: str, progress: Progress) -> Scales:
    """Returns the workload's ranges, from the cache if it was already calibrated on identical inputs.

    A single pass over a data set computes and caches the ranges for every method.
    """
    graph = at_precision(workload.frontend.graph(samples.batch, logits=True), "fp32")
    names = measurable(graph)

    def path(method: str) -> Path:
        return cache_file(
            SUFFIX, workload.sha256, names, samples.source, samples.name, samples.digests, method
        )

    with suppress(BenchError):  # treat a damaged cache file as missing
        return read_scales(path(method), workload)
    histograms = _measured(graph, names, samples, progress)
    items = len(samples.digests) if samples.dataset else samples.count
    found = {}
    for name in METHODS if samples.dataset else [method]:
        found[name] = Scales(
            *(FORMAT, workload.name, workload.sha256, name, samples.source, samples.name, items),
            samples.digests if samples.dataset else [],
            # Round, so that tiny arithmetic differences between CPUs seldom produce different graphs.
            {tensor: float(f"{METHODS[name](histogram):.4g}") for tensor, histogram in histograms.items()},
        )
        with suppress(BenchError):  # failing to write the cache only slows a later run
            found[name].save(path(name))
    return found[method]


def _measured(graph: Graph, names: list[str], samples: Samples, progress: Progress) -> dict[str, Histogram]:
    histograms = {name: Histogram() for name in names}
    if not names:
        return histograms
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    probe, done = Probe(graph.with_ports(graph.skeleton.graph.input, outputs)), 0
    for feed in samples.feeds():
        progress(done, samples.count)
        for name, values in probe.run(feed.inputs).items():
            histograms[name].add(values)
        done += len(feed.labels)
    return histograms
