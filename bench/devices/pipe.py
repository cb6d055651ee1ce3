"""The host's end of the pipe to an agent. Every wait ends on a deadline, on silence or on cancellation."""

import os
import select
import threading
import time
from contextlib import suppress

from bench.agent import frames
from bench.agent.wire import Garbled

_POLL_SECONDS = 0.1


class Cancelled(Exception):
    """The run is stopping."""


class Silence(Exception):
    """Nothing arrived from the agent for too long, not even a heartbeat."""


class Overdue(Exception):
    """The deadline passed before the agent answered, although the link has not gone silent."""


class Pipe:
    """A binary file interface that carries data in frames, and sends heartbeats after the greeting."""

    def __init__(self, inward: int, outward: int, silence_seconds: float, cancel: threading.Event) -> None:
        self._inward, self._outward, self._cancel = inward, outward, cancel
        os.set_blocking(outward, False)
        frames.widen(outward)
        self._silence = silence_seconds
        self._deadline = float("inf")
        self._is_greeted = False
        self._raw = bytearray()
        self._data = bytearray()
        self._writing = threading.Lock()
        self._is_closed = threading.Event()

    def allow(self, seconds: float) -> None:
        """Sets the deadline for later reads and writes to `seconds` from this call."""
        self._deadline = time.monotonic() + seconds

    def greet(self, source: bytes) -> None:
        """Sends the agent's source, and discards any output that comes before the agent's greeting."""
        unsent = memoryview(source)
        while frames.GREETING not in self._raw:
            del self._raw[: -len(frames.GREETING)]
            # Read while writing, because a login script may print more than the pipe can hold.
            if self._wait(to_read=True, to_write=bool(unsent)):
                self._take()
                continue
            try:
                unsent = unsent[os.write(self._outward, unsent) :]
            except BrokenPipeError:
                unsent = unsent[:0]
        del self._raw[: self._raw.index(frames.GREETING) + len(frames.GREETING)]
        self._is_greeted = True
        threading.Thread(target=self._beat, daemon=True).start()

    def read(self, size: int) -> bytes:
        prefix = frames.LENGTH.size
        while len(self._data) < size:
            end = prefix + (frames.LENGTH.unpack_from(self._raw)[0] if len(self._raw) >= prefix else 0)
            if end > prefix + frames.MAX_BYTES:
                raise Garbled("the stream does not hold frames")
            if len(self._raw) < end:
                self._wait(to_read=True)
                self._take()
            else:
                self._data += self._raw[prefix:end]
                del self._raw[:end]
        taken = bytes(memoryview(self._data)[:size])
        del self._data[:size]
        return taken

    def write(self, content: bytes | memoryview) -> None:
        view = memoryview(content)
        # Each system call gives up Python's lock to the decoders, so several frames go in one.
        for start in range(0, len(view), frames.PIPE_BYTES):
            parts: list[bytes | memoryview] = []
            for offset in range(start, min(start + frames.PIPE_BYTES, len(view)), frames.MAX_BYTES):
                frame = view[offset : offset + frames.MAX_BYTES]
                parts += frames.LENGTH.pack(len(frame)), frame
            unsent = memoryview(b"".join(parts))
            with self._writing:
                while unsent:
                    self._wait(to_write=True)
                    unsent = unsent[os.write(self._outward, unsent) :]

    def flush(self) -> None:
        pass

    def close(self) -> None:
        """Stops the heartbeat. The caller closes the file descriptors after this returns."""
        with self._writing:
            self._is_closed.set()

    def _take(self) -> None:
        received = os.read(self._inward, frames.MAX_BYTES)
        if not received:
            raise EOFError
        self._raw += received

    def _wait(self, to_read: bool = False, to_write: bool = False) -> bool:
        """Waits until the pipe is ready, and returns whether there is something to read."""
        poller = select.poll()
        if to_read:
            poller.register(self._inward, select.POLLIN)
        if to_write:
            poller.register(self._outward, select.POLLOUT)
        start = time.monotonic()
        while not self._cancel.is_set():
            if time.monotonic() > self._deadline:
                raise Overdue
            if ready := dict(poller.poll(_POLL_SECONDS * 1000)):
                return self._inward in ready
            if self._is_greeted and time.monotonic() - start > self._silence:
                raise Silence
        raise Cancelled

    def _beat(self) -> None:
        while not self._is_closed.wait(self._silence / frames.BEATS_IN_A_SILENCE):
            # A four-byte write to a pipe is atomic, so a heartbeat is never sent in part.
            with self._writing, suppress(OSError):
                if not self._is_closed.is_set():
                    os.write(self._outward, frames.HEARTBEAT)
