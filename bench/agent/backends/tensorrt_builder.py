"""Builds an engine from ONNX on any TensorRT from 7.1 on, and on TensorRT-RTX."""

import os
import re
from typing import Any, List, Optional, Tuple, Union

from ..errors import Failure
from ..wire import Fields
from .tensorrt_settings import limit_workspace

BUILDER_LEVELS = {"quick": 0, "default": 3, "max": 5}
# The builder flags for each precision, in releases that are not strongly typed. With INT8 or fp8, the layers
# that are not quantised run in fp16.
_FLAGS = {"fp16": ["FP16"], "bf16": ["BF16"], "int8": ["INT8", "FP16"], "fp8": ["FP8", "FP16"]}
# Before these releases, the ONNX parser reads Clip's bounds and Pad's value as if they were fp32, and
# combines the fp16 weights of BatchNormalization and MatMul with fp32 constants of its own.
_FP16_MENDED_IN = {"Clip": (8, 5), "Pad": (8, 4), "BatchNormalization": (8, 5), "MatMul": (8, 0)}
# The newest opset that is safe before each release. 8.4 and 8.5 read opset 17 but lack LayerNormalization.
_OPSETS_BEFORE = (((7, 2), 11), ((8, 6), 13), ((10, 0), 17), ((11, 0), 20))
_NO_IMPORTER = "(?i)plugin (was )?not found|No importer registered"
_PLUGIN_ADVICE = (
    " This TensorRT has no such operator. Export the net at an older opset that does without it, "
    "stop the net before it with --output, or load its plugin with --option plugins=FILE.so."
)


def is_before(trt: Any, major: int, minor: int = 0) -> bool:
    """Returns whether this TensorRT is older than the given release.

    TensorRT-RTX has its own version numbers, and is newer than any release that callers ask about.
    """
    release = tuple(map(int, trt.__version__.split(".")[:2]))
    return trt.__name__ != "tensorrt_rtx" and release < (major, minor)


def newest_opset(trt: Any) -> Optional[int]:
    return next((opset for release, opset in _OPSETS_BEFORE if is_before(trt, *release)), None)


def misread_in_fp16(trt: Any) -> Tuple[str, ...]:
    """Returns the operators whose fp16 constants this release's ONNX parser gets wrong."""
    return tuple(operator for operator, release in _FP16_MENDED_IN.items() if is_before(trt, *release))


def is_strongly_typed(trt: Any) -> bool:
    return not hasattr(trt.BuilderFlag, "FP16")


def has_builder_levels(trt: Any) -> bool:
    return hasattr(trt.IBuilderConfig, "builder_optimization_level")


def has_inspector(trt: Any) -> bool:
    return hasattr(trt, "LayerInformationFormat")  # from 8.2


def parse(
    trt: Any, logger: Any, builder: Any, model: Union[bytes, str], has_external_data: bool = False
) -> Tuple[Any, Any]:
    """Returns the parsed network and the parser, which owns its weights. `model` is a graph or its path."""
    explicit_batch = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
    flags = 0 if explicit_batch is None or is_strongly_typed(trt) else 1 << int(explicit_batch)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, logger)
    with logger.listening():
        if isinstance(model, bytes):
            is_read = parser.parse(model)
        # Parsing from the file saves a copy in memory. Before TensorRT 10 it costs an extra copy instead,
        # because the parser reads the file twice and keeps both.
        elif has_external_data or not is_before(trt, 10):
            is_read = parser.parse_from_file(os.fsencode(model))
        else:
            with open(model, "rb") as file:
                is_read = parser.parse(file.read())
    if not is_read:
        errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        said = " ".join(errors[:3] or logger.errors[-3:])
        # TensorRT assumes that any operator that it does not know is a plugin.
        advice = _PLUGIN_ADVICE if re.search(_NO_IMPORTER, said) else ""
        raise Failure(f"TensorRT could not read the graph: {said}{advice}")
    return network, parser


def configure(trt: Any, builder: Any, precision: str, effort: str, workspace: int) -> Any:
    config = builder.create_builder_config()
    limit_workspace(trt, config, workspace)
    # TF32 is on by default, and would make an engine labelled fp32 multiply with 10-bit mantissas.
    if hasattr(trt.BuilderFlag, "TF32") and precision != "tf32":
        config.clear_flag(trt.BuilderFlag.TF32)
    if not is_strongly_typed(trt):
        for flag in _FLAGS.get(precision, []):
            config.set_flag(getattr(trt.BuilderFlag, flag))
    # Detailed layer information slows every launch, unless the context can turn it off (from 8.5).
    if has_inspector(trt) and not is_before(trt, 8, 5):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if has_builder_levels(trt):
        config.builder_optimization_level = BUILDER_LEVELS[effort]
    return config


def allow_varying_sizes(builder: Any, config: Any, network: Any, ranges: Fields) -> None:
    """Adds an optimisation profile for `ranges`. TensorRT 8.6 also needs one if a size depends on data."""
    kinds = (str(network.get_layer(index).type) for index in range(network.num_layers))
    if ranges or any(kind.endswith((".NMS", ".NON_ZERO")) for kind in kinds):
        profile = builder.create_optimization_profile()
        for name, (least, best, most) in ranges.items():
            if least != most:
                profile.set_shape(name, least, best, most)
        config.add_optimization_profile(profile)


def hold_precisions(trt: Any, config: Any, network: Any, in_fp32: List[str], in_fp16: List[str]) -> None:
    """Forces the layers that write these tensors to run in fp32, or in fp16.

    With the FP16 flag set, TensorRT otherwise treats the graph's types only as hints.
    """
    if not (in_fp32 or in_fp16) or is_strongly_typed(trt):
        return
    # OBEY_PRECISION_CONSTRAINTS exists from TensorRT 8.2.
    flags = trt.BuilderFlag
    has_newer = hasattr(flags, "OBEY_PRECISION_CONSTRAINTS")
    config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS if has_newer else flags.STRICT_TYPES)
    for layer in layers_writing(trt, network, in_fp16):
        if not str(layer.type).endswith(".CONSTANT"):
            layer.precision = trt.float16
    for layer in layers_writing(trt, network, in_fp32):
        layer.precision = trt.float32
        for place in range(layer.num_outputs):
            layer.set_output_type(place, trt.float32)


def layers_writing(trt: Any, network: Any, tensors: List[str]) -> List[Any]:
    """Returns the layers that compute in fp32, of those that the parser made from the nodes of `tensors`.

    The parser turns some nodes into several layers, and only the last layer's output keeps its name from the
    graph. The other outputs are called "(Unnamed Layer* 3) ..." or, from TensorRT 10, are named after their
    layer.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    named_by_parser = {layer.name + "_output" for layer in layers}
    wanted, found = set(tensors), []
    for layer in reversed(layers):
        outputs = [layer.get_output(place) for place in range(layer.num_outputs)]
        if any(tensor.name in wanted for tensor in outputs) and all(t.dtype == trt.float32 for t in outputs):
            found.append(layer)
            inputs = (layer.get_input(place) for place in range(layer.num_inputs))
            names = [tensor.name for tensor in inputs if tensor is not None]
            wanted.update(name for name in names if name.startswith("(Unnamed") or name in named_by_parser)
    # A shuffle computes nothing, and TensorRT 8.6 cannot build a deep decoder if their types are forced.
    return [layer for layer in found if not str(layer.type).endswith(".SHUFFLE")]


def place_on_dla(trt: Any, config: Any, network: Any, core: int) -> List[int]:
    """Targets a DLA core, with the GPU as the fallback for layers that the DLA cannot run.

    Returns the number of layers that the DLA can run, and the total number of layers.
    """
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    taken = sum(bool(config.can_run_on_DLA(network.get_layer(i))) for i in range(network.num_layers))
    if not taken:
        raise Failure("the DLA can run no layer of this net. Run it on the GPU.")
    return [taken, network.num_layers]


def attach_timing_cache(config: Any, stored: Optional[bytes]) -> Optional[Any]:
    """Attaches the stored timing cache, or an empty one if that fails, and returns the cache.

    The caller must keep the returned object alive until the build ends.
    """
    if not hasattr(config, "create_timing_cache"):
        return None
    for content in (stored or b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def build_plan(logger: Any, builder: Any, network: Any, config: Any) -> Any:
    with logger.listening():
        if hasattr(builder, "build_serialized_network"):
            plan = builder.build_serialized_network(network, config)
        else:
            engine = builder.build_engine(network, config)
            plan = None if engine is None else engine.serialize()
    if plan is None:
        raise logger.failure("build the engine")
    return memoryview(plan)
