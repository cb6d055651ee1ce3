"""Builds engines as other tools do, with TensorRT alone. It runs in the GPU's Python, beside the nets."""

import sys
from pathlib import Path

import tensorrt as trt

LOGGER = trt.Logger(trt.Logger.WARNING)
BUILDER = trt.Builder(LOGGER)


def build(name, network, profiles=(), flag=None):
    config = BUILDER.create_builder_config()
    config.builder_optimization_level = 0
    config.clear_flag(trt.BuilderFlag.TF32)
    if flag is not None:
        config.set_flag(flag)
    for batches in profiles:
        profile = BUILDER.create_optimization_profile()
        profile.set_shape("x", *[(batch, 3, 8, 8) for batch in batches])
        config.add_optimization_profile(profile)
    plan = BUILDER.build_serialized_network(network, config)
    if plan is None:
        print(name, "was not built", file=sys.stderr)
    else:
        Path(name + ".engine").write_bytes(plan)


def from_onnx(name, profiles, flag=None):
    network = BUILDER.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, LOGGER)
    assert parser.parse_from_file("net.onnx"), parser.get_error(0)
    build(name, network, profiles, flag)


def from_caffe(name):
    network, parser = BUILDER.create_network(0), trt.CaffeParser()
    blobs = parser.parse("net.prototxt", "net.caffemodel", network, trt.float32)
    network.mark_output(blobs.find("prob"))
    BUILDER.max_batch_size = 4
    build(name, network)


if __name__ == "__main__":
    from_onnx("open", [(1, 2, 4)])
    from_onnx("pinned", [(2, 2, 2)])
    from_onnx("profiles", [(1, 1, 1), (2, 4, 4), (8, 8, 8)])
    from_onnx("half", [(1, 4, 4)], trt.BuilderFlag.FP16)
    from_onnx("compatible", [(1, 2, 4)], trt.BuilderFlag.VERSION_COMPATIBLE)
    if hasattr(trt, "CaffeParser"):
        from_caffe("implicit")
