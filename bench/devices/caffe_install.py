"""Installs Caffe into an environment of its own."""

import shutil
import subprocess
from pathlib import Path

from bench.core.errors import BenchError

SCRIPT = Path(__file__).with_name("install-caffe.sh")


def install_caffe(prefix: Path) -> Path:
    """Installs Caffe under `prefix` unless it is already there, and returns that environment's Python."""
    python = prefix.absolute() / "bin" / "python"
    if python.exists() and not subprocess.run([python, "-c", "import caffe"], capture_output=True).returncode:
        return python
    if not shutil.which("micromamba"):
        raise BenchError("Caffe is installed with micromamba, which is not on the PATH. Install that first.")
    # micromamba would overwrite whatever is already in the folder.
    is_in_use = prefix.is_file() or (prefix.exists() and any(prefix.iterdir()))
    if is_in_use and not (prefix / ".bench-caffe").exists():
        raise BenchError(f"{prefix}: this is already in use. Choose a new folder with --prefix.")
    if subprocess.run(["bash", SCRIPT, prefix.absolute()]).returncode:
        raise BenchError(
            "Caffe could not be installed; the cause is above. It needs x86-64 Linux and conda-forge."
        )
    return python
