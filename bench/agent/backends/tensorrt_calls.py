"""Wraps TensorRT's two APIs for passing buffers: by position (up to 8.6) and by name (from 8.5)."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from ..errors import Failure

# trt.nptype uses an alias that numpy has dropped, up to TensorRT 8.5.
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


class Port(NamedTuple):
    name: str
    is_input: bool
    shape: Tuple[int, ...]
    dtype: str
    layout: str = "linear"

    @property
    def varies(self) -> bool:
        """Whether the tensor's size depends on the data."""
        return any(size < 0 for size in self.shape)


def _port(name: str, is_input: bool, shape: Sequence[int], dtype: Any, layout: Any) -> Port:
    sizes, kind = tuple(shape[axis] for axis in range(len(shape))), str(dtype).split(".")[-1]
    if kind not in _DTYPES:
        raise Failure('"{}" is of the type {}. Build the engine with fp32 or fp16 for it.'.format(name, kind))
    return Port(name, is_input, sizes, _DTYPES[kind], str(layout).split(".")[-1].lower())


class Calls:
    name = ""

    def __init__(self, trt: Any) -> None:
        self.trt = trt

    def ports(self, engine: Any, context: Any = None) -> List[Port]:
        """Returns the inputs and outputs. With `context`, they have the sizes that `set_shape` gave it."""
        raise NotImplementedError

    def set_shape(self, context: Any, place: int, name: str, shape: Sequence[int]) -> bool:
        """Sets the shape of an input whose sizes are open. Returns whether the engine allows that shape."""
        raise NotImplementedError

    def bind(self, context: Any, addresses: Dict[str, int], stream: int) -> Callable[[], bool]:
        """Returns a function that enqueues one inference. `addresses` must be in the order of the ports."""
        raise NotImplementedError


class Bindings(Calls):
    name = "bindings"

    def ports(self, engine: Any, context: Any = None) -> List[Port]:
        readers = (
            engine.get_binding_name,
            engine.binding_is_input,
            (context or engine).get_binding_shape,
            engine.get_binding_dtype,
            engine.get_binding_format,
        )
        ports = [_port(*(read(index) for read in readers)) for index in range(engine.num_bindings)]
        if any(port.varies and port.is_input for port in ports):
            return ports
        for port in ports:
            if port.varies:
                raise Failure(
                    'the size of "{}" depends on the data, which needs the named tensors of TensorRT 8.5. '
                    "Stop the net before it with --output.".format(port.name)
                )
        return ports

    def set_shape(self, context: Any, place: int, name: str, shape: Sequence[int]) -> bool:
        return bool(context.set_binding_shape(place, shape))

    def bind(self, context: Any, addresses: Dict[str, int], stream: int) -> Callable[[], bool]:
        in_order = list(addresses.values())
        return lambda: context.execute_async_v2(in_order, stream)


class NamedTensors(Calls):
    name = "tensors"

    def ports(self, engine: Any, context: Any = None) -> List[Port]:
        return [
            _port(
                name,
                engine.get_tensor_mode(name) == self.trt.TensorIOMode.INPUT,
                (context or engine).get_tensor_shape(name),
                engine.get_tensor_dtype(name),
                engine.get_tensor_format(name),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        ]

    def set_shape(self, context: Any, place: int, name: str, shape: Sequence[int]) -> bool:
        return bool(context.set_input_shape(name, shape))

    def bind(self, context: Any, addresses: Dict[str, int], stream: int) -> Callable[[], bool]:
        for name, address in addresses.items():
            context.set_tensor_address(name, address)
        return lambda: context.execute_async_v3(stream)


def choose_calls(trt: Any, wanted: Optional[str]) -> Calls:
    for calls, method in ((NamedTensors, "execute_async_v3"), (Bindings, "execute_async_v2")):
        if wanted in (None, calls.name) and hasattr(trt.IExecutionContext, method):
            return calls(trt)
    raise Failure(
        'TensorRT {} has no "{}" API. Remove tensorrt_api from devices.toml.'.format(trt.__version__, wanted)
    )
