"""Makes agents that share a GPU use it one at a time, even if different users started them."""

import errno
import fcntl
import os
import re
import tempfile
from contextlib import suppress

_TURN = 0
_SEATS = range(1, 65)


class GpuLock:
    """Shares a GPU through byte-range locks on one file, which the kernel frees however the agent ends.

    The agent that locks byte 0 may use the GPU. Each agent also locks one further byte, its seat, so that
    waiting agents can be counted and are not reported as other processes on the GPU.
    """

    def __init__(self, gpu: str) -> None:
        # All users share /dev/shm, and so do containers with the host's IPC and jobs with a private /tmp.
        folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
        path = os.path.join(folder, "bench-gpu-{}.lock".format(re.sub(r"\W", "-", gpu.lower())))
        with suppress(FileExistsError):
            made = os.open(path, os.O_CREAT | os.O_EXCL)
            os.fchmod(made, 0o666)
            os.close(made)
        self._file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        self._seat = next((seat for seat in _SEATS if self._lock(seat)), None)

    def take(self, wait: bool) -> bool:
        return self._lock(_TURN, wait)

    def release(self) -> None:
        self._unlock(_TURN)

    def agents(self) -> int:
        """Returns the number of agents on this GPU, including this agent."""
        count = 1
        for seat in _SEATS:
            if seat != self._seat:
                if not self._lock(seat):
                    count += 1
                self._unlock(seat)
        return count

    def _lock(self, byte: int, wait: bool = False) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
