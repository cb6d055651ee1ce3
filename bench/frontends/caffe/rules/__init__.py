"""The conversion rule for each Caffe layer type. Importing a module adds its rules to `RULES`.

A rule works out the layer's shapes and learned blobs as Caffe does, and emits its ONNX nodes.
"""

from bench.frontends.caffe.rules import (  # noqa: F401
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
from bench.frontends.caffe.scope import RULES as RULES
