"""Rules for layers that combine blobs element by element, or reduce them to sums."""

import math
from functools import reduce

from bench.core.errors import spell_shape
from bench.core.graph import Shape
from bench.frontends.caffe.scope import MANY, Role, Rule, Scope, Tensor
from bench.frontends.caffe.text import NetError

_ELTWISE_OPS = {"PROD": "Mul", "SUM": "Add", "MAX": "Max"}


def eltwise_operation(scope: Scope) -> str:
    return scope.options.choice("operation", tuple(_ELTWISE_OPS), "SUM")


def _require_alike(scope: Scope, first: int = 0) -> None:
    for index in range(first, len(scope.bottoms)):
        if scope.bottoms[index].shape != scope.bottoms[first].shape:
            raise NetError(
                f"{scope.describe(first)} and {scope.describe(index)}, but they must be alike. "
                "Check the input size and the layers before it."
            )


def _is_a_product(scope: Scope) -> bool:
    """Only PROD can run in place, because SUM and MAX clear the top before they read the bottoms."""
    return eltwise_operation(scope) == "PROD"


@Rule("Eltwise", "eltwise_param", "operation coeff", bottoms=(2, MANY), in_place=_is_a_product)
def eltwise(scope: Scope) -> Tensor:
    _require_alike(scope)
    operation, coefficients, terms = eltwise_operation(scope), scope.options.numbers("coeff"), scope.bottoms
    if coefficients and (len(coefficients) != len(terms) or operation == "PROD"):
        raise scope.options.error("coeff is for SUM, and is given once for each bottom.")
    if coefficients and operation == "SUM":
        terms = [scope.affine(term, factor) for term, factor in zip(terms, coefficients, strict=True)]
    return reduce(lambda left, right: scope.op(_ELTWISE_OPS[operation], left, right), terms)


def _operand_shapes(scope: Scope) -> tuple[Shape, Shape]:
    """Returns the shape of a scale or bias as Caffe stores it, and the shape that broadcasts it."""
    shape = scope.x.shape
    if len(scope.bottoms) == 2:
        own = scope.bottoms[1].shape
        axis = scope.axis(1) if own else 0
        if own != shape[axis : axis + len(own)]:
            raise NetError(f"{scope.describe(1)}, but from axis {axis} on {scope.describe()}. Check axis.")
    else:
        axis, axes = scope.axis(1), scope.options.integer("num_axes", 1, minimum=-1)
        if axis + axes > len(shape):
            raise scope.options.error(f"axis {axis} and num_axes {axes} pass the end, as {scope.describe()}.")
        own = shape[axis:] if axes == -1 else shape[axis : axis + axes]
    return own, (1,) * axis + own + (1,) * (len(shape) - axis - len(own))


@Rule("Scale", "scale_param", "axis num_axes bias_term", bottoms=(1, 2), in_place=True)
@Rule("Bias", "bias_param", "axis num_axes", bottoms=(1, 2), in_place=True)
def scale_or_bias(scope: Scope) -> Tensor:
    kind, role = ("Mul", Role.GAIN) if scope.layer.type == "Scale" else ("Add", Role.SHIFT)
    own, broadcast = _operand_shapes(scope)
    if len(scope.bottoms) == 2:
        y = scope.op(kind, scope.x, scope.reshape(scope.bottoms[1], broadcast))
    else:
        y = scope.op(kind, scope.x, scope.learned(own, role, view=broadcast))
    if not scope.options.flag("bias_term", False):
        return y
    return scope.op("Add", y, scope.learned(own, Role.SHIFT, view=broadcast))


@Rule("Axpy", bottoms=(3, 3))
def axpy(scope: Scope) -> Tensor:
    """Converts SENet's Axpy layer, which computes a * x + y with one factor a for each channel."""
    _require_alike(scope, first=1)
    factors, x, y = scope.bottoms
    broadcast = x.shape[:2] + (1,) * (len(x.shape) - 2)
    if factors.shape not in (broadcast, x.shape[:2]):
        raise NetError(
            f"{scope.describe()}, but must be {spell_shape(broadcast)}. Check the order of its bottoms."
        )
    return scope.op("Add", scope.op("Mul", x, scope.reshape(factors, broadcast)), y)


@Rule("Reduction", "reduction_param", "operation axis coeff")
def reduction(scope: Scope) -> Tensor:
    operation = scope.options.choice("operation", ("SUM", "ASUM", "SUMSQ", "MEAN"), "SUM", first=1)
    axis, factor, x = scope.axis(0), scope.options.number("coeff", 1), scope.x
    if operation == "ASUM":
        x = scope.op("Abs", x)
    elif operation == "SUMSQ":
        x = scope.power(x, 2)
    elif operation == "MEAN":
        factor /= math.prod(x.shape[axis:])
    return scope.affine(scope.reduce("ReduceSum", x, range(axis, len(x.shape)), keep=False), factor)
