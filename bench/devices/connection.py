"""A device whose agent is running, and whose hardware is what its name says."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from bench.agent import hardware
from bench.agent.wire import Fields
from bench.devices.config import Device
from bench.devices.link import AgentError, Link
from bench.errors import BenchError
from bench.frontends.base import CaffeProgram
from bench.graph import Array, Graph

_AGENT_OPTIONS = ("cache", "cuda", "tensorrt_api", "tensorrt_module")


@dataclass(frozen=True)
class Description:
    hardware: str
    kind: str  # cpu or gpu
    machine: dict[str, Any]
    backend: str
    version: str
    details: dict[str, Any]
    opset: int | None  # None where the backend takes Caffe's own format
    precisions: list[str]
    notes: list[str]


class Connection:
    """After any failure the agent is replaced, since a CUDA error spoils its whole process."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._link: Link | None = None
        try:
            self.description = self._start()
        except AgentError as error:
            self.close()
            if device.is_here:
                _require_board(device, hardware.describe())  # the likelier cause, where it applies
            raise BenchError(f'Device "{device.name}": {error}') from None
        except BenchError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def load(self, **recipe: Any) -> Fields | None:
        """The facts of an engine that was built earlier from the same recipe, if the device has one."""
        facts: Fields | None = self._request("load", **recipe).fields["engine"]
        return facts

    def build(self, graph: Graph, **recipe: Any) -> Fields:
        return dict(self._request("build", payload=graph.chunks(), **recipe).fields["engine"])

    def build_caffe(self, program: CaffeProgram) -> Fields:
        weights = {
            f"{layer}/{i}": blob for layer, blobs in program.weights.items() for i, blob in enumerate(blobs)
        }
        reply = self._request(
            "build", arrays=weights, payload=[program.definition.encode()], blobs=program.blobs
        )
        return dict(reply.fields["engine"])

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return dict(self._request("infer", arrays=inputs).arrays)

    def time(self, seconds: float) -> tuple[Fields, dict[str, Array]]:
        reply = self._request("time", seconds=seconds)
        return reply.fields, reply.arrays

    def release(self) -> None:
        """Frees the engine's memory."""
        if self._link:
            self._request("release")

    def _request(self, name: str, **arguments: Any) -> Any:
        try:
            if not self._link and self._start() != self.description:
                raise AgentError(
                    "its hardware or runtime changed when the agent restarted. Run this cell again."
                )
            assert self._link
            return self._link.request(name, **arguments)
        except (AgentError, BenchError):
            self.close()
            raise

    def _start(self) -> Description:
        self._link = Link(self.device)
        machine = self._link.request("probe").fields
        _require_board(self.device, machine)
        options = {name: getattr(self.device, name) for name in _AGENT_OPTIONS}
        runtime = self._link.request("describe", backend=self.device.backend, options=options).fields
        if runtime["kind"] == "cpu":
            title = f"CPU: {machine['cpu']}, {machine['cores']} cores"
        else:
            machine |= runtime["gpu"]
            title = machine["gpu"] + (f" ({machine['board']})" if machine["board"] else "")
        return Description(
            hardware=title,
            machine=machine,
            backend=runtime["name"],
            **{key: runtime[key] for key in ("kind", "version", "details", "opset", "precisions", "notes")},
        )


def _require_board(device: Device, machine: Fields) -> None:
    if device.board and device.board != machine["board"]:
        where = "this machine" if device.is_here else "the machine that it leads to"
        actual = f"a Jetson {machine['board']}" if machine["board"] else "not a Jetson"
        raise BenchError(
            f'Device "{device.name}" stands for a Jetson {device.board}, but {where} is {actual}. '
            f"Say where the board is:\n  bench devices add {device.name} --ssh USER@HOST"
        )
