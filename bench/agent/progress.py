"""Tells the host how far a long request has come. It goes by stderr, since a request has only one reply."""

import os
from contextlib import suppress

PREFIX = b"bench-progress "
WHOLE = 100


class Reporter:
    def __init__(self) -> None:
        self._told = 0

    def reach(self, share: float) -> None:
        """Reports the share of the work that is done, unless it is no further than the last report."""
        done = min(WHOLE - 1, int(share * WHOLE))
        if done > self._told:
            self._told = done
            with suppress(OSError):
                os.write(2, PREFIX + str(done).encode() + b"\n")
