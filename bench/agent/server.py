"""Answers the host's requests, one at a time, until the stream of requests ends."""

import os
import sys
import time
from contextlib import suppress
from statistics import mean
from typing import IO, Optional, Tuple

import numpy as np

from . import frames, handing, hardware, telemetry, usage, wire
from .backends import backend_class, open_backend
from .backends.base import Backend, Engine
from .cache import Cache, cannot_write
from .errors import Failure, Unsupported
from .handover import SharedInputs
from .receiving import Receiver
from .scenarios import latency, layers, load, loadgen, streams
from .telemetry.sensors import Sensors
from .turns import Turns
from .wire import Arrays, Fields, Message

Reply = Tuple[Fields, Arrays]


class Server:
    """Handles the host's requests. Each request names the public method that answers it."""

    def __init__(self) -> None:
        self._backend: Optional[Backend] = None
        self._engine: Optional[Engine] = None
        self._cache = Cache()
        self._upload: Optional[Receiver] = None
        self._shared = SharedInputs()
        self._turns: Optional[Turns] = None
        self._sensors = Sensors()
        self._has_built = self._caches_engines = False
        self._resident_before: Optional[int] = None
        self._first_inference_ms: Optional[float] = None

    def probe(self, request: Message) -> Reply:
        self._cache = Cache(request.fields.get("cache"))
        return dict(hardware.describe(), boot=hardware.boot_id()), {}

    def describe(self, request: Message) -> Reply:
        fields = request.fields
        self._backend, notes = open_backend(fields["backend"], fields["options"], fields.get("plugin_class"))
        gpu = self._backend.gpu_address
        if gpu:
            try:
                self._turns = Turns(gpu)
            except OSError as error:
                notes.append("Runs cannot take turns on this GPU ({}). Run one at a time.".format(error))
        self._sensors = self._backend.open_sensors()
        abilities = self._backend.describe()
        self._caches_engines = abilities["caches_engines"]
        return dict(abilities, notes=notes, loadgen=loadgen.is_installed()), {}

    def inspect(self, request: Message) -> Reply:
        fields = request.fields
        return backend_class(fields["backend"], fields.get("plugin_class")).inspect(fields["options"]), {}

    def claim(self, request: Message) -> Reply:
        """Tries to lock the GPU until `release`, and replies with whether this agent holds the lock."""
        return {"is_held": self._turns.take(request.fields["wait"]) if self._turns else True}, {}

    def load(self, request: Message) -> Reply:
        """Loads a cached engine if there is one, so that the host need not send the graph."""
        assert self._backend
        self._close_engine()
        self._resident_before = usage.resident_bytes()
        self._engine = self._backend.load(request.fields)
        return {"engine": self._engine.facts if self._engine else None}, {}

    def offer(self, request: Message) -> Reply:
        """Starts the upload of a graph, unless the graph is already in the cache."""
        sha256, size, label = (request.fields[key] for key in ("sha256", "bytes", "label"))
        suffix, keep = request.fields.get("suffix", ".graph"), request.fields.get("keep", "")
        if self._cache.graph(sha256, suffix):
            return {"is_stored": True}, {}
        try:
            self._upload = Receiver(self._cache, sha256 + suffix, size, label, keep)
        except OSError as error:
            return {"problem": cannot_write(error)}, {}
        return {}, {}

    def borrow(self, request: Message) -> Reply:
        """Replies with the blocks of the upload that other cached graphs hold, and that need not be sent."""
        assert self._upload
        try:
            return {"held": self._upload.held(request.fields["blocks"])}, {}
        except OSError as error:
            self._upload.discard()
            return {"problem": cannot_write(error)}, {}

    def append(self, request: Message) -> Reply:
        """Writes the next piece of an upload, so that a small board never has the whole upload in memory."""
        assert self._upload
        try:
            self._upload.write(request.fields.get("steps", [len(request.payload)]), request.payload)
            if request.fields["is_last"]:
                self._upload.finish()
        except OSError as error:
            self._upload.discard()
            return {"problem": cannot_write(error)}, {}
        return {"is_stored": request.fields["is_last"]}, {}

    def build(self, request: Message) -> Reply:
        """Builds an engine from the payload, or from the cached graph whose hash is in the field `stored`.

        With the field `shapes`, what was sent is an engine that was built elsewhere.
        """
        assert self._backend
        self._close_engine()
        if request.fields.get("stored"):
            request.fields["path"] = str(self._cache.folder / (request.fields["stored"] + ".graph"))
        self._resident_before = usage.resident_bytes()
        start = time.perf_counter()
        if "shapes" in request.fields:
            self._engine = self._backend.adopt(request)
        else:
            self._has_built = True
            self._engine = self._backend.build(request)
        self._engine.facts.setdefault("load_seconds", time.perf_counter() - start)
        return {"engine": self._engine.facts}, {}

    def renew(self, request: Message) -> Reply:
        """Exits so that the keeper starts a new worker, whose start-up message serves as the reply."""
        os._exit(frames.RENEW_STATUS)

    def infer(self, request: Message) -> Reply:
        """Runs the engine on the message's arrays, or on those in the memory that `shared` describes."""
        assert self._engine
        layout = request.fields.get("shared")
        inputs = self._shared.read(layout) if layout else request.arrays
        if inputs is None:
            return {"needs_arrays": True}, {}
        start = time.perf_counter()
        outputs = self._engine.infer(inputs)
        if self._first_inference_ms is None:
            self._first_inference_ms = (time.perf_counter() - start) * 1000
            self._engine.settle()
        return {}, outputs

    def time(self, request: Message) -> Reply:
        assert self._engine
        others, scenario = usage.OtherWork(), latency.BackToBack(self._engine)
        figures, outputs = scenario.measure(request.fields["seconds"])
        figures["memory_bytes"] = self._engine.memory_bytes()
        if not self._engine.is_queued:
            grown = max(0, (usage.resident_bytes() or 0) - (self._resident_before or 0))
            figures.update(others_share=others.share(), memory_bytes=figures["memory_bytes"] or grown or None)
        seconds = request.fields["seconds"] * telemetry.SHARE_OF_THE_CAP
        sensors = self._sensors if request.fields.get("sensors", True) else Sensors()
        measured = telemetry.watch(sensors, scenario.exercise, seconds, self._agents)
        if measured.get("throttling") and self._engine.is_queued:
            # A power cap acts only after the throughput has been measured, so use these later times.
            figures["sustained_ms"] = mean(scenario.exercised_ms[len(scenario.exercised_ms) // 2 :])
        figures.update(
            self._engine.findings() if request.fields.get("sensors", True) else {},
            load_seconds=self._engine.facts.get("load_seconds"),
            first_inference_ms=self._first_inference_ms,
            after_a_build=self._has_built and self._caches_engines and self._engine.is_queued,
        )
        return dict(figures, telemetry=measured), outputs

    def time_under_load(self, request: Message) -> Reply:
        assert self._engine
        return load.under_load(self._engine, request.fields, self._sensors, self._agents)

    def time_streams(self, request: Message) -> Reply:
        assert self._engine
        return streams.time_streams(self._engine, request.fields["count"], request.fields["seconds"])

    def profile(self, request: Message) -> Reply:
        assert self._engine
        times = layers.median_times(self._engine.profiler(), request.fields["seconds"])
        return {"times": times, "layers": self._engine.facts.get("layers") or []}, {}

    def release(self, request: Message) -> Reply:
        self._close_engine()
        if self._turns:
            self._turns.give_up()
        return {}, {}

    def glance(self, request: Message) -> Reply:
        """Reads the sensors once, with no engine running."""
        return telemetry.glance(self._sensors, self._agents()), {}

    def inventory(self, request: Message) -> Reply:
        """Deletes the cached files named in the field `remove`, and lists the rest."""
        cache = self._cache
        cache.sweep()
        for name in request.fields["remove"]:
            cache.remove(name)
        with suppress(OSError):
            cache.folder.mkdir(parents=True, exist_ok=True)
        folder = os.fsencode(str(cache.folder)).decode(errors="replace")
        return {
            "folder": folder,
            "is_writable": os.access(str(cache.folder), os.W_OK),
            "free_bytes": cache.free_bytes(),
            "entries": cache.entries(),
        }, {}

    def locate(self, request: Message) -> Reply:
        name, size = handing.locate(self._cache, request.fields["sha256"])
        return {"name": name, "bytes": size}, {}

    def hand_back(self, request: Message) -> Reply:
        piece = handing.read_piece(self._cache, *(request.fields[key] for key in ("file", "offset", "size")))
        return {}, {"piece": np.frombuffer(piece, np.uint8)}

    def _agents(self) -> int:
        return self._turns.agents() if self._turns else 1

    def _close_engine(self) -> None:
        engine, self._engine, self._first_inference_ms = self._engine, None, None
        if engine:
            engine.close()
        self._shared.forget()


def serve(requests: Optional[IO[bytes]] = None, replies: Optional[IO[bytes]] = None) -> None:
    requests, replies = requests or sys.stdin.buffer, replies or sys.stdout.buffer
    server = Server()
    wire.send(replies, {})  # tells the host that the worker has started and numpy works
    while True:
        try:
            request = wire.receive(requests)
        except EOFError:
            return
        try:
            fields, arrays = getattr(server, request.fields["request"])(request)
        except Failure as failure:
            fields, arrays = {"error": str(failure), "is_unsupported": isinstance(failure, Unsupported)}, {}
        except Exception as error:
            fields, arrays = {"error": "{}: {}".format(type(error).__name__, error)}, {}
        del request
        wire.send(replies, fields, arrays)
