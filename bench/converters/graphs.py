"""Converts a network to an ONNX graph at a precision, quantising it if that precision is of 8 bits."""

from dataclasses import replace

from bench.agent.wire import MAIN
from bench.calibration.planning import Calibration
from bench.converters.base import Converted, EngineSource, NotConvertible, Variant
from bench.converters.ranges import fields_of, open_ranges, require_ranges
from bench.core.external import files_of
from bench.core.graph import Graph, node_name, sha256_of
from bench.core.net import DEFAULT_OPSET
from bench.core.notices import Notice, Warn
from bench.core.options import GELU, QUANTIZED
from bench.core.progress import Progress
from bench.frontends.onnx.opening import marked
from bench.frontends.onnx.traits import INTEGER_MULTIPLIERS
from bench.frontends.ranges import Axes
from bench.precision import at_precision
from bench.precision.float_attention import fp16_tensors, unfused_attention
from bench.precision.half import BF16, FP16, HEAVY, is_kept, kept_tensors, rounded_tensors
from bench.precision.placement import quantizable
from bench.precision.quantize import DYNAMIC, Scheme, quantized, quantized_nodes
from bench.precision.targets import Target, as_sent, in_floats, packed, takes_int8, with_int8_inputs
from bench.results.schema import Quantization
from bench.runtimes.layers import LayerNames


def to_onnx(variant: Variant, target: Target, progress: Progress) -> Converted:
    return with_its_graph(variant, target, progress)[0]


def with_its_graph(variant: Variant, target: Target, progress: Progress) -> tuple[Converted, Graph]:
    workload, options, opset = variant.workload, variant.options, target.opset or DEFAULT_OPSET
    if not workload.has_graph:
        raise NotConvertible(f"this runtime takes an ONNX graph, and {workload.frontend.title} gives none")
    axes = require_ranges(workload, variant.batch, variant.ranges)
    graph, names, kept = _source_graph(variant, opset, axes)
    if variant.calibration:
        graph = at_precision(graph, variant.precision, kept, target.misread_in_fp16)
        converted, graph = _quantized(variant, variant.calibration, graph, target, names, progress)
    else:
        graph = in_floats(graph, options, target, kept, is_stored=bool(variant.summary.stored_precision))
        converted = Converted({}, warnings=_unrounded(variant, graph, target))
    input_scales: dict[str, float] = {}
    if takes_int8(options.chosen):
        graph, input_scales = with_int8_inputs(graph)
        if not input_scales:
            raise NotConvertible("no input goes straight into an INT8 layer, so input_type=int8 cannot apply")
    graph = as_sent(graph, options, target)
    unpacked_sha256 = ""
    # TensorRT packs the weights itself, and before release 10 it reads them only as floats.
    if variant.calibration and target.quantized_as == "cpu":
        unpacked_sha256 = sha256_of(files_of(graph).model)
        graph = packed(graph, target)
    graph = variant.in_engine.graph(graph)
    files = files_of(graph)
    source = EngineSource(
        files,
        sha256_of(files.model),
        names,
        fp32_tensors=kept_tensors(graph),
        fp16_tensors=fp16_tensors(graph) if variant.calibration and target.needs_fp16_tensors else (),
        unpacked_sha256=unpacked_sha256,
        input_scales=input_scales,
        fields=fields_of(variant, axes),
        graph=graph,
    )
    if variant.summary.stored_precision and variant.built_as in QUANTIZED:
        converted = replace(converted, quantization=_as_stored(graph, source.sha256))
    return replace(converted, engines={MAIN: source}), graph


def _source_graph(variant: Variant, opset: int, axes: Axes) -> tuple[Graph, LayerNames, set[str]]:
    """Returns the graph in fp32, the layers of its nodes, and the nodes that are to stay in fp32."""
    frontend, batch = variant.workload.frontend, variant.batch
    kept = variant.workload.nodes_of(variant.options.keep_fp32, batch, opset)
    if not axes:
        graph = frontend.graph(batch, opset, logits=True)
        return graph, LayerNames(frontend.nodes_by_layer(batch, opset), graph.skeleton.graph.node), kept
    found = frontend.open_graph(open_ranges(variant.ranges), batch, opset)
    # A layer may have more nodes here than in the fixed graph.
    kept = {node for nodes in found.nodes_by_layer.values() if kept.intersection(nodes) for node in nodes}
    return marked(found.graph, axes), LayerNames(found.nodes_by_layer, found.graph.skeleton.graph.node), kept


def simulated_pair(variant: Variant, scheme: Scheme, batch: int) -> tuple[Graph, Graph]:
    """Returns the graph before and after quantising, in a form that the host can run exactly."""
    kept = variant.workload.nodes_of(variant.options.keep_fp32, batch)
    exact = at_precision(variant.workload.frontend.graph(batch, logits=True), variant.built_as, kept)
    return exact, quantized(exact, scheme.simulated())


def _unrounded(variant: Variant, graph: Graph, target: Target) -> list[Notice]:
    is_left_to_others = target.misread_in_fp16 or target.rounds_itself or variant.summary.stored_precision
    is_rounded = rounded_tensors(graph, FP16) or rounded_tensors(graph, BF16)
    if variant.precision not in ("fp16", "bf16") or is_left_to_others or is_rounded:
        return []
    return [Warn.NOTHING_ROUNDED(precision=variant.precision)]


def _as_stored(graph: Graph, sha256: str) -> Quantization:
    kernels = [node for node in graph.skeleton.graph.node if node.op_type in INTEGER_MULTIPLIERS]
    return Quantization(
        method="stored",
        source="file",
        name=None,
        items=0,
        scales_sha256=sha256,
        quantized_layers=len(quantized_nodes(graph)) + len(kernels),
        kept_layers=[],
    )


def _quantized(
    variant: Variant,
    calibration: Calibration,
    graph: Graph,
    target: Target,
    names: LayerNames,
    progress: Progress,
) -> tuple[Converted, Graph]:
    """Returns the facts of the quantisation, as yet with no engine, and the quantised graph."""
    precision = variant.precision
    candidates = quantizable(graph, precision, target.quantized_as == "cpu")
    if not candidates and not quantized_nodes(graph):
        raise NotConvertible(f"the net has no convolution or inner product that can run in {precision}")
    candidates += [
        node_name(node) for node in graph.skeleton.graph.node if node.op_type in HEAVY and is_kept(node)
    ]
    scales = calibration.scales(precision, progress)
    rewrites, kept = variant.options.rewrites_beside(target.rewrites), variant.options.keep_fp32
    spared = unfused_attention(graph) if precision == "int8" and target.needs_fp16_tensors else frozenset()
    scheme, choice = calibration.scheme(precision, target, scales, kept, progress, GELU in rewrites, spared)
    scheme = replace(scheme, rewrites=rewrites)
    smoothed = scheme.factors.keys() & scheme.factors_in(graph)
    graph = quantized(graph, scheme)
    remaining = {node_name(node) for node in graph.skeleton.graph.node}
    merged = {name for name in candidates if name not in remaining}
    if not (done := quantized_nodes(graph)):
        if spared.issuperset(candidates):
            raise NotConvertible("it has only attention that TensorRT runs faster in fp16. Use --fp16")
        cause = "the budget" if choice.kept else "--keep-fp16"
        raise NotConvertible(f"{cause} leaves no layer in {precision}")
    facts = Quantization(
        method=scales.method,
        source=scales.source,
        name=scales.name,
        items=scales.items,
        scales_sha256=scales.sha256,
        quantized_layers=len(names.layers_of([*done, *merged])),
        kept_layers=names.layers_of(set(candidates) - set(done) - merged - spared),
        max_error=calibration.options.max_error,
        max_drop=calibration.options.max_drop,
        reached_error=choice.error,
        reached_drop=choice.drop,
        weight_bits=None if target.weight_bits == 8 else target.weight_bits,
        smoothed=len(smoothed) or None,
        dynamic=sum(node.op_type == DYNAMIC for node in graph.skeleton.graph.node) or None,
        spared_layers=len(names.layers_of(spared)) or None,
        without=list(calibration.options.without) or None,
        was_tried=scales.was_tried or None,
    )
    converted = Converted(
        {},
        warnings=[calibration.warning] if calibration.warning else [],
        quantization=facts,
        scheme=scheme,
        calibrated_on=frozenset(scales.digests),
    )
    return converted, graph
