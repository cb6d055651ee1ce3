"""Decides whether a file may be replaced. One whose name bench chose must be its own, and unchanged.

The cache has a note of the hash of each such file. With no note the file counts as the user's.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from bench.core.errors import BenchError
from bench.core.files import file_sha256, write_atomically

_HASHES_KEPT = 2  # the file's own, and that of the file which is about to replace it


def remember(path: Path, sha256: str | None = None) -> None:
    """Notes that bench has written this file or, given its hash, is about to."""
    with suppress(BenchError, OSError):  # without a note, the file is merely safer
        hashes = dict.fromkeys([sha256 or file_sha256(path), *remembered(path)])
        write_atomically(_note_of(path), [" ".join(list(hashes)[:_HASHES_KEPT]).encode()])


def remembered(path: Path) -> list[str]:
    try:
        return _note_of(path).read_text().split()
    except (OSError, ValueError):
        return []


def is_ours(path: Path, known_sha256: str | None = None) -> bool:
    return path.is_file() and not path.is_symlink() and file_sha256(path) in (known_sha256, *remembered(path))


def require_ours(path: Path, remedy: str | None = None, known_sha256: str | None = None) -> None:
    if os.path.lexists(path) and not is_ours(path, known_sha256):
        remedy = remedy or f"Move it, or replace it with -o {path}."
        raise BenchError(
            f"{path}: bench did not write this file as it is now, and it would be lost. {remedy}"
        )


def require_no_input(target: Path, inputs: Iterable[Path | None], flag: str = "-o") -> None:
    if target.is_file() and any(own and own.is_file() and target.samefile(own) for own in inputs):
        raise BenchError(
            f"{target}: the command reads this file, and it would be lost. Give {flag} another name."
        )


def _note_of(path: Path) -> Path:
    place = os.fsencode(path.parent.resolve() / path.name)
    return user_cache_path("bench") / "written" / hashlib.sha256(place).hexdigest()[:32]
