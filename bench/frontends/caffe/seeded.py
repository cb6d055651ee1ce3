"""Generates seeded weights that keep activations near unit magnitude in a network of any depth.

An estimate of the mean and variance is propagated through the network, and each learned layer is scaled to
normalise its input. Packages store outputs recorded from these weights, so the rules must not change.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bench.core.graph import Array
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.rules.arithmetic import eltwise_operation
from bench.frontends.caffe.rules.pooling import POOLING_TYPES, read_pooling
from bench.frontends.caffe.scope import Parameter, Role, Scope, Values
from bench.inputs.seeding import uniform

# The centre and half-width of each role's values. BatchNorm's sums use a count of 2, so that forgetting to
# divide by the count changes the outputs.
_RANGES = {
    Role.SHIFT: (0.0, 0.1),
    Role.GAIN: (1.0, 0.25),
    Role.SLOPE: (0.25, 0.15),
    Role.TABLE: (0.0, 1.75),
    Role.VARIANCE_SUM: (2.0, 0.5),
    Role.SUM_COUNT: (2.0, 0.0),
}


class _Moments(NamedTuple):
    mean: float
    variance: float


_UNIT = _Moments(0.0, 1.0)


def seeded_weights(conversion: Conversion) -> Values:
    moments = dict.fromkeys(conversion.inputs, _UNIT)
    values: dict[str, Array] = {}
    for step in conversion.steps:
        incoming = [moments[blob] for blob in step.layer.bottoms] or [_UNIT]
        for parameter in step.parameters:
            if parameter.key not in values:
                values[parameter.key] = _draw(parameter, incoming[0])
        if any(parameter.role is Role.WEIGHT for parameter in step.parameters):
            outgoing = _UNIT
        elif step.layer.type in _EFFECTS:
            outgoing = _EFFECTS[step.layer.type](step, incoming)
        else:
            outgoing = incoming[0]
        moments.update(dict.fromkeys(step.layer.tops, outgoing))
    return values


def _draw(parameter: Parameter, incoming: _Moments) -> Array:
    if parameter.role is Role.WEIGHT:
        power = min(max(incoming.mean**2 + incoming.variance, 1e-8), 1e8)
        # Round to three digits, so that tiny differences between maths libraries cannot change the weights.
        centre, reach = 0.0, float(f"{math.sqrt(3 / (parameter.fan_in * power)):.3g}")
    else:
        centre, reach = _RANGES[parameter.role]
    values = uniform(parameter.key, parameter.shape, reach)
    return np.asarray(values + np.float32(centre)) if centre else values


def _rectified(step: Scope, incoming: list[_Moments]) -> _Moments:
    mean, variance = incoming[0]
    deviation = math.sqrt(max(variance, 1e-16))
    share, density = NormalDist().cdf(mean / deviation), NormalDist().pdf(mean / deviation)
    new_mean = mean * share + deviation * density
    return _Moments(new_mean, (mean**2 + variance) * share + mean * deviation * density - new_mean**2)


def _pooled(step: Scope, incoming: list[_Moments]) -> _Moments:
    """Estimates the mean and variance after pooling.

    The variance falls little, because much of it is between channels, which pooling does not mix.
    """
    pooling, (mean, variance) = read_pooling(step), incoming[0]
    if pooling.method != "MAX":
        return _Moments(mean, variance * 0.7)
    return _Moments(mean + 0.3 * math.sqrt(max(variance, 0) * math.log(math.prod(pooling.kernel))), variance)


def _combined(step: Scope, incoming: list[_Moments]) -> _Moments:
    if eltwise_operation(step) != "SUM":
        return incoming[0]
    return _Moments(sum(m.mean for m in incoming), sum(m.variance for m in incoming))


def _mixed(step: Scope, incoming: list[_Moments]) -> _Moments:
    return _Moments(*(sum(column) / len(incoming) for column in zip(*incoming, strict=True)))


_EFFECTS: dict[str, Callable[[Scope, list[_Moments]], _Moments]] = {
    **dict.fromkeys(("ReLU", "ReLU6", "PReLU", "ELU", "Swish"), _rectified),
    **dict.fromkeys(POOLING_TYPES, _pooled),
    "Eltwise": _combined,
    "Concat": _mixed,
    "Axpy": lambda step, incoming: _Moments(
        incoming[2].mean, incoming[2].variance + incoming[1].variance / 4
    ),
}
