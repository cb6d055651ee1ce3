"""Reads inputs from memory that the host shares with an agent on its own machine."""

import mmap
import os
from typing import Optional

import numpy as np

from .wire import Arrays, Fields


class SharedInputs:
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
