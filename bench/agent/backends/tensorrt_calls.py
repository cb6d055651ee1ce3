"""Wraps TensorRT's two APIs for passing buffers: by position (up to 8.6) and by name (from 8.5)."""

from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from ..errors import Failure
from .tensorrt_layouts import LINEAR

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
    dtype: str  # numpy's name, or TensorRT's if numpy has no such type
    layout: str = LINEAR

    @property
    def varies(self) -> bool:
        """Whether the tensor's size depends on the data."""
        return any(size < 0 for size in self.shape)

    @property
    def size(self) -> int:
        """Its bytes, in the linear layout."""
        return int(np.prod(self.shape)) * (2 if self.dtype == "BF16" else np.dtype(self.dtype).itemsize)

    def require_numpy_type(self) -> None:
        if self.dtype not in _DTYPES.values():
            raise Failure(
                f'"{self.name}" is of the type {self.dtype}. Build the engine with fp32 or fp16 for it.'
            )


class SizeRange(NamedTuple):
    """The shapes that one optimisation profile allows for an input."""

    least: Tuple[int, ...]
    best: Tuple[int, ...]
    most: Tuple[int, ...]

    def holds(self, shape: Sequence[int]) -> bool:
        return all(low <= size <= high for low, size, high in zip(self.least, shape, self.most))


def sizes_of(dims: Sequence[int]) -> Tuple[int, ...]:
    return tuple(dims[axis] for axis in range(len(dims)))


def _port(name: str, is_input: bool, shape: Sequence[int], dtype: Any, layout: Any) -> Port:
    sizes, kind = sizes_of(shape), str(dtype).split(".")[-1]
    return Port(name, is_input, sizes, _DTYPES.get(kind, kind), str(layout).split(".")[-1].lower())


class Calls:
    name = ""

    def __init__(self, trt: Any, profile: int = 0, profiles: int = 1) -> None:
        """`profile` is the optimisation profile to use, of the `profiles` that the engine has."""
        self.trt, self.profile, self.profiles = trt, profile, profiles

    def select_profile(self, context: Any, stream: int) -> None:
        if not self.profile:
            return
        if hasattr(context, "set_optimization_profile_async"):
            context.set_optimization_profile_async(self.profile, stream)
        else:
            context.active_optimization_profile = self.profile

    def size_ranges(self, engine: Any) -> Dict[str, SizeRange]:
        """Returns the shapes that the profile allows, by the name of each input."""
        return {
            port.name: SizeRange._make(map(sizes_of, self._profile_shapes(engine, place, port.name)))
            for place, port in enumerate(self.ports(engine))
            if port.is_input
        }

    def ports(self, engine: Any, context: Any = None) -> List[Port]:
        """Returns the inputs and outputs. With `context`, they have the sizes that `set_shape` gave it."""
        raise NotImplementedError

    def set_shape(self, context: Any, place: int, name: str, shape: Sequence[int]) -> bool:
        """Sets the shape of an input whose sizes are open. Returns whether the engine allows that shape."""
        raise NotImplementedError

    def bind(self, context: Any, addresses: Dict[str, int], stream: int) -> Callable[[], bool]:
        """Returns a function that enqueues one inference. `addresses` must be in the order of the ports."""
        raise NotImplementedError

    def execute(self, context: Any, addresses: Dict[str, int]) -> bool:
        """Runs one inference and waits for it, which is the only way that every release can profile."""
        return bool(context.execute_v2(self._in_order(addresses)))

    def _in_order(self, addresses: Dict[str, int]) -> List[int]:
        """Returns the addresses by position. Before TensorRT 10, each profile has positions of its own."""
        if not hasattr(self.trt.IExecutionContext, "execute_async_v2"):
            return list(addresses.values())
        unused = [0] * len(addresses)
        return unused * self.profile + list(addresses.values()) + unused * (self.profiles - self.profile - 1)

    def _profile_shapes(self, engine: Any, place: int, name: str) -> Any:
        raise NotImplementedError


class Bindings(Calls):
    name = "bindings"

    def ports(self, engine: Any, context: Any = None) -> List[Port]:
        ports = []
        for place in range(engine.num_bindings // self.profiles):
            index = self._index(engine, place)
            ports.append(
                _port(
                    engine.get_binding_name(place),  # in later profiles, names end in " [profile 1]"
                    engine.binding_is_input(index),
                    (context or engine).get_binding_shape(index),
                    engine.get_binding_dtype(index),
                    engine.get_binding_format(index),
                )
            )
        varying = [port for port in ports if port.varies]
        if varying and not any(port.is_input for port in varying):
            raise Failure(
                f'the size of "{varying[0].name}" depends on the data, which needs the named tensors of '
                "TensorRT 8.5. Stop the net before it with --output."
            )
        return ports

    def set_shape(self, context: Any, place: int, name: str, shape: Sequence[int]) -> bool:
        return bool(context.set_binding_shape(self._index(context.engine, place), shape))

    def bind(self, context: Any, addresses: Dict[str, int], stream: int) -> Callable[[], bool]:
        in_order = self._in_order(addresses)
        return lambda: context.execute_async_v2(in_order, stream)

    def _profile_shapes(self, engine: Any, place: int, name: str) -> Any:
        return engine.get_profile_shape(self.profile, self._index(engine, place))

    def _index(self, engine: Any, place: int) -> int:
        return int(engine.num_bindings // self.profiles * self.profile + place)


class ImplicitBatch(Bindings):
    """Calls an engine whose shapes leave the batch out, such as one from TensorRT's Caffe or UFF parser."""

    def __init__(self, trt: Any, batch: int, wanted: Mapping[str, Sequence[int]]) -> None:
        """`wanted` has the reference's shapes, since such an engine gives 1000 scores as 1000x1x1."""
        super().__init__(trt)
        self._batch, self._wanted = batch, wanted

    def ports(self, engine: Any, context: Any = None) -> List[Port]:
        return [port._replace(shape=self._with_batch(port)) for port in super().ports(engine)]

    def bind(self, context: Any, addresses: Dict[str, int], stream: int) -> Callable[[], bool]:
        in_order = self._in_order(addresses)
        return lambda: context.execute_async(self._batch, in_order, stream)

    def execute(self, context: Any, addresses: Dict[str, int]) -> bool:
        return bool(context.execute(self._batch, self._in_order(addresses)))

    def _with_batch(self, port: Port) -> Tuple[int, ...]:
        shape = (self._batch, *port.shape)
        wanted = tuple(self._wanted.get(port.name, shape))
        is_alike = [size for size in shape if size != 1] == [size for size in wanted if size != 1]
        return wanted if is_alike and port.layout == LINEAR else shape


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

    def _profile_shapes(self, engine: Any, place: int, name: str) -> Any:
        return engine.get_tensor_profile_shape(name, self.profile)


def choose_calls(trt: Any, wanted: Optional[str]) -> Calls:
    for calls, method in ((NamedTensors, "execute_async_v3"), (Bindings, "execute_async_v2")):
        if wanted in (None, calls.name) and hasattr(trt.IExecutionContext, method):
            return calls(trt)
    raise Failure(f'TensorRT {trt.__version__} has no "{wanted}" API. Remove tensorrt_api from devices.toml.')
