"""Rules for the BatchNorm, LRN and MVN layers, and SSD's Normalize layer."""

import math

from bench.core.graph import Array, Shape
from bench.core.notices import Warn
from bench.frontends.caffe.rules.activation import runs_as_in_training
from bench.frontends.caffe.scope import Role, Rule, Scope, Tensor


def uses_stored_statistics(scope: Scope) -> bool:
    return scope.options.flag("use_global_stats", not runs_as_in_training(scope))


@Rule("BatchNorm", "batch_norm_param", "use_global_stats eps", in_place=True)
def batch_norm(scope: Scope) -> Tensor:
    x, eps = scope.x, scope.options.number("eps", 1e-5)
    channels = (x.shape[scope.axis(1)],)
    mean_sum = scope.parameter(channels, Role.SHIFT)
    variance_sum = scope.parameter(channels, Role.VARIANCE_SUM)
    count = scope.parameter((1,), Role.SUM_COUNT)

    if not uses_stored_statistics(scope):
        scope.warnings.append(Warn.BATCH_STATISTICS())
        axes = [0, *range(2, len(x.shape))]
        centred = scope.op("Sub", x, scope.reduce("ReduceMean", x, axes))
        variance = scope.reduce("ReduceMean", scope.power(centred, 2), axes)
        return scope.op("Div", centred, scope.op("Sqrt", scope.affine(variance, shift=eps)))

    def averaged(total: Array, count: Array) -> Array:
        return total * (1 / count.item() if count.item() else 0)

    statistics = [scope.computed(channels, averaged, total, count) for total in (mean_sum, variance_sum)]
    unit, zero = scope.filled(channels, 1), scope.filled(channels, 0)
    return scope.op("BatchNormalization", x, unit, zero, *statistics, epsilon=eps)


@Rule("LRN", "lrn_param", "local_size alpha beta k norm_region")
def local_response(scope: Scope) -> Tensor:
    scope.require_axes(4)
    options, x = scope.options, scope.x
    size = options.integer("local_size", 5, minimum=1)
    alpha, beta, k = options.number("alpha", 1.0), options.number("beta", 0.75), options.number("k", 1.0)
    if size % 2 == 0:
        raise options.error(f"local_size is {size}, but must be odd.")

    def mean_square(view: Shape, kernel: Shape) -> Tensor:
        squares = scope.reshape(scope.power(x, 2), view)
        pads = [side // 2 for side in kernel] * 2
        means = scope.op("AveragePool", squares, kernel_shape=kernel, pads=pads, count_include_pad=1)
        return scope.reshape(means, x.shape)

    if options.choice("norm_region", ("ACROSS_CHANNELS", "WITHIN_CHANNEL"), "") == "WITHIN_CHANNEL":
        energy, k = mean_square(x.shape, (size, size)), 1.0  # Caffe ignores k in this mode
    elif size <= 15 and alpha > 0 and 0.01 <= beta <= 1e5 and 1e-5 <= k <= 1e10:  # TensorRT's LRN limits
        return scope.op("LRN", x, size=size, alpha=alpha, beta=beta, bias=k)
    else:
        energy = mean_square((x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])), (size, 1))
    return scope.op("Mul", x, scope.power(scope.affine(energy, alpha, k), -beta))


@Rule("MVN", "mvn_param", "normalize_variance across_channels eps", in_place=True)
def mean_variance(scope: Scope) -> Tensor:
    if len(scope.x.shape) > 4:
        scope.require_axes(4)
    x = scope.reshape(scope.x, (*scope.x.shape, 1, 1, 1, 1)[:4])
    axes = (1, 2, 3) if scope.options.flag("across_channels", False) else (2, 3)
    centred = scope.op("Sub", x, scope.reduce("ReduceMean", x, axes))
    if not scope.options.flag("normalize_variance", True):
        return centred
    deviation = scope.op("Sqrt", scope.reduce("ReduceMean", scope.power(centred, 2), axes))
    return scope.op("Div", centred, scope.affine(deviation, shift=scope.options.number("eps", 1e-9)))


@Rule("Normalize", "norm_param", "across_spatial channel_shared eps", in_place=True)
def normalize(scope: Scope) -> Tensor:
    scope.axis(1)  # refuses a blob without channels
    x = scope.x
    axes = range(1, len(x.shape) if scope.options.flag("across_spatial", True) else 2)
    energy = scope.reduce("ReduceSum", scope.power(x, 2), axes)
    length = scope.op("Sqrt", scope.affine(energy, shift=scope.options.number("eps", 1e-10)))
    unit = scope.op("Div", x, length)
    return scope.op("Mul", unit, scope.per_channel(scope.options.flag("channel_shared", True), Role.GAIN))
