"""The command that starts a Python on a device. A launcher is only a prefix of arguments."""

import os
import shlex
import sys

from bench.devices.caffe_install import default_prefix
from bench.devices.config import Device

# Never prompt, and notice a dead link within a minute. Host-key checks stay as the user has them.
_SSH = ("ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=15")


def python_command(device: Device, code: str) -> list[str]:
    command = [*shlex.split(device.launch or ""), _interpreter(device), "-c", code]
    # The far shell splits the words again.
    return [*_SSH, device.ssh, shlex.join(command)] if device.ssh else command


def _interpreter(device: Device) -> str:
    if not device.is_here:
        return device.python or "python3"
    if device.python:
        return os.path.expanduser(device.python)
    if device.backend == "caffe" and (installed := default_prefix() / "bin" / "python").exists():
        return str(installed)
    return sys.executable
