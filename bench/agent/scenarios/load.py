"""Runs an engine under the load of a deployment: one of MLPerf's scenarios, or a camera's frames."""

import time
from statistics import median
from typing import Callable, Tuple

from .. import telemetry, timing
from ..backends.base import Engine
from ..telemetry.sensors import Sensors
from ..wire import Arrays, Fields
from . import loadgen
from .drivers import round_trips
from .paced import Camera

PACED = "paced"
_TRIAL_SECONDS = 0.5


def under_load(
    engine: Engine, load: Fields, sensors: Sensors, agents: Callable[[], int]
) -> Tuple[Fields, Arrays]:
    """Returns the scenario's figures, and the outputs of its last inference."""
    name, seconds, rate, deadline_ms = (load[key] for key in ("scenario", "seconds", "rate", "deadline_ms"))
    typical_ms = timing.warm_up(lambda count: round_trips(engine, count), _TRIAL_SECONDS)
    if name != PACED:
        trials = max(3, min(1000, int(1000 * _TRIAL_SECONDS / typical_ms)))
        typical_ms = median(round_trips(engine, trials))
        engine.forget_outputs()
        return loadgen.run(engine, name, typical_ms, seconds, rate, deadline_ms), engine.outputs()
    engine.forget_outputs()
    camera, start = Camera(engine, rate), time.perf_counter()
    measured = telemetry.watch(sensors, camera.serve, seconds, agents)
    while time.perf_counter() - start < seconds:
        camera.serve()
    figures = camera.figures(deadline_ms or 1000 / rate)
    figures.update(power_w=measured.get("power_w"), energy_mj=measured.get("energy_mj"))
    return figures, engine.outputs()
