"""Puts the passes in order, to give a graph the form in which one runtime needs to receive it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

from bench.core.graph import Graph
from bench.core.net import DEFAULT_OPSET
from bench.core.options import BuildOptions
from bench.frontends.onnx.lowering import nearest_to
from bench.precision import at_precision
from bench.precision.packing import with_integer_products, with_packed_weights, with_unsigned_weights
from bench.precision.ports import with_port_types
from bench.precision.quantize import QuantizedAs
from bench.precision.workarounds import with_kernel_shapes

ONNX = "onnx"


@dataclass(frozen=True)
class Target:
    """Those of a backend's `Abilities` that change what it is sent. Devices that agree on them share it."""

    graph: str = ONNX
    opset: int | None = DEFAULT_OPSET
    lowers_to: int | None = None
    misread_in_fp16: Sequence[str] = ()
    rounds_itself: bool = False
    rewrites: Sequence[str] = ()
    quantized_as: QuantizedAs = "flags"
    weight_bits: int = 8
    quantizes_dynamically: bool = False
    computes_in_uint8: bool = False
    unsigned_weights: bool = False

    @classmethod
    def of(cls, abilities: object) -> Self:
        return cls(**{field.name: getattr(abilities, field.name) for field in fields(cls)})

    @property
    def unquantized(self) -> Self:
        """A copy with the defaults for the fields that matter only for quantised graphs."""
        return replace(
            self,
            quantized_as="flags",
            weight_bits=8,
            quantizes_dynamically=False,
            computes_in_uint8=False,
            unsigned_weights=False,
        )


def in_floats(
    graph: Graph, options: BuildOptions, target: Target, kept: Collection[str], is_stored: bool
) -> Graph:
    """Returns the graph in a floating-point precision. `is_stored` says that it has its own already."""
    if is_stored:
        return with_kernel_shapes(at_precision(graph, "fp32", rewrites=options.rewrites_beside(())))
    precision = "fp32" if target.rounds_itself else options.precision
    return at_precision(
        graph, precision, kept, target.misread_in_fp16, options.rewrites_beside(target.rewrites)
    )


def as_sent(graph: Graph, options: BuildOptions, target: Target) -> Graph:
    """The opset is lowered last, so that the passes and the reference see the graph as it came."""
    return nearest_to(with_port_types(graph, options.chosen), target.lowers_to)


def packed(graph: Graph, target: Target) -> Graph:
    """Returns a quantised graph with its weights as integers, for a CPU's kernels."""
    graph = with_packed_weights(graph)
    if target.unsigned_weights:
        graph = with_unsigned_weights(graph)
    if target.quantizes_dynamically:
        graph = with_integer_products(graph)
    return graph
