"""Runs a shipped engine on TensorRT. `Gpu` and `Context` each have a second form, for older stacks."""

import ctypes
import os
from typing import Any, Dict, List

import numpy as np
import tensorrt as trt

from bench.agent.backends.tensorrt_layouts import packed, stored_shape, unpacked
from bench.agent.engine_files import ultralytics_header
from bench.agent.steps.items import Unreadable

from .cuda_bindings import Gpu
from .settings import (
    ENCODER,
    ENGINE,
    FOLDER,
    HAS_LAYOUTS,
    INPUT_SCALES,
    IS_FROM_ELSEWHERE,
    IS_ON_THE_DLA,
    PLUGINS,
    ROWS,
)
from .tensorrt_tensors import Context


def open_plan(name: str) -> Any:
    """Returns the engine, with the logger and the runtime, which must live as long as it does."""
    logger = trt.Logger(trt.Logger.ERROR)
    trt.init_libnvinfer_plugins(logger, "")
    if PLUGINS:
        for path in PLUGINS:
            ctypes.CDLL(os.path.abspath(os.path.expanduser(path)), ctypes.RTLD_GLOBAL)
    runtime, plan = trt.Runtime(logger), (FOLDER / name).read_bytes()
    if IS_ON_THE_DLA:
        runtime.DLA_core = 0
    if IS_FROM_ELSEWHERE:
        plan = plan[ultralytics_header(plan)[1] :]
        if hasattr(runtime, "engine_host_code_allowed"):  # a version-compatible plan holds its own runtime
            runtime.engine_host_code_allowed = True
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise RuntimeError(f"TensorRT {trt.__version__} refuses it")
    return engine, runtime, logger


def size_in_bytes(shape: Any, dtype: Any) -> int:
    return int(np.prod(shape)) * int(np.dtype(dtype).itemsize)


class Engine:
    def __init__(self) -> None:
        self.gpu = Gpu()
        self.plan = open_plan(ENGINE)
        self.context = Context(self.plan[0], self.gpu)

    def run(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        context, addresses = self.context, {}
        for name in context.inputs:
            values = inputs[name]
            context.set_shape(name, values.shape)
            if INPUT_SCALES:  # noqa: SIM102
                if name in INPUT_SCALES and values.dtype.kind == "f":
                    values = np.clip(np.rint(values / np.float32(INPUT_SCALES[name])), -128, 127)
            if HAS_LAYOUTS:
                values = packed(values, context.layout(name))
            addresses[name] = self.gpu.upload(name, values.astype(context.dtype(name), copy=False))
        for name in context.outputs:
            shape = context.shape(name)
            if min(shape, default=0) >= 0:  # or else its size depends on the data
                if HAS_LAYOUTS:
                    shape = stored_shape(shape, context.layout(name))
                addresses[name] = self.gpu.address(name, size_in_bytes(shape, context.dtype(name)))
        context.execute(addresses)
        return {name: self.output(name) for name in context.outputs}

    def output(self, name: str) -> Any:
        shape, dtype = self.context.final_shape(name), self.context.dtype(name)
        if HAS_LAYOUTS:
            layout = self.context.layout(name)
            values = unpacked(self.gpu.download(name, stored_shape(shape, layout), dtype), shape, layout)
        else:
            values = self.gpu.download(name, shape, dtype)
        return values.astype(np.float32) if dtype == "float16" else values


class Decoder:
    """Every size is fixed, so the tokens go in one by one, and every row of the batch has the same ones.

    An engine may not write over its inputs. So the cache has two copies, which the steps read in turn.
    """

    def __init__(self) -> None:
        self.gpu = Gpu()
        self.plans = [open_plan(ENGINE)]
        self.step = Context(self.plans[0][0], self.gpu)
        if ENCODER:
            self.plans.append(open_plan(ENCODER))
            self.encoder = Context(self.plans[1][0], self.gpu)

    def start(self, capacity: int, encoder_input: Any = None) -> None:
        for name in self.step.inputs:
            if name.startswith("past."):
                self.write(self.step, name, 0)
        if ENCODER:
            if "padding" in self.step.inputs:  # it hides the places that a shorter text leaves
                count, length = encoder_input.shape[1], self.encoder.shape("encoder_input")[1]
                if count > length:
                    raise Unreadable(f"it has {count} tokens, and the engine was built for {length}")
                self.write(self.step, "padding", np.where(np.arange(length) < count, 0, -3e4))
                encoder_input = np.pad(encoder_input, [(0, 0), (0, length - count)], "edge")
            self.write(self.encoder, "encoder_input", np.repeat(encoder_input, ROWS, axis=0))
            self.execute(self.encoder, 0)

    def feed(self, tokens: List[int], position: int) -> Any:
        """Runs tokens that have `position` others before them, and returns the logits of the last."""
        capacity = self.step.shape("past.0")[2]
        if position + len(tokens) > capacity:
            raise Unreadable(f"with its answer it passes the {capacity} tokens that the engine was built for")
        for place, token in enumerate(tokens, position):
            self.write(self.step, "input_ids", token)
            self.write(self.step, "position", place)
            self.execute(self.step, place % 2)
        logits = self.gpu.download("logits", self.step.shape("logits"), self.step.dtype("logits"))
        return logits[0].astype(np.float32)

    def write(self, context: Context, name: str, values: Any) -> None:
        self.gpu.upload(name, np.broadcast_to(values, context.shape(name)).astype(context.dtype(name)))

    def execute(self, context: Context, side: int) -> None:
        addresses = {}
        for name in context.inputs + context.outputs:
            buffer = name
            if side and "past." in name:
                buffer = name[len("next.") :] if name.startswith("next.") else "next." + name
            size = size_in_bytes(context.shape(name), context.dtype(name))
            addresses[name] = self.gpu.address(buffer, size)
        context.execute(addresses)
