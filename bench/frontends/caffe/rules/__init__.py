"""One rule for each layer type: its shapes and learned blobs by Caffe's rules, and its ONNX nodes."""

from bench.frontends.caffe.rules import (
    activation,
    arithmetic,
    classifier,
    convolution,
    normalization,
    pooling,
    recurrent,
    sampling,
    shaping,
)
from bench.frontends.caffe.rules.table import RULES

__all__ = [
    "RULES",
    "activation",
    "arithmetic",
    "classifier",
    "convolution",
    "normalization",
    "pooling",
    "recurrent",
    "sampling",
    "shaping",
]
