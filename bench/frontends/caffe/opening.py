"""Makes one graph for ranges of sizes, by converting a Caffe network at many of them."""

from collections.abc import Iterator
from dataclasses import replace

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import node_name
from bench.core.sizes import BATCH, RESOLUTION
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.rules.pooling import POOLING_TYPES, read_pooling
from bench.frontends.caffe.scope import Scope, Values
from bench.frontends.onnx.generalizing import DependsOnSize, generalized
from bench.frontends.ranges import Axes, FixedSize, OpenGraph, Ranges

# Padding may depend on the remainder of a side by the strides before it, whose product is seldom more.
_SIDES_IN_A_ROW = 65
_BATCHES = (2, 3, 5)  # at 1, some steps would have nothing to do and be left out


def axes_of(own: Conversion, ranges: Ranges) -> Axes:
    """As for a fixed size, the batch is in each input that starts as the first does."""
    name, first = next(iter(own.net.inputs.items()))
    axes: Axes = {
        other: {0: BATCH} if BATCH in ranges and shape and shape[:1] == first[:1] else {}
        for other, shape in own.net.inputs.items()
    }
    if RESOLUTION in ranges:
        axes[name] |= {len(first) - 2: RESOLUTION, len(first) - 1: RESOLUTION}
    return axes


def open_graph(own: Conversion, values: Values, ranges: Ranges, is_seeded: bool) -> OpenGraph:
    """`own` is the conversion at the best sizes, and `values` are its weights."""
    place, conversions = own.net.source, list(_conversions(own, ranges))
    for other in conversions:
        for step, again in zip(own.steps, other.steps, strict=True):
            if [p.shape for p in step.parameters] != [p.shape for p in again.parameters]:
                cause = f"{_named(step)} has weights for an input of {spell_shape(step.x.shape)}"
                raise FixedSize(place, ranges, cause)
            if is_seeded and _pools_other_maxima(step, again) and _is_before_weights(step, own):
                cause = f"the seeded weights after {_named(step)} are scaled to the size of its window"
                raise FixedSize(place, ranges, cause, "Give --weights, or sizes with commas")
    graphs = [one.builder.assemble(one.output_tensors(True), one.blobs, values) for one in conversions]
    by_layer = {step.layer.name: list[str]() for step in own.steps} | conversions[0].builder.nodes_by_layer
    try:
        graph = generalized(graphs, axes_of(own, ranges))
    except DependsOnSize as error:
        name = node_name(error.node)
        owners = (
            step
            for one in conversions
            for step in one.steps
            if name in one.builder.nodes_by_layer.get(step.layer.name, ())
        )
        layer = next(map(_named, owners), f'the layer "{name}"')
        raise FixedSize(place, ranges, f"{layer} is converted differently for each size") from None
    ports = own.builder.assemble(own.output_tensors(True), own.blobs, values).skeleton.graph
    return OpenGraph(graph.with_ports(ports.input, ports.output), by_layer)


def _conversions(own: Conversion, ranges: Ranges) -> Iterator[Conversion]:
    (name, first), sides = next(iter(own.net.inputs.items())), ranges.get(RESOLUTION)
    batch = max(own.batch, _BATCHES[0]) if BATCH in ranges else own.batch

    def at(batch: int, *picture: int) -> Conversion:
        inputs = {**own.net.inputs, name: (*first[: len(first) - len(picture)], *picture)}
        return Conversion(replace(own.net, inputs=inputs), batch, own.builder.opset, bool(sides))

    try:
        yield at(batch)
        if BATCH in ranges:
            yield from map(at, sorted({*_BATCHES, ranges[BATCH].most} - {batch}))
        if not sides:
            return
        yield from (at(batch, side, side) for side in (sides.least, sides.most))
    except BenchError as error:
        cause = str(error).removeprefix(f"{own.net.source}:").lstrip("0123456789: ").rstrip(".")
        raise FixedSize(own.net.source, ranges, cause.partition(". ")[0], "Narrow the range") from None
    squares = ((side, side) for side in range(sides.least + 1, sides.most)[:_SIDES_IN_A_ROW])
    for picture in (*squares, (sides.least, sides.most), (sides.most, sides.least)):
        try:
            yield at(batch, *picture)
        except BenchError:  # Caffe cannot run it at this size either
            continue


def _pools_other_maxima(step: Scope, again: Scope) -> bool:
    if step.layer.type not in POOLING_TYPES:
        return False
    first, second = read_pooling(step), read_pooling(again)
    return first.method == "MAX" and first.kernel != second.kernel


def _is_before_weights(step: Scope, own: Conversion) -> bool:
    place = next(index for index, other in enumerate(own.steps) if other is step)
    return any(later.parameters for later in own.steps[place:])


def _named(step: Scope) -> str:
    return f'the layer "{step.layer.name}" ({step.layer.type})'
