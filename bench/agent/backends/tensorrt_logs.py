"""Collects what TensorRT reports: its errors, the times of layers and the progress of a build.

TensorRT 7 does not let Python subclass its logger or its profiler, so on that release this module parses what
the built-in logger and profiler print.
"""

import ctypes
import os
import re
import tempfile
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from ..errors import Failure
from ..frames import ProgressReporter
from .tensorrt_layers import name_parts

_STDOUT, _STDERR = 1, 2
_TIMING = re.compile(r"-+ Timing Runner: (.*) \(\w+")
_MAX_CAUSE = 500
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


def make_logger(trt: Any) -> Any:
    """Returns a logger that collects errors, since a failed build or load reports its cause only there.

    Make such calls inside `logger.listening()`. If a call returns None, raise `logger.failure(...)` after the
    block.
    """

    def failure(logger: Any, what: str) -> Failure:
        said, logger.errors = logger.errors[-3:], []
        if logger.skipped and any("Could not find any implementation" in error for error in said):
            said.append(f"The last kernel that it tried was skipped: {logger.skipped}")
        return Failure(f"TensorRT could not {what}: {' '.join(said) or 'it gave no reason'}")

    def log(logger: Any, severity: Any, message: str) -> None:
        if int(severity) <= _ERROR:
            logger.errors.append(message)
        elif message.startswith("Skipping tactic"):
            logger.skipped = message[:_MAX_CAUSE]
        elif logger.follower:
            logger.follower(message)

    try:
        logger = type("Logger", (trt.ILogger,), {"log": log, "failure": failure})()
        logger.listening = ExitStack  # there is nothing to capture
    except TypeError:
        logger = type("Logger", (trt.Logger,), {"failure": failure})(trt.Logger.ERROR)
        logger.listening = lambda: _printed(
            _STDERR, r"^\[TensorRT\] (?:INTERNAL )?ERROR: (.*)", logger.errors
        )
    logger.errors, logger.follower, logger.skipped = [], None, ""
    return logger


def make_profiler(trt: Any, heard: List[Tuple[str, Any]]) -> Tuple[Any, Callable[[], Any]]:
    """Returns a profiler that adds each layer's name and time to `heard`, and its `listening` block."""
    methods = {"report_layer_time": lambda _, name, ms: heard.append((name, ms))}
    try:
        return type("Profiler", (trt.IProfiler,), methods)(), ExitStack
    except TypeError:
        return trt.Profiler(), lambda: _printed(_STDOUT, r"^(.*): ([\d.e+-]+)ms$", heard)


def follow_build(trt: Any, logger: Any, config: Any, network: Any) -> Any:
    """Starts reporting. The caller must keep the returned object alive until the build ends."""
    if hasattr(trt, "IProgressMonitor"):  # from TensorRT 10
        monitor = config.progress_monitor = _monitor(trt, ProgressReporter())
        return monitor
    names = [network.get_layer(index).name for index in range(network.num_layers)]
    logger.follower = LogFollower(names, ProgressReporter())
    return logger.follower


class LogFollower:
    """Reads how far a build is from its log. The builder times the layers in the network's order."""

    def __init__(self, layers: List[str], reporter: ProgressReporter) -> None:
        self._shares = {name: index / len(layers) for index, name in enumerate(layers)}
        self._reporter = reporter

    def __call__(self, message: str) -> None:
        # A transformer is timed as one layer, whose name does not tell where in the network it lies.
        timing = None if "{ForeignNode" in message else _TIMING.match(message)
        names = name_parts(timing.group(1)) if timing else []
        known = [self._shares[name] for name in names if name in self._shares]
        if known:
            self._reporter.reach(min(known))


def _monitor(trt: Any, reporter: ProgressReporter) -> Any:
    phases: Dict[str, Tuple[Optional[str], int]] = {}  # each running phase's parent and number of steps
    done: Dict[str, int] = {}

    def phase_start(_: Any, name: str, parent: Optional[str], steps: int) -> None:
        phases[name] = (parent, max(1, steps))
        done[name] = 0

    def step_complete(_: Any, name: str, step: int) -> bool:
        done[name] = step + 1
        share = 0.0
        phase: Optional[str] = name
        for _ in phases.copy():
            if phase in phases:
                parent, steps = phases[phase]
                share = (done[phase] + share) / steps
                phase = parent
        reporter.reach(share)
        return True

    def phase_finish(_: Any, name: str) -> None:
        phases.pop(name, None)

    methods = {method.__name__: method for method in (phase_start, step_complete, phase_finish)}
    return type("Monitor", (trt.IProgressMonitor,), methods)()
