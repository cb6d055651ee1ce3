"""Finds a file in the cache by the hash of its content, and reads it in pieces for the host."""

from typing import Optional, Tuple

from .cache import DIGEST_BYTES, Cache, is_sent
from .errors import Failure


def locate(cache: Cache, sha256: str) -> Tuple[Optional[str], int]:
    """Returns the file's name and the size of its content. The host checks the hash as it reads."""
    for entry in cache.entries():
        name = entry["name"]
        if is_sent(entry) and name.partition(".")[0] == sha256:
            return name, entry["bytes"]
        if name.endswith(".engine") and cache.notes(name).get("sha256") == sha256:
            return name, max(0, entry["bytes"] - DIGEST_BYTES)
    return None, 0


def read_piece(cache: Cache, name: str, offset: int, size: int) -> bytes:
    if name not in (entry["name"] for entry in cache.entries()):
        raise Failure("the file left the cache while it was being read")
    with (cache.folder / name).open("rb") as file:
        file.seek(offset + (0 if is_sent({"name": name}) else DIGEST_BYTES))
        return file.read(size)
