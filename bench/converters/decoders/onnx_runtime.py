"""Converts a model that generates into graphs for ONNX Runtime."""

from bench.agent.backends.decoding import ENCODER
from bench.agent.backends.settings import OFF
from bench.agent.wire import MAIN
from bench.converters.base import Converted, EngineSource, Variant
from bench.converters.decoders.exporting import exportable, kept_graph, plain_graph
from bench.converters.decoders.fusing import fused_export
from bench.converters.decoders.products import with_own_products
from bench.converters.decoders.quantizing import as_converted, quantized_weights, with_common_rows
from bench.core.external import apart
from bench.core.graph import Graph, sha256_of
from bench.core.options import WEIGHT_ONLY
from bench.core.progress import Progress
from bench.precision.targets import Target

_RULES = 2  # increase it when the same model would give another fused graph
_STANDARD = "standard-onnx"  # for a release or a provider that lacks the operators of ONNX Runtime's own
_TABLE_POSITIONS = 8192  # a rotary embedding's table has a multiple of this, so most lengths share an export


def convert(variant: Variant, target: Target, progress: Progress) -> Converted:
    workload, generator = variant.workload, variant.workload.generator
    is_fused = target.generates != _STANDARD and variant.options.chosen.get("fusion") != OFF
    graphs = {ENCODER: plain_graph(workload, ENCODER)} if generator.has_encoder else {}
    graphs[MAIN] = (_fused_step(variant) if is_fused else None) or plain_graph(workload, MAIN)
    weights, engines = None, {}
    if variant.precision in WEIGHT_ONLY:
        weights = with_common_rows(quantized_weights(variant, progress), generator)
    for name, graph in graphs.items():
        if target.generates != _STANDARD:
            graph = with_own_products(graph, weights, generator.vocabulary, is_step=name == MAIN)
        files = apart(graph)  # the runtime then maps the weights, and copies only those that it packs
        engines[name] = EngineSource(files, sha256_of(files.model))
    if weights:
        return as_converted(engines, weights, generator)
    return Converted(engines, step_bytes=4 * generator.step_parameters)


def _fused_step(variant: Variant) -> Graph | None:
    generator = variant.workload.generator
    positions = variant.sizes.capacity + -variant.sizes.capacity % _TABLE_POSITIONS
    positions, model = min(positions, generator.context or positions), exportable(generator)
    export = fused_export(generator, model, positions)
    return kept_graph(variant.workload, ["fused", _RULES, positions], model, export) if export else None
