"""Times what a change of size adds to an inference, for an engine that takes a range of shapes."""

import time
from statistics import median
from typing import Callable, List, Tuple

import numpy as np

from ..wire import Arrays

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200


def time_switches(
    infer: Callable[[Arrays], Arrays], own: Arrays, other: Arrays, seconds: float
) -> Tuple[float, Arrays]:
    """Returns the milliseconds that an inference on `own` takes longer after `other` than after itself.

    It also returns the outputs after the last change. The two cases take turns, so that drift affects both.
    """
    switched: List[float] = []
    repeated: List[float] = []
    end = time.perf_counter() + seconds
    while len(switched) < _LEAST_ROUNDS or (len(switched) < _MOST_ROUNDS and time.perf_counter() < end):
        infer(other)
        milliseconds, outputs = _timed(infer, own)
        switched.append(milliseconds)
        repeated.append(_timed(infer, own)[0])
    return max(0.0, median(switched) - median(repeated)), outputs


def _timed(infer: Callable[[Arrays], Arrays], inputs: Arrays) -> Tuple[float, Arrays]:
    began = time.perf_counter()
    outputs = infer(inputs)
    milliseconds = (time.perf_counter() - began) * 1000
    # An engine may write its next outputs over these.
    return milliseconds, {name: np.array(values) for name, values in outputs.items()}
