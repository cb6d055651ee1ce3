"""Answers the host's requests, one at a time, until stdin closes."""

import os
import signal
import sys
from typing import Optional, Tuple

from . import hardware, wire
from .backends import open_backend
from .backends.base import Backend, Engine
from .errors import Failure
from .wire import Arrays, Fields, Message

Reply = Tuple[Fields, Arrays]


class Server:
    """Each request names one of the public methods."""

    def __init__(self) -> None:
        self._backend: Optional[Backend] = None
        self._engine: Optional[Engine] = None

    def probe(self, request: Message) -> Reply:
        return hardware.describe(), {}

    def describe(self, request: Message) -> Reply:
        self._backend, notes = open_backend(request.fields["backend"], request.fields["options"])
        return dict(self._backend.describe(), notes=notes), {}

    def load(self, request: Message) -> Reply:
        """Looks for a cached engine, which spares the host sending the graph."""
        assert self._backend
        self._close_engine()
        self._engine = self._backend.load(request.fields)
        return {"engine": self._engine.facts if self._engine else None}, {}

    def build(self, request: Message) -> Reply:
        assert self._backend
        self._close_engine()
        self._engine = self._backend.build(request)
        return {"engine": self._engine.facts}, {}

    def infer(self, request: Message) -> Reply:
        assert self._engine
        return {}, self._engine.infer(request.arrays)

    def time(self, request: Message) -> Reply:
        assert self._engine
        return self._engine.time(request.fields["seconds"])

    def release(self, request: Message) -> Reply:
        self._close_engine()
        return {}, {}

    def _close_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()


def serve() -> None:
    # Libraries print to stdout, so the protocol moves to a descriptor of its own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Ctrl-C must end a build too, and Python's own handler would wait for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    replies.write(wire.GREETING)
    replies.flush()
    server = Server()
    while True:
        try:
            request = wire.receive(sys.stdin.buffer)
        except EOFError:
            # Skips the runtimes' destructors, which can abort over the order that they run in.
            os._exit(0)
        try:
            fields, arrays = getattr(server, request.fields["request"])(request)
        except Failure as failure:
            fields, arrays = {"error": str(failure)}, {}
        except Exception as error:
            fields, arrays = {"error": "{}: {}".format(type(error).__name__, error)}, {}
        del request
        wire.send(replies, fields, arrays)
