"""Turns the values that pass between stages into JSON and arrays, and back. Nothing is pickled.

None, a truth value, a whole number or a text is itself. Any other value is a list that starts with its kind.
"""

from typing import Any, Iterable, List, Sequence, Tuple

import numpy as np

from ..wire import Arrays

_AS_THEY_ARE = (type(None), bool, int, str)


class NotPlain(Exception):
    """A value is not made of arrays, numbers and texts. The message is the name of its type."""


class Outputs(tuple):  # type: ignore[type-arg]
    """Several outputs of one stage. They unpack as a tuple does, and each can be taken by its name."""

    _fields: Tuple[str, ...]

    @classmethod
    def of(cls, names: Sequence[str], values: Iterable[Any]) -> "Outputs":
        outputs = cls(values)
        vars(outputs).update((name, value) for name, value in zip(names, outputs) if not hasattr(cls, name))
        outputs._fields = tuple(names)
        return outputs

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    def keys(self) -> List[str]:
        return list(self._fields)

    def values(self) -> List[Any]:
        return list(self)

    def items(self) -> List[Tuple[str, Any]]:
        return list(zip(self._fields, self))


class Packer:
    """Packs any number of values, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}

    def pack(self, value: Any) -> Any:
        if type(value) in _AS_THEY_ARE:
            return value
        if isinstance(value, np.generic):
            return ["scalar", self.pack(np.asarray(value))]
        if isinstance(value, float):
            return ["float", repr(value)]  # JSON has no NaN or infinity
        if isinstance(value, bytes):
            return ["bytes", self.pack(np.frombuffer(value, np.uint8) if value else np.empty(0, np.uint8))]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["outputs", list(value._fields), [self.pack(own) for own in value]]
        if isinstance(value, (tuple, list)):
            return ["list" if isinstance(value, list) else "tuple", [self.pack(own) for own in value]]
        if isinstance(value, dict):
            return ["dict", [[self.pack(key), self.pack(own)] for key, own in value.items()]]
        if not hasattr(value, "__array__"):
            raise NotPlain(type(value).__name__)
        array = np.asarray(value)
        if array.dtype.kind == "U":
            return ["texts", array.ravel().tolist(), list(array.shape)]
        if array.dtype.kind not in "biufc":
            raise NotPlain(f"array of {array.dtype}")
        key = str(len(self.arrays))
        self.arrays[key] = array.copy()  # a later stage may write into it before it is sent
        return ["array", key]


class Unpacker:
    """Unpacks plain data only, so the host may use it on a reply. Each kind has a method."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, _AS_THEY_ARE):
            return packed
        return getattr(self, "_unpack_" + packed[0])(*packed[1:])

    def _unpack_array(self, key: str) -> Any:
        return self._arrays[key].copy()  # those of a message are read-only

    def _unpack_texts(self, texts: List[str], shape: List[int]) -> Any:
        return np.array([str(text) for text in texts], str).reshape(shape)

    def _unpack_scalar(self, array: Any) -> Any:
        return self.unpack(array)[()]

    def _unpack_float(self, text: str) -> float:
        return float(text)

    def _unpack_bytes(self, array: Any) -> Any:
        return self.unpack(array).tobytes()

    def _unpack_list(self, items: List[Any]) -> List[Any]:
        return [self.unpack(item) for item in items]

    def _unpack_tuple(self, items: List[Any]) -> Tuple[Any, ...]:
        return tuple(self._unpack_list(items))

    def _unpack_outputs(self, names: List[str], items: List[Any]) -> Outputs:
        return Outputs.of(names, self._unpack_list(items))

    def _unpack_dict(self, pairs: List[Any]) -> Any:
        return {self.unpack(key): self.unpack(value) for key, value in pairs}


def copied(value: Any) -> Any:
    """Returns a value as the other end of the link would get it."""
    packer = Packer()
    packed = packer.pack(value)
    return Unpacker(packer.arrays).unpack(packed)


def are_identical(first: Any, second: Any) -> bool:
    ours, theirs = Packer(), Packer()
    if ours.pack(first) != theirs.pack(second):
        return False
    pairs = ((array, theirs.arrays[key]) for key, array in ours.arrays.items())
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)
