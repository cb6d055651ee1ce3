"""Engines and timing caches, kept on the device."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, Optional

_DIGEST_BYTES = 32


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    """Each file starts with its content's hash, so that a damaged one counts as absent."""

    def __init__(self, folder: Optional[str] = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bench")
        self._folder = Path(folder or default).expanduser()

    def get(self, name: str) -> Optional[bytes]:
        try:
            with (self._folder / name).open("rb") as file:
                digest, content = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        return content if hashlib.sha256(content).digest() == digest else None

    def put(self, name: str, content: Any) -> Optional[str]:
        """Gives a warning if it could not. That costs a later run some time, and this one nothing."""
        partial = self._folder / "{}.{}.partial".format(name, os.getpid())
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(hashlib.sha256(content).digest())
                file.write(content)
            partial.replace(self._folder / name)
        except OSError as error:
            if os.path.exists(str(partial)):
                partial.unlink()
            return "The device's cache cannot be written ({}). Set `cache` in devices.toml.".format(
                error.strerror
            )
        return None
