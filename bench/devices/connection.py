"""Connects to a device: starts its agent, confirms that it is the expected board, and makes requests."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from dataclasses import fields as fields_of
from types import TracebackType
from typing import Any, Self, TypeVar

from bench.agent import hardware, wire
from bench.agent.wire import Fields, Payload
from bench.core.errors import BenchError
from bench.core.graph import Array, Graph
from bench.core.net import OPSETS, Program
from bench.core.options import BuildOptions
from bench.devices import replies
from bench.devices.backends import naming
from bench.devices.config import Device
from bench.devices.link import AgentError, AgentLost, Link
from bench.devices.replies import understood

T = TypeVar("T")
_AGENT_OPTIONS = ("cache", "cuda", "tensorrt_api", "tensorrt_module", "gpu", "dla")
PIECE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Description(replies.Abilities):
    """A device's hardware, and what its backend can do there."""

    hardware: str
    kind: str  # cpu, or the kind of accelerator
    machine: dict[str, Any]
    backend: str
    version: str
    details: dict[str, Any]
    opset: int | None  # None if the backend does not take ONNX
    precisions: list[str]
    notes: list[str]
    boot: str = field(default="", compare=False)  # the same for devices that share a machine

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"


@dataclass(frozen=True)
class Upload:
    sent_bytes: int
    problem: str | None  # why the device could not store the graph


class DidNotStart(BenchError):
    def __init__(self, message: str, cause: AgentError) -> None:
        super().__init__(message)
        self.cause = cause


class Connection:
    """A connection to a device. Any failure replaces the agent, as a CUDA error breaks its whole process."""

    def __init__(self, device: Device, cancel: threading.Event | None = None) -> None:
        self.device = device
        self._cancel = cancel
        self._link: Link | None = None
        self._why_lost: str | None = None
        try:
            self.description = self._start()
        except AgentError as error:
            raise DidNotStart(
                board_is_elsewhere(device) or f'Device "{device.name}": {error}', error
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def revive(self) -> None:
        """Starts a new agent if the last one has stopped. If that fails, the device is not tried again."""
        if not self._link and not self._why_lost:
            try:
                if self._start() != self.description:
                    self.close()
                    self._why_lost = "its hardware or runtime has changed"
            except (AgentError, BenchError) as error:
                self._why_lost = str(error)
        if self._why_lost:
            raise AgentError(f"the device did not come back: {self._why_lost}")

    def renew(self) -> None:
        """Replaces the agent's worker process, keeping the same link or scheduler job.

        The new process has no engine and does not hold the GPU's lock.
        """
        self._request("renew")
        assert self._link
        try:
            describe(self._link, self.device, probe(self._link, self.device))
        except BaseException:
            self.close()
            raise

    def claim(self, wait: bool) -> bool:
        """Locks the GPU until `release`. Returns False if another run holds it and `wait` is not set."""
        return self._request("claim", wait=wait).fields.get("is_held") is True

    def load(self, **recipe: Any) -> Fields | None:
        """Loads a cached engine built from the same `recipe`. Returns its facts, or None if there is none."""
        facts = self._request("load", **recipe).fields.get("engine")
        return None if facts is None else self._engine_facts(facts)

    def store(self, chunks: Payload, sha256: str, label: str, progress: Callable[[int, int], None]) -> Upload:
        """Uploads a graph to the device's cache, unless it is already there."""
        size, sent = sum(map(len, chunks)), 0
        state = self._ask(replies.Storing, "offer", sha256=sha256, bytes=size, label=label)
        for piece in _pieces(chunks):
            if state.is_stored or state.problem:
                break
            progress(sent, size)
            sent += sum(map(len, piece))
            state = self._ask(replies.Storing, "append", payload=piece, is_last=sent == size)
        return Upload(sent, state.problem)

    def build(self, graph: Graph, **recipe: Any) -> Fields:
        return self.build_from(graph.chunks(), **recipe)

    def build_program(self, program: Program, **recipe: Any) -> Fields:
        fields, weights, definition = program.message()
        return self.build_from([definition], arrays=weights, **recipe | fields)

    build_caffe = build_program

    def build_from(self, payload: Payload, **recipe: Any) -> Fields:
        """Builds an engine from `payload` or, if it is empty, from the cached graph named by `stored`."""
        return self._engine_facts(self._request("build", payload=payload, **recipe).fields.get("engine"))

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return dict(self._request("infer", arrays=inputs).arrays)

    def time(self, seconds: float, sensors: bool = True) -> tuple[Fields, dict[str, Array]]:
        reply = self._request("time", seconds=seconds, sensors=sensors)
        return asdict(self._understood(replies.Figures, reply.fields)), reply.arrays

    def time_streams(
        self, count: int, seconds: float
    ) -> tuple[replies.StreamFigures, list[dict[str, Array]]]:
        """Times the engine on `count` streams at once. Returns the figures and each stream's outputs."""
        reply = self._request("time_streams", count=count, seconds=seconds)
        named = [(*name.partition("/")[::2], values) for name, values in reply.arrays.items()]
        outputs = [{name: v for lane, name, v in named if lane == str(index)} for index in range(count)]
        return self._understood(replies.StreamFigures, reply.fields), outputs

    def profile(self, seconds: float) -> replies.Profile:
        return self._ask(replies.Profile, "profile", seconds=seconds)

    def release(self) -> None:
        """Frees the engine's memory, and unlocks the GPU for other runs."""
        if self._link:
            self._request("release")

    def _engine_facts(self, fields: object) -> Fields:
        facts = asdict(self._understood(replies.Engine, fields))
        return {name: value for name, value in facts.items() if value is not None}

    def _ask(self, kind: type[T], name: str, **arguments: Any) -> T:
        return self._understood(kind, self._request(name, **arguments).fields)

    def _understood(self, kind: type[T], fields: object) -> T:
        try:
            return understood(kind, fields)
        except AgentLost:
            self.close()
            raise

    def _request(self, name: str, **arguments: Any) -> wire.Message:
        self.revive()
        assert self._link
        try:
            return self._link.request(name, **arguments)
        except BaseException:
            self.close()
            raise

    def _start(self) -> Description:
        link = Link(self.device, self._cancel)
        try:
            description = describe(link, self.device, probe(link, self.device))
        except BaseException:
            link.close()
            raise
        self._link = link
        return description


def probe(link: Link, device: Device) -> Fields:
    machine = understood(replies.Facts, link.request("probe", cache=device.cache).fields)
    return machine | asdict(understood(replies.Machine, machine))


def describe(link: Link, device: Device, machine: Fields) -> Description:
    """Opens the device's backend, and returns a description of the hardware and the runtime."""
    if problem := _wrong_board(device, machine["board"]):
        raise BenchError(problem)
    runtime = understood(replies.Runtime, link.request("describe", **backend_fields(device)).fields)
    title = f"CPU: {machine['cpu']}, {machine['cores']} cores"
    if runtime.kind != "cpu":
        title = str(runtime.gpu.get("gpu", runtime.kind.upper())) + (
            f" ({machine['board']})" if machine["board"] else ""
        )
        title += "" if device.dla is None else f", DLA {device.dla}"
    return Description(
        hardware=title,
        kind=runtime.kind,
        machine={name: value for name, value in (runtime.gpu | machine).items() if name != "boot"},
        backend=runtime.name,
        version=runtime.version,
        details=runtime.details,
        opset=runtime.opset and max(opset for opset in OPSETS if opset <= runtime.opset),
        precisions=runtime.precisions,
        notes=runtime.notes,
        boot=machine["boot"],
        **{ability.name: getattr(runtime, ability.name) for ability in fields_of(replies.Abilities)},
    )


def backend_fields(device: Device) -> Fields:
    return naming(device.backend) | {"options": {name: getattr(device, name) for name in _AGENT_OPTIONS}}


def board_is_elsewhere(device: Device) -> str | None:
    """Returns an error message if the device names a Jetson board but runs on a host that is not that board.

    When such an agent fails to start, the likely cause is that the board's address has not been set.
    """
    return _wrong_board(device, hardware.describe()["board"]) if device.is_here else None


def _wrong_board(device: Device, found: str | None) -> str | None:
    if device.board in (None, found):
        return None
    where = "this machine" if device.is_here else "the machine that it leads to"
    return (
        f'Device "{device.name}" stands for a Jetson {device.board}, but {where} is '
        f"{f'a Jetson {found}' if found else 'not a Jetson'}. "
        f"Say where the board is:\n  bench devices add {device.name} --ssh USER@HOST"
    )


def recipe_for(sha256: str, options: BuildOptions, fp32_tensors: list[str], label: str) -> Fields:
    """Returns the fields that a device needs to build an engine, and to find it in its cache later."""
    hashes = {"graph_sha256": sha256, "options_sha256": options.sha256}
    return asdict(options) | hashes | {"fp32_tensors": fp32_tensors, "label": label}


def program_chunks(program: Program) -> Payload:
    """Serialises a program in the form that a device stores in its cache."""
    fields, weights, definition = program.message()
    return wire.encode(fields, weights, [definition])


def _pieces(chunks: Payload) -> Iterator[Payload]:
    piece: list[memoryview] = []
    room = PIECE_BYTES
    for chunk in chunks:
        view = memoryview(chunk)
        while view:
            piece.append(view[:room])
            view, room = view[room:], room - len(piece[-1])
            if not room:
                yield piece
                piece, room = [], PIECE_BYTES
    if piece:
        yield piece
