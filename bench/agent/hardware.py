"""Identifies this machine's board, CPU, memory and software versions."""

import os
import platform
import re
from pathlib import Path
from typing import Optional, Set

import numpy as np

from .wire import Fields

# A container's own view of the device tree is masked, so the launcher mounts it here.
MOUNTED_DEVICE_TREE = "/run/device-tree"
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


def cpu_flags() -> Set[str]:
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return set(found.group(1).split()) if found else set()


def saturates_8_bit_sums() -> bool:
    """Returns whether this is an x86 CPU without VNNI, whose quickest 8-bit products saturate at 16 bits."""
    flags = cpu_flags()
    return "sse2" in flags and flags.isdisjoint(("avx512_vnni", "avx_vnni", "amx_int8"))


def _device_tree(root: str, name: str) -> str:
    return _read(Path(root, "proc/device-tree", name)) or _read(Path(root + MOUNTED_DEVICE_TREE, name))


def memory_bytes(kind: str, root: str = "/") -> Optional[int]:
    """Returns MemTotal or MemAvailable from /proc/meminfo. `kind` is "Total" or "Available"."""
    found = re.search(rf"^Mem{kind}: *(\d+) kB", _read(Path(root, "proc/meminfo")), re.MULTILINE)
    return int(found.group(1)) * 1024 if found else None


def boot_id() -> str:
    """Returns an ID that is the same for every process on this machine, including those in containers."""
    return _read(Path("/proc/sys/kernel/random/boot_id")).strip() or platform.node()


def describe(root: str = "/") -> Fields:
    compatible = _device_tree(root, "compatible")
    l4t = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", _read(Path(root, "etc/nv_tegra_release")))
    boards = [name for soc, module, name in _BOARDS if soc in compatible and re.search(module, compatible)]
    model = _device_tree(root, "model").strip("\0\n ")
    cpu = re.search(r"^model name\s*:\s*(.+)$", _read(Path(root, "proc/cpuinfo")), re.MULTILINE)
    return {
        "board": boards[0] if boards else None,
        "model": model or None,
        "l4t": ".".join(l4t.groups()) if l4t else None,
        "memory_bytes": memory_bytes("Total", root),
        "cpu": cpu.group(1).strip() if cpu else platform.machine(),
        "cores": usable_cores(),
        "has_nvidia_gpu": bool(boards) or Path(root, "dev/nvidiactl").exists(),
        "architecture": platform.machine(),
        "system": platform.system(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
