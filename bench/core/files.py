"""Reads files within limits of size, and writes them atomically and never over the user's own."""

import fcntl
import hashlib
import json
import os
import secrets
import time
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from platformdirs import user_cache_path

from bench.core.errors import BenchError

StrPath = str | os.PathLike[str]
MIB = 2**20
MAX_TOML_BYTES = MIB
_LOCK_TRIES = 20

_PACKAGE = Path(__file__).resolve().parents[1]
# workloads/, templates/ and devices.toml are inside the package in a wheel, and beside it in a checkout.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
_HASHES_KEPT = 2  # the file's own, and that of the file which is about to replace it


def require_file(path: Path, what: str, limit: int) -> None:
    if not path.is_file():
        problem = f"this is a folder, not a {what}" if path.is_dir() else f"no such {what}"
        raise BenchError(f"{path}: {problem}. Check the path.")
    if not os.access(path, os.R_OK):
        raise BenchError(f"{path}: this {what} may not be read. Check its permissions.")
    if path.stat().st_size > limit:
        raise BenchError(
            f"{path}: past the limit of {limit / MIB:,.0f} MiB for a {what}. Is it the right file?"
        )


def read_text(path: Path, what: str, limit: int) -> str:
    require_file(path, what, limit)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise BenchError(f"{path}: a {what} is UTF-8 text, but this is binary or UTF-16. Save it as UTF-8.")
    return text


def read_json(path: Path, what: str, limit: int, remedy: str) -> Any:
    try:
        return json.loads(read_text(path, what, limit), parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path}: not valid JSON ({error}). {remedy}") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def read_toml(
    path: Path, parse_float: Callable[[str], Any] = float, keeps_case: bool = False
) -> dict[str, Any]:
    """Parses a TOML file, and by default converts its keys to lower case."""
    try:
        text = read_text(path, "TOML file", MAX_TOML_BYTES)
        table = tomllib.loads(text, parse_float=parse_float)
        return table if keeps_case else _lower_keys(table, path)
    except tomllib.TOMLDecodeError as error:
        raise BenchError(f"{path}: not valid TOML: {error}. Correct that line.") from None
    except RecursionError:
        raise BenchError(f"{path}: values are nested too deeply. Is it the right file?") from None


def _lower_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise BenchError(f'{path}: "{key}" appears twice, in different letter case. Keep one.')
        lowered[key.lower()] = _lower_keys(value, path) if isinstance(value, dict) else value
    return lowered


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def leaves_its_folder(name: str) -> bool:
    """Returns whether a path is absolute or contains "..".

    It applies both Windows and POSIX rules, because packages move between operating systems.
    """
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview], durably: bool = False) -> None:
    with replacing(path, durably) as file:
        file.writelines(chunks)


@contextmanager
def replacing(path: Path, durably: bool = False) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces `path` when the block succeeds.

    `path` is never left partly written. With `durably`, this holds even if the power fails.
    """
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _writing_in(path.parent):
            try:
                with partial.open("xb") as file:
                    yield file
                    if durably:
                        file.flush()
                        os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise BenchError(f"{path}: cannot be written ({error.strerror}). Choose another place.") from None


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Shares a lock on the folder with other writers. A lone one removes what killed ones left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # another writer is at work, or the file system has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for left in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
                left.unlink()
        with suppress(OSError):  # with no locks there is nothing to wait for
            for _ in range(_LOCK_TRIES):  # another program may hold the folder for as long as it likes
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


# A file whose name bench chose may be replaced only if it is bench's own, and unchanged. The cache has a
# note of the hash of each such file. With no note the file counts as the user's.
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
