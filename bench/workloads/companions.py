"""Keeps the files that a network's preprocessing needs, so that `bench engine` can write them out later."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from bench.core.errors import BenchError
from bench.core.files import write_atomically
from bench.workloads.workload import Workload


def keep_companions(workload: Workload) -> dict[str, str]:
    """Copies any tokenizer and mean image into the host's cache, and returns their hashes by file name."""
    readers: dict[str, Callable[[], bytes]] = {}
    if mean := workload.recipe and workload.recipe.mean_file:
        readers[f"mean{Path(mean).suffix.lower()}"] = Path(mean).read_bytes
    # A seeded net is not shipped, and loading its tokenizer might need a download.
    if (tokenizer := workload.card.tokenizer) and not workload.is_seeded:
        with suppress(BenchError, OSError):
            readers |= {name: text.encode for name, text in tokenizer().files.items()}
    hashes = {}
    for name, read in readers.items():
        with suppress(BenchError, OSError):  # a failure only costs `bench engine` this file
            hashes[name] = sha256 = hashlib.sha256(content := read()).hexdigest()
            if not kept_companion(sha256):
                write_atomically(_place_of(sha256), [content])
    return hashes


def kept_companion(sha256: str) -> bytes | None:
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{64}", sha256):
            content = _place_of(sha256).read_bytes()
            return content if hashlib.sha256(content).hexdigest() == sha256 else None
    return None


def _place_of(sha256: str) -> Path:
    return user_cache_path("bench") / "preprocessing" / sha256
