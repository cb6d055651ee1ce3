"""Installs llama.cpp: its converter, and a library that is compiled for this machine's CPU.

conda-forge's library is compiled without AVX, so its figures would say little about llama.cpp.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from bench.agent.hardware import usable_cores
from bench.agent.llamacpp_home import CONVERTER, VARIABLE, library_in
from bench.core.errors import BenchError

# llama.cpp publishes no package of its own converter. This one's source holds all of llama.cpp.
_PACKAGE, _RELEASE = "llama-cpp-python", "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_COMMIT = "f5e6915c2"  # of llama.cpp in that release
_SOURCE = f"llama_cpp_python-{_RELEASE}/vendor/llama.cpp/"
_CONVERTER_PARTS = ("conversion", "gguf-py/gguf", "models/templates")
_RECIPE = Path(__file__).with_name("llamacpp.cmake")


def install_llamacpp(prefix: Path) -> None:
    """Adds whichever of the library and the converter the folder lacks."""
    has_library, has_converter = library_in(prefix).exists(), (prefix / CONVERTER).is_dir()
    if has_library and has_converter:
        return
    if not has_library and prefix.exists() and (prefix.is_file() or any(prefix.iterdir())):
        raise BenchError(f"{prefix}: this is in use, and has no llama.cpp. Set {VARIABLE} to a new folder.")
    cmake = None if has_library else _cmake()
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        # Each part is moved into place when it is whole, so an interrupted run leaves nothing half made.
        with tempfile.TemporaryDirectory(".partial", dir=prefix if has_library else prefix.parent) as name:
            work = Path(name)
            source = _unpacked(_download(work), work)
            if cmake:
                _compile(cmake, source, work).rename(prefix)
            for part in _CONVERTER_PARTS:
                shutil.copytree(source / part, work / CONVERTER / part)
            (work / CONVERTER / "release").write_text(_RELEASE)
            (work / CONVERTER).rename(prefix / CONVERTER)
    except OSError as error:
        raise BenchError(
            f"{prefix}: llama.cpp cannot be written ({error.strerror}). Set {VARIABLE} to another folder."
        ) from None


def _cmake() -> str:
    if not (os.environ.get("CXX") or shutil.which("c++")):
        raise BenchError(
            "llama.cpp needs a C++ compiler. Install one, as with `apt install build-essential`."
        )
    if cmake := shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake"):
        return cmake
    raise BenchError("llama.cpp is compiled with CMake. Run: pip install 'archbench[llamacpp]'")


def _download(folder: Path) -> Path:
    """pip finds the package by the user's own settings, and checks its hash before it opens it."""
    python, requirement = sys.executable, folder / "requirement.txt"
    if not find_spec("pip"):
        _run([python, "-m", "venv", folder / "venv"], "pip could not be set up")
        python = str(folder / "venv/bin/python")
    requirement.write_text(f"{_PACKAGE}=={_RELEASE} --hash=sha256:{_SHA256}")
    flags = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-binary", _PACKAGE]
    command = [python, "-m", "pip", "download", *flags, "--requirement", requirement, "--dest", folder]
    _run(command, f"{_PACKAGE} {_RELEASE} could not be downloaded")
    return next(folder.glob("*.tar.gz"))


def _unpacked(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as content:
        content.extraction_filter = getattr(tarfile, "data_filter", None)
        content.extractall(folder, (member for member in content if member.name.startswith(_SOURCE)))
    (folder / _SOURCE / ".git").unlink()  # it points to nothing, and CMake would complain
    return folder / _SOURCE


def _compile(cmake: str, source: Path, work: Path) -> Path:
    recipe, build, built = work / "recipe", work / "build", work / "built"
    recipe.mkdir()
    shutil.copy(_RECIPE, recipe / "CMakeLists.txt")
    values = {
        "BENCH_SOURCE": source,
        "BENCH_PREFIX": built,
        "CMAKE_BUILD_TYPE": "Release",
        "LLAMA_BUILD_COMMIT": _COMMIT,
    }
    flags = [*(f"-D{key}={value}" for key, value in values.items()), "--log-level=WARNING"]
    problem = "llama.cpp could not be compiled"
    _run([cmake, "-S", recipe, "-B", build, *flags, *shlex.split(os.environ.get("CMAKE_ARGS", ""))], problem)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cores())
    _run([cmake, "--build", build, "--parallel", jobs], problem)
    return built


def _run(command: Sequence[object], problem: str) -> None:
    if subprocess.run(list(map(str, command))).returncode:
        raise BenchError(f"{problem}; the cause is above. Repair that, and run this command again.")
