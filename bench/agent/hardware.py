"""What this machine is."""

import os
import platform
import re
from pathlib import Path

from .wire import Fields

# The SoC names a family. Where a family has several boards, the module's number tells them apart.
_BOARDS = (
    ("tegra210", "p3448|p3450|jetson-nano", "nano"),
    ("tegra210", "", "tx1"),
    ("tegra186", "", "tx2"),
    ("tegra194", "p3668", "xavier-nx"),
    ("tegra194", "", "agx-xavier"),
    ("tegra234", "", "orin"),
    ("tegra264", "", "thor"),
)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(root: str = "/") -> Fields:
    compatible = _read(Path(root, "proc/device-tree/compatible"))
    boards = [name for soc, module, name in _BOARDS if soc in compatible and re.search(module, compatible)]
    model = _read(Path(root, "proc/device-tree/model")).strip("\0\n ")
    cpu = re.search(r"^model name\s*:\s*(.+)$", _read(Path(root, "proc/cpuinfo")), re.MULTILINE)
    return {
        "board": boards[0] if boards else None,
        "model": model or None,
        "cpu": cpu.group(1).strip() if cpu else platform.machine(),
        "cores": usable_cores(),
        "has_nvidia_gpu": bool(boards) or Path(root, "dev/nvidiactl").exists(),
        "architecture": platform.machine(),
        "system": platform.system(),
        "python": platform.python_version(),
    }
