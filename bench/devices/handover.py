"""Hands inputs to an agent on this machine through shared memory, which is far quicker than the pipe."""

import os
from collections.abc import Mapping

import numpy as np

from bench.agent.wire import Fields
from bench.core.graph import Array, bytes_of

IS_POSSIBLE = hasattr(os, "memfd_create")
_ALIGNMENT = 64  # a cache line, as runtimes' vector loads prefer


class Handover:
    """A file in memory that the agent inherits. It has no name, so nothing is left if either side dies."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("bench-inputs")
        self._file = os.fdopen(self.descriptor, "wb")

    def write(self, inputs: Mapping[str, Array]) -> Fields:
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
