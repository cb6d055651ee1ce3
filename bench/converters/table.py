"""Chooses the converter for a kind of source and the format that a backend takes."""

from dataclasses import replace
from importlib import import_module

from bench.agent.wire import MAIN
from bench.converters.base import Converted, Converter, EngineSource, NotConvertible, Variant
from bench.converters.graphs import to_onnx
from bench.converters.ranges import fields_of, open_ranges, require_ranges
from bench.core.external import SUFFIX, Files
from bench.core.graph import sha256_of
from bench.core.notices import Warn
from bench.core.progress import Progress
from bench.devices.connection import program_chunks
from bench.precision.targets import ONNX, Target
from bench.runtimes.layers import LayerNames

ANY = "*"
BUILT = "engine file"


def to_program(variant: Variant, target: Target, progress: Progress) -> Converted:
    """Asks the frontend itself for a format other than ONNX."""
    options, batch = variant.options, variant.batch
    frontend = variant.workload.frontend.for_settings(
        options.chosen, options.rewrites_beside(target.rewrites)
    )
    if axes := require_ranges(variant.workload, batch, variant.ranges):
        program = frontend.open_program(target.graph, open_ranges(variant.ranges), batch, variant.built_as)
    else:
        program = frontend.program_in(target.graph, batch, variant.built_as)
    chunks = program_chunks(program)
    source = EngineSource(Files(chunks), sha256_of(chunks), LayerNames(program.parts), program)
    return Converted({MAIN: replace(source, fields=fields_of(variant, axes))})


def as_built(variant: Variant, target: Target, progress: Progress) -> Converted:
    """Passes on an engine that was built elsewhere."""
    engine, frontend, batch = variant.workload.engine, variant.workload.frontend, variant.batch
    assert engine
    names = LayerNames()
    if variant.workload.has_graph:
        names = LayerNames(frontend.nodes_by_layer(batch), frontend.graph(batch).skeleton.graph.node)
    files = Files([engine.path.read_bytes()])
    if engine.weights:
        weights = [engine.weights.read_bytes()]
        files = Files(files.model, weights, sha256_of(weights) + SUFFIX)
    source = EngineSource(
        files,
        sha256_of(files.model),
        names,
        unpacked_sha256=engine.sha256 if engine.weights else "",
        shapes={name: spec.shape for name, spec in variant.summary.inputs.items()},
        input_scales=engine.input_scales,
    )
    return Converted({MAIN: source}, warnings=[Warn.UNKNOWN_SCALES()] if variant.has_unknown_scales else [])


def imported(module: str) -> Converter:
    """Returns the function `convert` of one of our modules, which is loaded only when it is needed."""

    def converter(variant: Variant, target: Target, progress: Progress) -> Converted:
        own: Converter = import_module(f"{__package__}.{module}").convert
        return own(variant, target, progress)

    return converter


# By the frontend's format and the backend's. The most particular entry is used.
CONVERTERS: dict[tuple[str, str], Converter] = {
    (BUILT, ANY): as_built,
    (ANY, ONNX): to_onnx,
    (ANY, "tflite"): imported("litert.files"),
    (ANY, "ncnn"): imported("ncnn.nets"),
    (ANY, ANY): to_program,
}
# For a model that generates, by the format in the backend's `generates`. Each is a module in `decoders/` with
# a function `convert`. They import PyTorch, so each is loaded only when it is needed.
DECODER_CONVERTERS = {
    "onnxruntime": "onnx_runtime",
    "openvino": "openvino_graphs",
    "pytorch": "programs",
    "standard-onnx": "onnx_runtime",
    "tensorrt": "fixed_graphs",
    "gguf": "llamacpp",
}


def convert(variant: Variant, target: Target, progress: Progress) -> Converted:
    require_ranges(variant.workload, variant.batch, variant.ranges)
    if variant.workload.generates:
        if target.generates not in DECODER_CONVERTERS:
            raise NotConvertible(f"bench cannot convert a model that generates to {target.generates}")
        own = imported(f"decoders.{DECODER_CONVERTERS[target.generates]}")
        return replace(own(variant, target, progress), driver="generate")
    source = BUILT if variant.workload.engine else variant.workload.frontend.format
    keys = ((source, target.graph), (source, ANY), (ANY, target.graph), (ANY, ANY))
    converter = next(CONVERTERS[key] for key in keys if key in CONVERTERS)
    return converter(variant, target, progress)
