"""Measures this process's memory and the CPU time that other work takes. Both are unknown outside Linux."""

import ctypes
import os
import re
import time
from pathlib import Path
from typing import Optional, Tuple

from .telemetry.sensors import or_unknown

_LEAST_SECONDS = 0.4  # summed over the cores; the kernel counts CPU time in hundredths of a second


def resident_bytes() -> Optional[int]:
    or_unknown(lambda: ctypes.CDLL(None).malloc_trim(0))  # so that memory which was freed does not count
    return or_unknown(
        lambda: int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    )


class OtherWork:
    """Measures the CPU time that other work has taken since this object was created."""

    def __init__(self) -> None:
        self._start = or_unknown(_core_seconds)

    def share(self) -> Optional[float]:
        """Returns the fraction of the usable cores' time that went to other work, or None if it is unknown.

        Time taken by a hypervisor counts as other work.
        """
        now = or_unknown(_core_seconds)
        if not (now and self._start):
            return None
        whole, idle, own = (after - before for before, after in zip(self._start, now))
        return min(1.0, max(0.0, (whole - idle - own) / whole)) if whole >= _LEAST_SECONDS else None


def _core_seconds() -> Tuple[float, float, float]:
    """Returns the total and idle seconds of the usable cores, and this process's own CPU seconds."""
    rows = re.findall(r"^cpu(\d+) (.*)", Path("/proc/stat").read_text(), re.MULTILINE)
    usable, tick = os.sched_getaffinity(0), os.sysconf("SC_CLK_TCK")
    ticks = [list(map(int, counts.split()[:8])) for core, counts in rows if int(core) in usable]
    return sum(map(sum, ticks)) / tick, sum(row[3] + row[4] for row in ticks) / tick, time.process_time()
