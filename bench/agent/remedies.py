"""Suggests the installation commands that suit this machine's JetPack release or NVIDIA driver."""

import subprocess

from . import hardware

# Each entry has the first major L4T release that its command suits. pycuda's build imports numpy, and later
# releases of cuda-python 11 need a package that has no wheel for a Jetson's Python 3.8.
_JETSON_BINDINGS = (
    (38, "pip3 install --user 'cuda-bindings==13.*'"),
    (36, "pip3 install --user 'cuda-bindings==12.*'"),
    (34, "pip3 install --user cuda-python==11.8.2"),
    (
        0,
        "sudo apt-get install python3-dev python3-numpy && "
        "PATH=/usr/local/cuda/bin:$PATH pip3 install --user pycuda==2022.1",
    ),
)
_PC_LINE = "pip install tensorrt-cu{0} 'cuda-bindings=={0}.*' nvidia-ml-py"
_FIRST_DRIVERS = {13: 580, 12: 525}  # the oldest driver that supports each major CUDA release


def for_tensorrt() -> str:
    if l4t_release():
        return (
            "Point the device's `python` at JetPack's own, or run `sudo apt-get install python3-libnvinfer`."
        )
    return _for_a_pc()


def for_the_binding() -> str:
    release = l4t_release()
    if release:
        return f"Run `{next(line for first, line in _JETSON_BINDINGS if release >= first)}`."
    return _for_a_pc()


def l4t_release() -> int:
    return int((hardware.describe()["l4t"] or "0").split(".")[0])


def _for_a_pc() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = hardware.or_unknown(lambda: int(subprocess.check_output(command, timeout=20).split(b".")[0]))
    if driver is None:
        return f"No driver answers `nvidia-smi -L`. Once one does, run `{_PC_LINE.format(12)}`."
    cuda = next((cuda for cuda, first in _FIRST_DRIVERS.items() if driver >= first), None)
    if cuda is None:
        return f"Driver {driver} is older than CUDA 12, which needs {_FIRST_DRIVERS[12]}. Upgrade it."
    line = f"For driver {driver}, run `{_PC_LINE.format(cuda)}`."
    if cuda == 12:
        line += " First uninstall any `tensorrt-cu13` packages, which need driver 580."
    return line
