"""Makes the agent importable from memory and then starts it. The host sends this module first."""

import base64
import importlib
import importlib.machinery
import json
import os
import sys
import zlib
from types import ModuleType
from typing import Any, Dict, Optional

# The package has the same name on the device as on the host, so that a plugin's imports work on both.
PACKAGE = "bench.agent"


class MemoryImporter:
    def __init__(self, files: Dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        for ending, is_package in ((".py", False), ("/__init__.py", True)):
            origin = name.replace(".", "/") + ending
            if origin in self._files:
                loader: Any = self
                return importlib.machinery.ModuleSpec(name, loader, origin=origin, is_package=is_package)
        return None

    def create_module(self, spec: Any) -> Optional[ModuleType]:
        return None

    def exec_module(self, module: Any) -> None:
        origin = module.__spec__.origin
        exec(compile(self._files[origin], origin, "exec"), module.__dict__)


def start(silence_seconds: float = 60) -> None:
    # A folder named caffe or tensorrt in the working folder must not hide the real one.
    sys.path[:] = [entry for entry in sys.path if entry]
    files = zlib.decompress(base64.b64decode(sys.stdin.buffer.readline()))
    sys.meta_path.insert(0, MemoryImporter(json.loads(files.decode())))
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as on the host, whose environment may not get here
    if sys.version_info < (3, 7) and os.uname().machine == "aarch64":
        # Without this, the last numpy for Python 3.6 dies on a Jetson with an illegal instruction.
        os.environ.setdefault("OPENBLAS_CORETYPE", "ARMV8")
    # Every worker inherits the agent's code and numpy. It imports its runtime itself, since a runtime's
    # threads and CUDA context would not survive the fork.
    server = importlib.import_module(PACKAGE + ".server")
    importlib.import_module(PACKAGE + ".keeper").keep(server.serve, silence_seconds)
