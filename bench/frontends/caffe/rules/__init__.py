"""The conversion rule for each Caffe layer type.

A rule works out the layer's shapes and learned blobs as Caffe does, and emits its ONNX nodes.
"""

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
