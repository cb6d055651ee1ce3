"""Collects the errors and the layer times that TensorRT reports.

TensorRT 7 does not let Python subclass its logger or its profiler, so on that release this module parses what
the built-in logger and profiler print.
"""

import ctypes
import os
import re
import tempfile
from contextlib import contextmanager
from typing import Any, Iterator, List, Tuple

from ..errors import Failure

_STDOUT, _STDERR = 1, 2
_ERROR = 1  # the value of the ERROR severity in every release, though the enum's name differs


@contextmanager
def _printed(descriptor: int, pattern: str, found: List[Any]) -> Iterator[None]:
    """Captures what a C++ library prints to `descriptor`, and adds each match of `pattern` to `found`."""
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved, descriptor)
            os.close(saved)
            file.seek(0)
            found += re.findall(pattern, file.read().decode(errors="replace"), re.MULTILINE)


@contextmanager
def _nothing() -> Iterator[None]:
    yield


def make_logger(trt: Any) -> Any:
    """Returns a logger that collects errors, since a failed build or load reports its cause only there.

    Make such calls inside `logger.listening()`. If a call returns None, raise `logger.failure(...)` after the
    block.
    """

    def failure(logger: Any, what: str) -> Failure:
        said, logger.errors = logger.errors[-3:], []
        return Failure("TensorRT could not {}: {}".format(what, " ".join(said) or "it gave no reason"))

    def log(logger: Any, severity: Any, message: str) -> None:
        if int(severity) <= _ERROR:
            logger.errors.append(message)
        elif logger.follower:
            logger.follower(message)

    try:
        logger = type("Logger", (trt.ILogger,), {"log": log, "failure": failure})()
        logger.listening = _nothing
    except TypeError:
        logger = type("Logger", (trt.Logger,), {"failure": failure})(trt.Logger.ERROR)
        logger.listening = lambda: _printed(
            _STDERR, r"^\[TensorRT\] (?:INTERNAL )?ERROR: (.*)", logger.errors
        )
    logger.errors, logger.follower = [], None
    return logger


class LayerTimes:
    """Collects layer times. Assign `profiler` to an execution context, and run that inside `listening()`."""

    def __init__(self, trt: Any) -> None:
        heard: List[Tuple[str, Any]] = []
        self._heard = heard
        methods = {"report_layer_time": lambda _, name, ms: heard.append((name, ms))}
        try:
            self.profiler, self.listening = type("Profiler", (trt.IProfiler,), methods)(), _nothing
        except TypeError:
            self.profiler = trt.Profiler()
            self.listening = lambda: _printed(_STDOUT, r"^(.*): ([\d.e+-]+)ms$", heard)

    def take(self) -> List[Tuple[str, float]]:
        """Returns the name and milliseconds of each layer that was reported since the last call."""
        times = [(name, float(ms)) for name, ms in self._heard]
        del self._heard[:]
        return times
