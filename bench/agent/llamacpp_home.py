"""Says where llama.cpp is installed. A device needs its library, and the host its converter and tools."""

import os
from pathlib import Path

VARIABLE = "BENCH_LLAMACPP"
INSTALL = "Run `bench install-llamacpp`."
# The parts of the folder. All but the converter are where llama.cpp's own installation puts them.
HEADERS, TOOLS, CONVERTER = "include", "bin", "converter"
INT4_SCHEMES = ("q4_0", "q4_1", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs")  # as its quantiser names them
_LIBRARY_FOLDERS = ("lib", "lib64")


def home() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(VARIABLE) or data + "/bench/llama.cpp")))


def library_in(folder: Path) -> Path:
    """Returns the library's path, or where it would be."""
    paths = [folder / name / "libllama.so" for name in _LIBRARY_FOLDERS]
    return next((path for path in paths if path.exists()), paths[0])
