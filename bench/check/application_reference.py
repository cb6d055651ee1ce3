"""Runs an application on the host, with each network's reference in place of its engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from bench.agent.applications.wiring import INPUT, History, Network, arguments_for, feed_for, value_of
from bench.agent.errors import Failure
from bench.agent.wire import Fields
from bench.check.reference import References, Runner
from bench.core.graph import Array
from bench.core.notices import Notice
from bench.devices.applications import OpenApplication, StageFailed
from bench.devices.config import Device
from bench.devices.connection import Connection
from bench.devices.link import AgentError
from bench.frontends.functions import CodePacker
from bench.results.schema import FALLBACK
from bench.workloads.workload import Workload

T = TypeVar("T")
_HERE = "on the host"


class NoReference(Exception):
    def __init__(self, warning: Notice | None) -> None:
        self.warning = warning


class ReferencePipeline:
    """The functions run in an agent of their own, so that a crash or a hang in one cannot end the run."""

    def __init__(
        self,
        stages: Sequence[Fields],
        code: CodePacker,
        agent: Connection,
        references: Mapping[str, tuple[str, Runner]],
    ) -> None:
        self.stages = stages
        self.sources = {name: source for name, (source, _) in references.items()}
        # A function may keep a state, so those that repeat the device's calls are a second copy.
        self._own, self._repeating = (
            OpenApplication(agent, stages, code, _HERE, number) for number in (0, 1)
        )
        self._networks = {
            stage["name"]: Network(stage, references[stage["name"]][1].infer)
            for stage in stages
            if stage["name"] in references
        }

    def trace(self, value: Any) -> list[Any]:
        """Returns what each stage gives for an input. A network gives a dict of all its outputs."""
        found = list[Any]()
        for place in range(len(self.stages)):
            found.append(self._run(self._own, place, self.history(value, found)))
        return found

    def repeat(self, place: int, history: History) -> Any:
        """Returns what one stage gives for the outputs that the earlier stages gave on the device."""
        return self._run(self._repeating, place, history)

    def history(self, value: Any, trace: Sequence[Any]) -> History:
        history = {INPUT: value}
        for stage, found in zip(self.stages, trace, strict=False):
            history[stage["name"]] = value_of(stage, found) if stage["name"] in self._networks else found
        return history

    def _run(self, functions: OpenApplication, place: int, history: History) -> Any:
        stage = self.stages[place]
        try:
            if network := self._networks.get(stage["name"]):
                return network.outputs_for(*feed_for(stage, history))
            return functions.call(place, *arguments_for(stage, history))
        except (AgentError, Failure, TypeError, ValueError) as error:
            raise StageFailed(f'{_HERE}, the stage "{stage["name"]}" failed: {error}') from None


def with_reference(
    networks: Mapping[str, tuple[Workload, int]],
    stages: Sequence[Fields],
    code: CodePacker,
    references: References,
    timeout: float,
    job: Callable[[ReferencePipeline], T],
) -> T:
    """Calls `job` while the references of all the networks are open, each at its batch size."""

    def open_the_rest(opened: Mapping[str, tuple[str, Runner]]) -> T:
        if not (name := next((name for name in networks if name not in opened), None)):
            with Connection(Device("host", backend=FALLBACK, timeout=timeout), references.cancel) as agent:
                return job(ReferencePipeline(stages, code, agent, opened))
        # A reference's device holds one network at a time, so each network needs its own.
        with closing(References(references.cancel)) as own:
            _, found, warning = own.consult_on_outputs(
                *networks[name], lambda runner, source: [open_the_rest({**opened, name: (source, runner)})]
            )
        if not found:
            raise NoReference(warning)
        return found[0]

    return open_the_rest({})


def rows_reaching(stage: Fields, history: History) -> dict[str, Array]:
    """Returns a network's inputs that have a batch axis, with that axis first."""
    feed = feed_for(stage, history)[0]
    ports = (port for port in stage["ports"] if port["axis"] is not None)
    return {port["name"]: np.moveaxis(feed[port["name"]], port["axis"], 0) for port in ports}
