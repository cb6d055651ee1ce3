"""A small net with each structure that placement cares for, and the way to 8 bits."""

from bench.calibration.planning import plan_calibration
from bench.core.options import QuantizationOptions
from bench.precision import at_precision
from bench.precision.quantize import Scheme, quantized
from tests.support.helpers import data, layer

WITH_INT8 = "FAKE_CAPABILITY=8.7"  # the stand-in GPU is otherwise a TX2's, which has none


def conv(name, bottom, outputs=16, kernel=3, relu=False):
    options = f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2} }}"
    return layer("Convolution", options, bottom, name) + layer("ReLU", "", name, name, f"{name}/relu") * relu


BLOCKS = (
    data(1, 3, 16, 16)
    + conv("stem", "data", relu=True)
    + layer("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }", "stem", "pool")
    + conv("branch", "pool", relu=True)
    + conv("last", "branch")
    + layer("BatchNorm", "", "last", "last", "last/bn")
    + layer("Eltwise", "", "pool last", "sum")
    + layer("ReLU", "", "sum", "sum", "sum/relu")
    + conv("left", "sum", kernel=1, relu=True)
    + conv("right", "sum", relu=True)
    + layer("Concat", "", "left right", "both")
    + layer("Pooling", "pooling_param { pool: AVE kernel_size: 4 stride: 4 }", "both", "mean")
    + layer("InnerProduct", "inner_product_param { num_output: 40 }", "mean", "fc")
    + layer("Softmax", "", "fc", "prob")
)


def in_8_bits(workload, target="flags", precision="int8", skipped=(), batch=1, **more):
    scales = plan_calibration(workload, QuantizationOptions(method="max")).scales(
        precision, lambda done, total: None
    )
    graph = at_precision(workload.frontend.graph(batch, logits=True), precision)
    return quantized(graph, Scheme(precision, target, scales.ranges, frozenset(skipped), **more))
