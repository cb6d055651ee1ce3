"""Converts a model that generates into graphs for ONNX Runtime."""

from bench.converters.base import Converted, EngineSource, Variant
from bench.converters.decoders.exporting import plain_graphs
from bench.core.external import files_of
from bench.core.graph import sha256_of
from bench.core.progress import Progress
from bench.precision.targets import Target


def convert(variant: Variant, target: Target, progress: Progress) -> Converted:
    files = {name: files_of(graph) for name, graph in plain_graphs(variant.workload).items()}
    engines = {name: EngineSource(own, sha256_of(own.model)) for name, own in files.items()}
    return Converted(engines, step_bytes=4 * variant.workload.generator.step_parameters)
