"""Defines the framing on the pipe between host and agent: a greeting, then length-prefixed frames.

An empty frame is a heartbeat.
"""

import fcntl
import mmap
import os
import struct
from contextlib import suppress
from typing import Optional

# Login scripts may print first, so the host reads until it sees this.
GREETING = b"bench agent is listening\n"
LENGTH = struct.Struct("<I")
HEARTBEAT = LENGTH.pack(0)
MAX_BYTES = 2**18
# Each end treats the other as dead after this many heartbeat intervals of silence.
BEATS_IN_A_SILENCE = 12
# A worker exits with this status to ask the keeper for a new worker on the same link.
RENEW_STATUS = 75
PROGRESS = b"bench-progress "  # starts a line on stderr
STAGES = b"bench-stages "  # starts a line on stderr, with the stages that were running when a worker died
MAX_STAGES = 64
PERCENT = 100
PIPE_BYTES = 2**20  # the most that Linux allows a user by default
_F_SETPIPE_SZ = 1031
_stage_flags: Optional[mmap.mmap] = None


def widen(pipe: int) -> None:
    """Enlarges a pipe where the system allows it. At the usual 64 KiB, sending a batch is mostly waiting."""
    with suppress(OSError):
        fcntl.fcntl(pipe, _F_SETPIPE_SZ, PIPE_BYTES)


class ProgressReporter:
    """Tells the host how far a long request has come. It goes by stderr, since a request has one reply."""

    def __init__(self) -> None:
        self._told = 0

    def reach(self, share: float) -> None:
        """Reports the share of the work that is done, unless it is no further than the last report."""
        done = min(PERCENT - 1, int(share * PERCENT))
        if done > self._told:
            self._told = done
            with suppress(OSError):
                os.write(2, PROGRESS + str(done).encode() + b"\n")


def share_stage_flags() -> None:
    """Lets the keeper see which stages of an application its workers are in, at no cost to their timing."""
    global _stage_flags
    _stage_flags = mmap.mmap(-1, MAX_STAGES)


def mark_stage(place: int, is_running: bool) -> None:
    if _stage_flags is not None:
        _stage_flags[place] = is_running


def report_stages() -> None:
    running = [str(place) for place, flag in enumerate(_stage_flags[:] if _stage_flags else b"") if flag]
    if running:
        with suppress(OSError):
            os.write(2, b"\n" + STAGES + " ".join(running).encode() + b"\n")
