"""Follows a TensorRT build, so that the host can show the time that is left."""

import re
from typing import Any, Dict, List, Optional, Tuple

from ..progress import Reporter

_TIMING = re.compile(r"-+ Timing Runner: (.*) \(\w+")
_JOINTS = re.compile(r" \+ | \|\| |PWN\(|\)|, ")


def follow_build(trt: Any, logger: Any, config: Any, network: Any) -> Any:
    """Starts reporting. The caller must keep the returned object alive until the build ends."""
    if hasattr(trt, "IProgressMonitor"):  # from TensorRT 10
        monitor = config.progress_monitor = _monitor(trt, Reporter())
        return monitor
    names = [network.get_layer(index).name for index in range(network.num_layers)]
    logger.follower = LogFollower(names, Reporter())
    return logger.follower


class LogFollower:
    """Reads how far a build is from its log. The builder times the layers in the network's order."""

    def __init__(self, layers: List[str], reporter: Reporter) -> None:
        self._shares = {name: index / len(layers) for index, name in enumerate(layers)}
        self._reporter = reporter

    def __call__(self, message: str) -> None:
        # A transformer is timed as one layer, whose name does not tell where in the network it lies.
        timing = None if "{ForeignNode" in message else _TIMING.match(message)
        known = (
            [self._shares[n] for n in _JOINTS.split(timing.group(1)) if n in self._shares] if timing else []
        )
        if known:
            self._reporter.reach(min(known))


def _monitor(trt: Any, reporter: Reporter) -> Any:
    phases: Dict[str, Tuple[Optional[str], int]] = {}  # each running phase's parent and number of steps
    done: Dict[str, int] = {}

    def phase_start(_: Any, name: str, parent: Optional[str], steps: int) -> None:
        phases[name], done[name] = (parent, max(1, steps)), 0

    def step_complete(_: Any, name: str, step: int) -> bool:
        done[name], share = step + 1, 0.0
        phase: Optional[str] = name
        for _ in phases.copy():
            if phase in phases:
                share, phase = (done[phase] + share) / phases[phase][1], phases[phase][0]
        reporter.reach(share)
        return True

    def phase_finish(_: Any, name: str) -> None:
        phases.pop(name, None)

    methods = {method.__name__: method for method in (phase_start, step_complete, phase_finish)}
    return type("Monitor", (trt.IProgressMonitor,), methods)()
