"""Prepares a cell's shipment: the graph or program that is sent to a device to build an engine from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from bench.agent.wire import Payload
from bench.calibration.request import Calibration
from bench.check.allowances import allowance_for, sample_batch
from bench.check.rounding import Allowance
from bench.check.verdict import TOLERANCES
from bench.core.external import Files, files_of
from bench.core.graph import Graph, Shape, node_name, sha256_of
from bench.core.net import DEFAULT_OPSET, FileProgram, Program
from bench.core.options import QUANTIZED
from bench.core.progress import Progress
from bench.core.seeding import SAMPLE_COUNT
from bench.devices.connection import Description, program_chunks
from bench.frontends.onnx.lowering import nearest_to
from bench.frontends.onnx.traits import INTEGER_MULTIPLIERS
from bench.precision import at_precision
from bench.precision.half import HEAVY, has_half_nodes
from bench.precision.integers import DYNAMIC, with_integer_products
from bench.precision.keep import is_kept, kept_tensors
from bench.precision.kernels import with_kernel_shapes
from bench.precision.packing import with_packed_weights, with_unsigned_weights
from bench.precision.placement import quantizable
from bench.precision.ports import takes_int8, with_int8_inputs, with_port_types
from bench.precision.quantize import Scheme, Target, quantized, quantized_nodes
from bench.results.schema import Quantization
from bench.running.plan import Cell
from bench.runtimes.layers import LayerNames
from bench.workloads.engines import EngineFile

_MAX_MISMATCH = 2
_UNKNOWN_SCALES = (
    "The engine's scales are unknown, so the check allows the most that rounding to 8 bits ever may. For a "
    "tighter one, give --reference the quantised ONNX file, or score the engine with --data."
)


class NothingToQuantize(Exception):
    """No layer would be quantised, so the engine would be labelled with a precision that it does not use."""


@dataclass(frozen=True)
class Quantized:
    scheme: Scheme
    facts: Quantization
    digests: frozenset[str]  # hashes of the items used for calibration


@dataclass(frozen=True)
class Shipment:
    chunks: Payload
    sha256: str
    program: Program | None
    warning: str | None
    fp32_tensors: list[str]
    names: LayerNames = field(default_factory=LayerNames)
    quantized: Quantized | None = None
    stored: Quantization | None = None  # set if the source file was already quantised
    weights: Payload = ()  # the graph's external data, if it is too large for one file
    weights_name: str = ""
    graph_sha256: str = ""  # of the graph before its weights were packed, if they were
    shapes: Mapping[str, Shape] | None = None  # the inputs, if this is an engine that was built elsewhere
    input_scales: Mapping[str, float] = field(default_factory=dict)  # of the inputs that are in INT8

    @property
    def may_lack_extras(self) -> bool:
        """Whether the engine may lack the tensors, such as logits, that bench adds for the check."""
        return self.shapes is not None or isinstance(self.program, FileProgram)

    @property
    def files(self) -> Files:
        return Files(self.chunks, self.weights, self.weights_name)


@dataclass(frozen=True)
class Wanted:
    """The form in which a backend needs to receive a network."""

    format: str = "onnx"
    opset: int | None = DEFAULT_OPSET
    target: Target = "flags"
    misread: tuple[str, ...] = ()
    lowers_to: int | None = None
    rounds_itself: bool = False
    weight_bits: int = 8
    quantizes_dynamically: bool = False
    computes_in_uint8: bool = False
    rewrites: tuple[str, ...] = ()
    unsigned_weights: bool = False

    @classmethod
    def by(cls, found: Description) -> "Wanted":
        return cls(
            found.graph,
            found.opset,
            found.quantized_as,
            found.misread_in_fp16,
            found.lowers_to,
            found.rounds_itself,
            found.weight_bits,
            found.quantizes_dynamically,
            found.computes_in_uint8,
            found.rewrites,
            found.unsigned_weights,
        )

    @property
    def unquantized(self) -> "Wanted":
        """A copy with the defaults for the fields that matter only for quantised graphs."""
        kernels = replace(self, quantizes_dynamically=False, computes_in_uint8=False, unsigned_weights=False)
        return replace(kernels, target="flags", weight_bits=8)


def prepare(cell: Cell, wanted: Wanted, progress: Progress) -> Shipment:
    if engine := cell.workload.engine:
        return _already_built(cell, engine)
    if wanted.format != Wanted.format:
        program = cell.workload.frontend.program_in(wanted.format, cell.batch, cell.built_as)
        chunks = program_chunks(program)
        return Shipment(chunks, sha256_of(chunks), program, None, [], LayerNames(program.parts))
    return prepare_graph(cell, wanted, progress)[1]


def _already_built(cell: Cell, engine: EngineFile) -> Shipment:
    frontend, content = cell.workload.frontend, engine.path.read_bytes()
    names = LayerNames(frontend.nodes_by_layer(cell.batch), frontend.graph(cell.batch).skeleton.graph.node)
    shapes = {name: spec.shape for name, spec in cell.summary.inputs.items()}
    warning = _UNKNOWN_SCALES if has_unknown_scales(cell) else None
    return Shipment(
        [content],
        sha256_of([content]),
        None,
        warning,
        [],
        names,
        shapes=shapes,
        input_scales=engine.input_scales,
    )


def has_unknown_scales(cell: Cell) -> bool:
    return bool(cell.workload.engine and cell.precision in QUANTIZED and not cell.summary.stored_precision)


def prepare_graph(cell: Cell, wanted: Wanted, progress: Progress) -> tuple[Graph, Shipment]:
    frontend, opset, misread = cell.workload.frontend, wanted.opset or DEFAULT_OPSET, wanted.misread
    graph = frontend.graph(cell.batch, opset, logits=True)
    names = LayerNames(frontend.nodes_by_layer(cell.batch, opset), graph.skeleton.graph.node)
    kept = cell.workload.nodes_of(cell.options.keep_fp32, cell.batch, opset)
    is_stored = bool(cell.summary.stored_precision)
    stays_wide = is_stored or (wanted.rounds_itself and not cell.calibration)
    rewrites = () if cell.calibration else cell.options.rewrites_beside(() if is_stored else wanted.rewrites)
    graph = at_precision(graph, "fp32" if stays_wide else cell.precision, kept, misread, rewrites)
    graph = with_kernel_shapes(graph) if is_stored else graph
    warning, rounding = None, None
    if cell.calibration:
        graph, rounding = _quantized(cell, cell.calibration, graph, wanted, names, progress)
        warning = cell.calibration.warning
    elif cell.precision in ("fp16", "bf16") and not (misread or stays_wide) and not has_half_nodes(graph):
        warning = f"The {cell.precision} pass leaves every layer of this net as it is. Compare with fp32."
    graph, input_scales = with_int8_inputs(graph) if takes_int8(cell.options.chosen) else (graph, {})
    if takes_int8(cell.options.chosen) and not input_scales:
        raise NothingToQuantize("no input goes straight into an INT8 layer, so input_type=int8 cannot apply")
    graph = nearest_to(with_port_types(graph, cell.options.chosen), wanted.lowers_to)
    unpacked_sha256 = ""
    # TensorRT packs the weights itself, and before release 10 it reads them only as floats.
    if cell.calibration and wanted.target == "cpu":
        unpacked_sha256, graph = sha256_of(files_of(graph).model), with_packed_weights(graph)
        graph = with_unsigned_weights(graph) if wanted.unsigned_weights else graph
        graph = with_integer_products(graph) if wanted.quantizes_dynamically else graph
    files = files_of(graph)
    sha256 = sha256_of(files.model)
    stored = _as_stored(graph, sha256) if is_stored and cell.built_as in QUANTIZED else None
    return graph, Shipment(
        *(files.model, sha256, None, warning, kept_tensors(graph), names, rounding, stored),
        weights=files.weights,
        weights_name=files.weights_name,
        graph_sha256=unpacked_sha256,
        input_scales=input_scales,
    )


def _as_stored(graph: Graph, sha256: str) -> Quantization:
    kernels = [n for n in graph.skeleton.graph.node if n.op_type in INTEGER_MULTIPLIERS]
    return Quantization("stored", "file", None, 0, sha256, len(quantized_nodes(graph)) + len(kernels), [])


def _quantized(
    cell: Cell, calibration: Calibration, graph: Graph, wanted: Wanted, names: LayerNames, progress: Progress
) -> tuple[Graph, Quantized]:
    candidates = quantizable(graph, cell.precision, wanted.target == "cpu")
    if not candidates and not quantized_nodes(graph):
        raise NothingToQuantize(
            f"the net has no convolution or inner product that can run in {cell.precision}"
        )
    candidates += [
        node_name(node) for node in graph.skeleton.graph.node if node.op_type in HEAVY and is_kept(node)
    ]
    scales = calibration.scales(cell.precision, progress)
    scheme, choice = calibration.scheme(
        *(cell.precision, wanted.target, scales, cell.options.keep_fp32, progress),
        *(wanted.weight_bits, wanted.quantizes_dynamically, wanted.computes_in_uint8),
    )
    scheme = replace(scheme, rewrites=cell.options.rewrites_beside(wanted.rewrites))
    graph = quantized(graph, scheme)
    remaining = {node_name(node) for node in graph.skeleton.graph.node}
    merged = {name for name in candidates if name not in remaining}
    if not (done := quantized_nodes(graph)):
        cause = "the budget" if choice.kept else "--keep-fp16"
        raise NothingToQuantize(f"{cause} leaves no layer in {cell.precision}")
    facts = Quantization(
        method=scales.method,
        source=scales.source,
        name=scales.name,
        items=scales.items,
        scales_sha256=scales.sha256,
        quantized_layers=len(names.layers_of([*done, *merged])),
        kept_layers=names.layers_of(set(candidates) - set(done) - merged),
        max_error=calibration.request.max_error,
        max_drop=calibration.request.max_drop,
        reached_error=choice.error,
        reached_drop=choice.drop,
        weight_bits=None if wanted.weight_bits == 8 else wanted.weight_bits,
        smoothed=len(scheme.factors) or None,
        dynamic=sum(node.op_type == DYNAMIC for node in graph.skeleton.graph.node) or None,
        without=list(calibration.request.without) or None,
    )
    return graph, Quantized(scheme, facts, frozenset(scales.digests))


def within_calibration(cell: Cell, shipment: Shipment) -> Cell:
    """Returns the cell with its seeded inputs scaled to about the range of the calibration data.

    Much larger inputs would be clipped, and much smaller inputs would be rounded to zero.
    """
    rounding, workload = shipment.quantized, cell.workload
    if not rounding or rounding.facts.source in ("seeded", "inputs"):
        return cell
    name, values = next(iter(workload.inputs(workload.nearest_batch(SAMPLE_COUNT)).items()))
    limit, largest = rounding.scheme.ranges.get(name), float(abs(values).max())
    if not limit or not largest or 1 / _MAX_MISMATCH <= limit / largest <= _MAX_MISMATCH:
        return cell
    return replace(cell, workload=replace(workload, loudness=limit / largest))


def allowance_of(cell: Cell, shipment: Shipment) -> Allowance:
    workload, precision = cell.workload, cell.built_as
    if has_unknown_scales(cell):
        return Allowance(TOLERANCES[precision])
    if not shipment.quantized:
        return allowance_for(workload, cell.batch, precision)
    pair = simulated_pair(cell, shipment.quantized, sample_batch(workload, cell.batch))
    return allowance_for(workload, cell.batch, precision, pair)


def simulated_pair(cell: Cell, rounding: Quantized, batch: int) -> tuple[Graph, Graph]:
    """Returns the graph before and after quantising, in a form that the host can run exactly."""
    kept = cell.workload.nodes_of(cell.options.keep_fp32, batch)
    exact = at_precision(cell.workload.frontend.graph(batch, DEFAULT_OPSET, logits=True), cell.built_as, kept)
    return exact, quantized(exact, rounding.scheme.simulated())
