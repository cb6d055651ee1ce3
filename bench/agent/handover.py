"""Hands inputs to an agent on the host's machine through shared memory, which is far quicker than a pipe."""

import mmap
import os
from typing import Any, Mapping, Optional

import numpy as np

from .wire import Arrays, Fields, bytes_of

IS_POSSIBLE = hasattr(os, "memfd_create")
_ALIGNMENT = 64  # a cache line, as runtimes' vector loads prefer


class InputWriter:
    """The host's end: a file in memory that the agent inherits. It has no name, so it is never left over."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("bench-inputs")
        self._file = os.fdopen(self.descriptor, "wb")

    def write(self, inputs: Mapping[str, Any]) -> Fields:
        """Replaces the last inputs with these, and returns the layout by which the agent finds them."""
        # Behind a launcher, the same descriptor number may be another file. The token tells them apart.
        token, places = os.urandom(16), []
        self._file.seek(0)
        self._file.write(token)
        for name, values in inputs.items():
            array = np.asarray(values)
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            places.append([name, array.dtype.str, array.shape, self._file.tell()])
            self._file.write(bytes_of(array))
        self._file.flush()
        return {
            "descriptor": self.descriptor,
            "token": token.hex(),
            "bytes": self._file.tell(),
            "arrays": places,
        }

    def empty(self) -> None:
        """Frees the memory. The agent must have no engine, since an engine may still read its last inputs."""
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


class InputReader:
    def __init__(self) -> None:
        self._mapped: Optional[mmap.mmap] = None  # kept, since a new mapping faults on every page

    def read(self, layout: Fields) -> Optional[Arrays]:
        """Returns views of the inputs, or None if the launcher did not pass the memory on."""
        descriptor, token = layout["descriptor"], bytes.fromhex(layout["token"])
        try:
            if os.pread(descriptor, len(token), 0) != token:
                return None
            if self._mapped is None or len(self._mapped) < layout["bytes"]:
                self._mapped = mmap.mmap(descriptor, layout["bytes"])
        except OSError:
            return None
        return {
            name: np.ndarray(shape, code, self._mapped, offset)
            for name, code, shape, offset in layout["arrays"]
        }

    def forget(self) -> None:
        self._mapped = None
