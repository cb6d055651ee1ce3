"""Rules for activations and other layers that transform each value independently."""

import math

from onnx import TensorProto

from bench.frontends.caffe.scope import Role, Rule, Scope, Tensor
from bench.frontends.caffe.text import NetError

_SAME_IN_ONNX = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "AbsVal": "Abs"}


@Rule("Sigmoid", "sigmoid_param", in_place=True)
@Rule("TanH", "tanh_param", in_place=True)
@Rule("AbsVal", in_place=True)
def plain(scope: Scope) -> Tensor:
    return scope.op(_SAME_IN_ONNX[scope.layer.type], scope.x)


@Rule("ReLU", "relu_param", "negative_slope", in_place=True)
def relu(scope: Scope) -> Tensor:
    slope = scope.options.number("negative_slope", 0)
    return scope.op("LeakyRelu", scope.x, alpha=slope) if slope else scope.op("Relu", scope.x)


@Rule("PReLU", "prelu_param", "channel_shared", in_place=True)
def prelu(scope: Scope) -> Tensor:
    slopes = scope.per_channel(scope.options.flag("channel_shared", False), Role.SLOPE)
    return scope.op("PRelu", scope.x, slopes)


@Rule("ELU", "elu_param", "alpha", in_place=True)
def elu(scope: Scope) -> Tensor:
    return scope.op("Elu", scope.x, alpha=scope.options.number("alpha", 1.0))


def clip_range(scope: Scope) -> tuple[float, float]:
    if scope.layer.type == "ReLU6":
        if scope.layer.settings.block("relu_param").number("negative_slope", 0):
            raise NetError("forks differ on ReLU6 with a negative_slope. Remove it.")
        return 0.0, 6.0
    low, high = scope.options.number("min"), scope.options.number("max")
    return low, max(low, high)


@Rule("Clip", "clip_param", "min max", in_place=True)
@Rule("ReLU6", "relu6_param", in_place=True)
def clip(scope: Scope) -> Tensor:
    return scope.op("Clip", scope.x, *map(scope.scalar, clip_range(scope)))


@Rule("Swish", "swish_param", "beta", in_place=True)
def swish(scope: Scope) -> Tensor:
    gate = scope.op("Sigmoid", scope.affine(scope.x, scope.options.number("beta", 1)))
    return scope.op("Mul", scope.x, gate)


@Rule("BNLL", in_place=True)
def softplus(scope: Scope) -> Tensor:
    # Softplus overflows for large values in some runtimes, so compute relu(x) + softplus(-|x|) instead.
    remainder = scope.op("Softplus", scope.op("Neg", scope.op("Abs", scope.x)))
    return scope.op("Add", scope.op("Relu", scope.x), remainder)


@Rule("Threshold", "threshold_param", "threshold", in_place=True)
def threshold(scope: Scope) -> Tensor:
    above = scope.op("Greater", scope.x, scope.scalar(scope.options.number("threshold", 0)))
    return scope.op("Cast", above, to=TensorProto.FLOAT)


def _scaled_and_shifted(scope: Scope) -> Tensor:
    return scope.affine(scope.x, scope.options.number("scale", 1), scope.options.number("shift", 0))


def _log_of_base(scope: Scope) -> float:
    base = scope.options.number("base", -1)
    if base != -1 and not base > 0:
        raise scope.options.error(f"base is {base:g}. Use a positive one, or -1 for e.")
    return 1.0 if base == -1 else math.log(base)


@Rule("Power", "power_param", "power scale shift", in_place=True)
def power(scope: Scope) -> Tensor:
    exponent = scope.options.number("power", 1)
    return scope.power(_scaled_and_shifted(scope), exponent) if exponent else scope.affine(scope.x, 0, 1)


@Rule("Exp", "exp_param", "base scale shift", in_place=True)
def exp(scope: Scope) -> Tensor:
    return scope.op("Exp", scope.affine(_scaled_and_shifted(scope), _log_of_base(scope)))


@Rule("Log", "log_param", "base scale shift", in_place=True)
def log(scope: Scope) -> Tensor:
    log_of_base = _log_of_base(scope)
    if not log_of_base:
        raise scope.options.error("there is no logarithm to base 1. Use another base.")
    return scope.affine(scope.op("Log", _scaled_and_shifted(scope)), 1 / log_of_base)


def runs_as_in_training(scope: Scope) -> bool:
    """Returns whether the layer sets `phase: TRAIN`, which overrides the network's phase."""
    return scope.layer.settings.choice("phase", ("TRAIN", "TEST"), "TEST") == "TRAIN"


@Rule("Dropout", "dropout_param", in_place=True)
def dropout(scope: Scope) -> Tensor:
    if runs_as_in_training(scope):
        raise NetError("phase: TRAIN makes it drop values at random, so nothing can be checked. Remove that.")
    return scope.x
