"""Passes buffers to TensorRT by name, as from 8.5."""

from typing import Any, Dict, Tuple

import tensorrt as trt

from bench.agent.backends.tensorrt_calls import sizes_of

from .settings import HAS_LAYOUTS, HAS_PROFILES, PROFILE


def numpy_type(dtype: Any) -> str:
    """trt.nptype fails with a recent numpy, up to TensorRT 8.5. numpy has no bf16, so that is only bits."""
    name = str(dtype).split(".")[-1].lower()
    return {"float": "float32", "half": "float16", "bf16": "uint16"}.get(name, name)


class Context:
    """Runs an engine on named tensors."""

    def __init__(self, engine: Any, gpu: Any) -> None:
        self.engine, self.gpu, self.context = engine, gpu, engine.create_execution_context()
        if HAS_PROFILES:
            self.context.set_optimization_profile_async(PROFILE, gpu.stream)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        # TensorRT calls these for an output whose size depends on the data, such as the boxes after NMS.
        found: Dict[str, Any] = {}
        methods = {
            "reallocate_output": lambda _, name, memory, size, alignment: gpu.address(name, size),
            "notify_shape": lambda _, name, shape: found.update({name: sizes_of(shape)}),
        }
        self.found, self.allocator = found, type("Allocator", (trt.IOutputAllocator,), methods)()

    def dtype(self, name: str) -> str:
        return numpy_type(self.engine.get_tensor_dtype(name))

    if HAS_LAYOUTS:

        def layout(self, name: str) -> str:
            return str(self.engine.get_tensor_format(name)).split(".")[-1].lower()

    def shape(self, name: str) -> Tuple[int, ...]:
        return sizes_of(self.context.get_tensor_shape(name))

    def final_shape(self, name: str) -> Tuple[int, ...]:
        return self.found[name] if name in self.found else self.shape(name)

    def set_shape(self, name: str, shape: Tuple[int, ...]) -> None:
        is_open = -1 in sizes_of(self.engine.get_tensor_shape(name))
        if HAS_PROFILES:
            is_open = True
        if is_open and not self.context.set_input_shape(name, shape):
            raise ValueError(f'the engine does not take "{name}" of {shape}')

    def execute(self, addresses: Dict[str, int]) -> None:
        for name in self.inputs + self.outputs:
            if name in addresses:
                self.context.set_tensor_address(name, addresses[name])
            else:
                self.context.set_output_allocator(name, self.allocator)
        if not self.context.execute_async_v3(self.gpu.stream):
            raise RuntimeError("TensorRT could not run the engine")
        self.gpu.wait()
