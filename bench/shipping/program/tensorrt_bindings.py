"""Passes buffers to TensorRT by position, as up to 8.6."""

from typing import Any, Dict, Tuple

from bench.agent.backends.tensorrt_calls import sizes_of

from .settings import HAS_IMPLICIT_BATCH, HAS_LAYOUTS, HAS_PROFILES, OUTPUTS, PROFILE, ROWS
from .tensorrt_tensors import numpy_type


class Context:
    """Runs an engine on numbered bindings."""

    def __init__(self, engine: Any, gpu: Any) -> None:
        self.engine, self.gpu, self.context = engine, gpu, engine.create_execution_context()
        if HAS_PROFILES:
            # Each profile has bindings of its own.
            self.context.active_optimization_profile = PROFILE
            count = engine.num_bindings // engine.num_optimization_profiles
            self.places = {engine.get_binding_name(own): PROFILE * count + own for own in range(count)}
        else:
            self.places = {engine.get_binding_name(place): place for place in range(engine.num_bindings)}
        self.inputs = [name for name, place in self.places.items() if engine.binding_is_input(place)]
        self.outputs = [name for name in self.places if name not in self.inputs]

    def dtype(self, name: str) -> str:
        return numpy_type(self.engine.get_binding_dtype(self.places[name]))

    if HAS_LAYOUTS:

        def layout(self, name: str) -> str:
            return str(self.engine.get_binding_format(self.places[name])).split(".")[-1].lower()

    def shape(self, name: str) -> Tuple[int, ...]:
        if HAS_IMPLICIT_BATCH:
            # Such an engine leaves the batch out of its shapes, and gives 1000 scores as 1000x1x1.
            return tuple(
                OUTPUTS.get(name) or (ROWS, *sizes_of(self.engine.get_binding_shape(self.places[name])))
            )
        else:  # noqa: RET505
            return sizes_of(self.context.get_binding_shape(self.places[name]))

    final_shape = shape

    def set_shape(self, name: str, shape: Tuple[int, ...]) -> None:
        is_open = -1 in sizes_of(self.engine.get_binding_shape(self.places[name]))
        if HAS_PROFILES:
            is_open = True
        if is_open and not self.context.set_binding_shape(self.places[name], shape):
            raise ValueError(f'the engine does not take "{name}" of {shape}')

    def execute(self, addresses: Dict[str, int]) -> None:
        bindings = [0] * self.engine.num_bindings
        for name, place in self.places.items():
            bindings[place] = addresses[name]
        if HAS_IMPLICIT_BATCH:
            has_run = self.context.execute_async(ROWS, bindings, self.gpu.stream)
        else:
            has_run = self.context.execute_async_v2(bindings, self.gpu.stream)
        if not has_run:
            raise RuntimeError("TensorRT could not run the engine")
        self.gpu.wait()
