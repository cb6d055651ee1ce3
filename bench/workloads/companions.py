"""Keeps the files that a network's preprocessing needs, so that `bench engine` can write them out later."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from bench.core.errors import BenchError
from bench.core.files import file_sha256, write_atomically
from bench.workloads.workload import Workload


def keep_companions(workload: Workload) -> dict[str, str]:
    """Copies any tokenizer and mean image into the host's cache, and returns their hashes by file name."""
    mean = workload.recipe and workload.recipe.mean_file
    files = {"tokenizer": workload.card.tokenizer_file, "mean": Path(mean) if mean else None}
    hashes = {}
    for stem, path in files.items():
        with suppress(BenchError, OSError):  # a failed write only costs `bench engine` this file
            if path:
                hashes[stem + path.suffix.lower()] = sha256 = file_sha256(path)
                if not _place_of(sha256).exists():
                    write_atomically(_place_of(sha256), [path.read_bytes()])
    return hashes


def kept_companion(sha256: str) -> bytes | None:
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{64}", sha256):
            content = _place_of(sha256).read_bytes()
            return content if hashlib.sha256(content).hexdigest() == sha256 else None
    return None


def _place_of(sha256: str) -> Path:
    return user_cache_path("bench") / "preprocessing" / sha256
