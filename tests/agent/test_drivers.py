"""The agent holds engines by name, and a driver times them in phases."""

import numpy as np
import pytest

from bench.agent.scenarios.drivers import DRIVERS
from bench.devices import link
from bench.devices.config import find_device
from bench.devices.connection import Connection
from bench.devices.link import AgentError, AgentLost
from tests.support import onnx_nets

IN_TURN = """

class InTurn(Driver):
    phases = ("first", "second")

    def measure(self, seconds, is_pooled):
        phases = {}
        for name in self.phases:
            engine = self.engines[name]
            series = timing.measure(partial(latencies, engine), 1, seconds)
            phases[name] = figures_of(series, engine.method, seconds)
            if name == "first":
                self.engines["second"].set_inputs({"x": engine.outputs()["y"]})
        return phases, engine.outputs()


DRIVERS["in turn"] = InTurn
"""
X = np.array([[-2, 3]], np.float32)


class InTurn:
    phases = ("first", "second")


def graph(operator):
    net = onnx_nets.model([onnx_nets.node(operator, ["x"], ["y"])], {"x": [1, 2]}, {})
    return [net.SerializeToString()]


@pytest.fixture
def connection(monkeypatch):
    """A connection to an agent that has a second driver."""
    files = dict(link._agent_files())
    files["bench/agent/scenarios/drivers.py"] += IN_TURN
    monkeypatch.setattr(link, "_agent_files", lambda: files)
    monkeypatch.setitem(DRIVERS, "in turn", InTurn)
    with Connection(find_device("cpu")) as connection:
        yield connection


def test_building_one_name_leaves_the_others_and_release_closes_all(connection):
    connection.build_from(graph("Relu"))
    connection.build_from(graph("Abs"), engine="other")
    connection.build_from(graph("Neg"), engine="other")
    assert connection.infer({"x": X})["y"].tolist() == [[0, 3]]
    assert connection.infer({"x": 10 * X}, engine="other")["y"].tolist() == [[20, -30]]

    phases, outputs = connection.measure("repeat", 0.01)
    assert list(phases) == ["inference"]
    assert outputs["y"].tolist() == [[0, 3]]  # the other engine's inputs did not replace this one's

    connection.release()
    with pytest.raises(AgentError, match='no engine named "other"'):
        connection.infer({"x": X}, engine="other")


def test_a_driver_gives_figures_for_each_phase(connection, monkeypatch):
    for name, operator in (("first", "Neg"), ("second", "Relu")):
        connection.build_from(graph(operator), engine=name)
        connection.infer({"x": X}, engine=name)
    phases, outputs = connection.measure("in turn", 0.01, sensors=False)
    assert list(phases) == ["first", "second"]
    assert outputs["y"].tolist() == [[2, 0]]
    for figures in phases.values():
        assert min(figures["samples_ms"]) <= figures["median_ms"] <= max(figures["samples_ms"])
    assert phases["first"]["samples_ms"] != phases["second"]["samples_ms"]
    assert phases["first"]["load_seconds"] == phases["second"]["load_seconds"] > 0

    monkeypatch.setattr(InTurn, "phases", ("first", "second", "third"))
    with pytest.raises(AgentLost, match="not understood"):
        connection.measure("in turn", 0.01, sensors=False)
