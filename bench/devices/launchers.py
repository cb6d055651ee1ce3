"""The command that starts a Python on a device. A launcher is only a prefix of arguments."""

import os
import re
import shlex
import sys

from bench.agent.hardware import MOUNTED_DEVICE_TREE
from bench.core.errors import BenchError
from bench.devices.backends import backend_of, environment_of
from bench.devices.config import Device

# No terminal and no prompt. Host-key checks stay as the user has them.
_SSH = (
    "ssh",
    "-T",
    *("-o", "BatchMode=yes"),
    *("-o", "ConnectTimeout=8"),
    *("-o", "ServerAliveInterval=15"),
    *("-o", "RemoteCommand=none"),
)
_GPU_FLAGS = {"docker": ("--gpus", "all"), "podman": ("--device", "nvidia.com/gpu=all")}
_JETSON_MOUNTS = (
    *("-v", f"/sys/firmware/devicetree/base:{MOUNTED_DEVICE_TREE}:ro"),
    *("-v", "/etc/nv_tegra_release:/etc/nv_tegra_release:ro"),
    # The power mode, since an image has no nvpmodel.
    *("-v", "/etc/nvpmodel.conf:/etc/nvpmodel.conf:ro"),
    *("-v", "/var/lib/nvpmodel:/var/lib/nvpmodel:ro"),
)


def python_command(device: Device, code: str) -> list[str]:
    command = [*shlex.split(device.launch or ""), *_container(device), _interpreter(device), "-c", code]
    if not device.ssh:
        return command
    # Before OpenSSH 9.6, a ProxyCommand with %h hands the name to a shell as it is.
    if re.search(r"""[`$;&|<>(){}'"\x00-\x1f]""", device.ssh):
        raise BenchError(
            f'its ssh, "{device.ssh}", holds shell syntax. Write USER@HOST, or a Host from ~/.ssh/config.'
        )
    return [*_SSH, "--", device.ssh, " ".join(map(_for_the_far_shell, command))]


def _for_the_far_shell(word: str) -> str:
    """It splits the words again. Only a leading ~/ keeps its meaning."""
    return "~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word)


def _container(device: Device) -> list[str]:
    if not device.container:
        return []
    tool, image = device.container
    own = shlex.split(device.container_options or "")
    # Without the last, every byte of every reply is also written to the container's log.
    flags = ["--rm", "-i", "--log-driver", "none"]

    def unless_given(option: str, *ours: str) -> tuple[str, ...]:
        return () if any(re.match(option, word) for word in own) else ours

    flags += unless_given("--net", "--network", "none")
    if backend_of(device.backend).wants_gpus:
        mounts = _JETSON_MOUNTS if device.board else ()
        if device.board and tool == "docker":
            # Without the variable, which only NVIDIA's own images set, that runtime adds no GPU.
            visible = unless_given(".*NVIDIA_VISIBLE_DEVICES", "-e", "NVIDIA_VISIBLE_DEVICES=all")
            flags += ["--runtime", "nvidia", *visible, *mounts]
        else:
            flags += [*mounts, *unless_given("--gpus|--runtime.nvidia|.*nvidia.com", *_GPU_FLAGS[tool])]
        flags += unless_given("--ipc", "--ipc", "host")  # where the GPU's lock is
    if device.cache:
        flags += ["-v", f"{device.cache}:{device.cache}"]
    else:
        flags += ["-v", "bench-cache:/var/cache/bench", "-e", "XDG_CACHE_HOME=/var/cache"]
    return [tool, "run", *flags, *own, image]


def _interpreter(device: Device) -> str:
    if not device.is_here:
        return device.python or "python3"
    if device.python:
        return os.path.expanduser(device.python)
    if (installed := environment_of(device.backend) / "bin" / "python").exists():
        return str(installed)
    return sys.executable
