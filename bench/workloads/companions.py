"""Keeps the files that a network's preprocessing needs, so that `bench engine` can write them out later."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from bench.core.errors import BenchError
from bench.core.files import write_atomically
from bench.data.texts import Padder, takes_texts
from bench.workloads.workload import Workload


def keep_companions(workload: Workload) -> dict[str, str]:
    """Copies any tokenizer and mean image into the host's cache, and returns their hashes by file name."""
    files: dict[str, bytes] = {}
    with suppress(BenchError, OSError):  # a failure only costs `bench engine` these files
        if mean := workload.recipe and workload.recipe.mean_file:
            files[f"mean{Path(mean).suffix.lower()}"] = Path(mean).read_bytes()
        # A seeded net is not shipped, and loading its tokenizer might need a download.
        if (tokenizer := workload.card.tokenizer) and not workload.is_seeded:
            own = Padder(workload).fitted_tokenizer if takes_texts(workload.summary()) else tokenizer()
            files |= own.files
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    for name, sha256 in hashes.items():
        if not kept_companion(sha256):
            with suppress(BenchError, OSError):
                write_atomically(_place_of(sha256), [files[name]])
    return hashes


def kept_companion(sha256: str) -> bytes | None:
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{64}", sha256):
            content = _place_of(sha256).read_bytes()
            return content if hashlib.sha256(content).hexdigest() == sha256 else None
    return None


def _place_of(sha256: str) -> Path:
    return user_cache_path("bench") / "preprocessing" / sha256
