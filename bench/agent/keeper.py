"""The supervisor process, which relays messages to and from the worker and kills it if the host goes away.

This cannot be a thread in the worker, because a runtime may hold Python's global interpreter lock for a whole
build, or hang while holding it.
"""

import ctypes
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Callable

from . import frames

Work = Callable[[IO[bytes], IO[bytes]], None]
_PR_SET_PDEATHSIG = 1


def keep(work: Work, silence_seconds: float) -> None:
    """Runs `work` in a child process, giving it unframed streams of requests and replies.

    Exits with the child's status, or with 128 plus the signal number if a signal ended it, as a shell does.
    """
    # Libraries print to stdout, so the protocol moves to a descriptor of its own.
    host = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Ctrl-C must interrupt a build too, but Python's own handler would wait for the build to finish.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    requests, replies = os.pipe(), os.pipe()
    frames.widen(requests[1])
    frames.share_stage_flags()

    def start_worker() -> int:
        worker = os.fork()
        if not worker:
            os.close(requests[1])
            os.close(replies[0])
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, host.fileno()):
                os.dup2(nothing, descriptor)
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            work(os.fdopen(requests[0], "rb"), os.fdopen(replies[1], "wb"))
            # Skip the runtimes' destructors, which can abort if they run in the wrong order.
            os._exit(0)
        return worker

    relay = _Relay(start_worker(), silence_seconds)
    threading.Thread(target=relay.pass_requests, args=[os.fdopen(requests[1], "wb")], daemon=True).start()
    threading.Thread(target=relay.pass_replies, args=[replies[0], host], daemon=True).start()
    threading.Thread(target=relay.watch_the_host, daemon=True).start()
    status = 0
    while not relay.is_dismissed:
        _, status = os.waitpid(relay.worker, 0)
        if not os.WIFEXITED(status) or os.WEXITSTATUS(status) != frames.RENEW_STATUS:
            break
        relay.worker = start_worker()
    frames.report_stages()
    if relay.is_dismissed:
        os._exit(0)
    os._exit(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))


class _Relay:
    def __init__(self, worker: int, silence_seconds: float) -> None:
        self.worker, self._silence = worker, silence_seconds
        self._beat = silence_seconds / frames.BEATS_IN_A_SILENCE
        self._last_heard = time.monotonic()
        self._owes_a_reply = True
        self.is_dismissed = False

    def pass_requests(self, worker: IO[bytes]) -> None:
        host = sys.stdin.buffer
        while True:
            try:
                prefix = host.read(frames.LENGTH.size)
                if len(prefix) < frames.LENGTH.size:
                    break
                frame = host.read(frames.LENGTH.unpack(prefix)[0])
            except OSError:
                break
            self._last_heard = time.monotonic()
            if frame:
                self._owes_a_reply = True
                worker.write(frame)
                worker.flush()
        self._dismiss()

    def pass_replies(self, worker: int, host: IO[bytes]) -> None:
        try:
            host.write(frames.GREETING)
            while True:
                host.flush()
                if select.select([worker], [], [], self._beat)[0]:
                    self._owes_a_reply = False
                    frame = os.read(worker, frames.MAX_BYTES)
                    host.write(frames.LENGTH.pack(len(frame)) + frame)
                # otherwise the host is not reading, and heartbeats would fill the pipe
                elif self._owes_a_reply:
                    host.write(frames.HEARTBEAT)
        except OSError:
            self._dismiss()

    def watch_the_host(self) -> None:
        """Kills the worker if the host is silent for too long, since a lost network link closes no pipe."""
        while time.monotonic() - self._last_heard < self._silence:
            time.sleep(self._beat)
        with suppress(OSError):
            os.write(2, f"the host was silent for {self._silence:g} s\n".encode())
        self._dismiss()

    def _dismiss(self) -> None:
        self.is_dismissed = True
        with suppress(ProcessLookupError):
            os.kill(self.worker, signal.SIGKILL)
